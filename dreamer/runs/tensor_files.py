"""Checksummed files of tensors."""

import hashlib
from collections.abc import Mapping
from pathlib import Path

import safetensors.torch
from torch import Tensor

from dreamer.runs.files import write_durably


class Damaged(Exception):
    """A stored file is missing or is not what was written."""


def write_tensors(path: Path, tensors: Mapping[str, Tensor]) -> str:
    """Returns the file's SHA-256."""
    # Copies, because safetensors refuses views of one buffer.
    data = safetensors.torch.save(
        {key: value.detach().to("cpu", copy=True).contiguous() for key, value in tensors.items()}
    )
    write_durably(path, data)
    return hashlib.sha256(data).hexdigest()


def read_tensors(path: Path) -> dict[str, Tensor]:
    return safetensors.torch.load(path.read_bytes())


def map_tensors(path: Path) -> dict[str, Tensor]:
    """Like `read_tensors`, without a copy. The file must stay as it is while they are in use."""
    return safetensors.torch.load_file(path)


def verify(path: Path, sha256: str) -> None:
    try:
        with path.open("rb") as file:
            found = hashlib.file_digest(file, "sha256").hexdigest()
    except (FileNotFoundError, NotADirectoryError):
        raise Damaged(f"{path.name} is missing") from None
    if found != sha256:
        raise Damaged(f"{path.name} fails its checksum")
