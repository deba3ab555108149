"""Replay on disk, as files that are written once and shared between checkpoints.

Rows never change, so a save adds only new ones. Latents do, so a save adds those rewritten since
the last, and starts their list afresh once it has grown to several times the buffer.
"""

import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor

from dreamer.runs.tensor_files import read_tensors, write_tensors

MAX_LATENT_COPIES = 2

Entry = dict[str, Any]  # One rank's part of a manifest: `state`, `rows` and `latents`.


class Journalled(Protocol):
    def __len__(self) -> int: ...

    def unsaved_rows(self) -> Iterator[dict[str, Tensor]]: ...

    def unsaved_latents(self, everything: bool) -> Iterator[dict[str, Tensor]]: ...

    def state_dict(self) -> dict[str, Any]: ...


def write_entry(directory: Path, replay: Journalled, previous: Entry | None) -> Entry:
    """Save what is new since `previous`."""
    directory.mkdir(exist_ok=True)
    state = replay.state_dict()
    rows, latents = (previous["rows"], previous["latents"]) if previous else ([], [])
    afresh = sum(segment["count"] for segment in latents) > MAX_LATENT_COPIES * len(replay)

    def write(kind: str, segments: Iterator[dict[str, Tensor]]) -> list[dict[str, Any]]:
        written = []
        for segment in segments:
            name = f"{kind}-{uuid.uuid4().hex[:16]}.safetensors"
            ends = torch.zeros(len(state["oldest"]), dtype=torch.int64)
            ends.scatter_reduce_(0, segment["stream"], segment["serial"] + 1, "amax")
            sha256 = write_tensors(directory / name, segment)
            written.append(
                {
                    "file": name,
                    "sha256": sha256,
                    "count": len(segment["serial"]),
                    "ends": ends.tolist(),
                }
            )
        return written

    def still_needed(segments: list[dict[str, Any]]) -> list[dict[str, Any]]:
        return [s for s in segments if any(map(int.__gt__, s["ends"], state["oldest"]))]

    return {
        "state": state,
        "rows": still_needed(rows) + write("rows", replay.unsaved_rows()),
        "latents": still_needed([] if afresh else latents)
        + write("latents", replay.unsaved_latents(afresh)),
    }


def entry_files(entry: Entry) -> dict[str, str]:
    """SHA-256 by file name, in the order to apply them."""
    return {segment["file"]: segment["sha256"] for segment in entry["rows"] + entry["latents"]}


def read_segments(directory: Path, entry: Entry) -> Iterator[dict[str, Tensor]]:
    return (read_tensors(directory / name) for name in entry_files(entry))
