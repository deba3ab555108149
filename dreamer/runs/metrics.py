"""metrics.jsonl: one JSON object per line, in order."""

import io
import json
import logging
import math
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from dreamer.errors import DreamerError, explain
from dreamer.runs.files import open_to_append

log = logging.getLogger(__name__)

METRICS, ABANDONED = "metrics.jsonl", "metrics.abandoned.jsonl"
LONGEST_ROW = 2**16  # Bytes.

Row = dict[str, Any]  # Numbers by name. One that was not finite is None.
Listener = Callable[[Row], None]


class MetricsFile:
    """Keeps the first `size` bytes. Later rows describe lost training, and move aside."""

    def __init__(self, run_dir: Path, size: int, listener: Listener | None = None) -> None:
        self._listener = listener
        self._file = open_to_append(run_dir / METRICS)
        # In a file that was edited or cut short, `size` may not fall between two rows.
        size = min(size, os.fstat(self._file.fileno()).st_size)
        self._file.seek(start := max(0, size - LONGEST_ROW))
        size = start + self._file.read(size - start).rfind(b"\n") + 1
        self._file.seek(size)
        if abandoned := self._file.read():
            with io.BufferedWriter(open_to_append(run_dir / ABANDONED)) as file:
                file.write(abandoned.rstrip(b"\n") + b"\n")
            self._file.truncate(size)
        self._size = os.fstat(self._file.fileno()).st_size
        self._unwritten = b""

    def write(self, row: Mapping[str, float]) -> None:
        """While the disk is full, rows wait in memory."""
        was_stuck = bool(self._unwritten)
        finite = {key: value if math.isfinite(value) else None for key, value in row.items()}
        self._unwritten += json.dumps(finite).encode() + b"\n"
        try:
            self._flush()
        except OSError as error:
            if not was_stuck:
                log.warning(
                    "Cannot write %s (%s); keeping rows until there is room.",
                    METRICS,
                    error.strerror,
                )
        if self._listener:
            self._listener(finite)

    def sync(self) -> int:
        """Make every row durable, and return the file's size."""
        self._flush()
        os.fsync(self._file.fileno())
        return self._size

    def close(self) -> None:
        self._file.close()

    def _flush(self) -> None:
        try:
            rest = self._unwritten
            while rest:
                rest = rest[self._file.write(rest) :]
        except OSError:
            self._file.truncate(self._size)  # No half line.
            raise
        self._size += len(self._unwritten)
        self._unwritten = b""


def read_metrics(run_dir: Path) -> list[Row]:
    """The complete rows; a live run's last line may be unfinished."""
    path, rows = run_dir / METRICS, []
    try:
        lines = path.read_bytes().split(b"\n")[:-1]
    except (FileNotFoundError, NotADirectoryError):
        raise DreamerError(f"{run_dir} has no {METRICS}. Give a run directory.") from None
    except OSError as error:
        raise DreamerError(explain(error)) from None
    for number, line in enumerate(lines, 1):
        try:
            rows.append({**json.loads(line)})
        except (ValueError, TypeError):
            raise DreamerError(
                f"Line {number} of {path} is not a JSON object. Remove it."
            ) from None
    return rows
