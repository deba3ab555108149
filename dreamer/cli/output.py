"""The file that a command writes, as its `out` setting names it."""

from pathlib import Path

from dreamer.errors import DreamerError, os_errors_as, user_path
from dreamer.runs.files import write_durably


def output_path(typed: str | None, default: Path) -> Path:
    out = user_path(typed) if typed else default
    if out.is_dir():
        raise DreamerError(f"out={out} is a folder. Give a file name, such as {default.name}.")
    return out


def write_output(out: Path, data: bytes) -> None:
    with os_errors_as(f"Cannot write out={out}."):
        out.parent.mkdir(parents=True, exist_ok=True)
        write_durably(out, data)
