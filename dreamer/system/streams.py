"""Standard output and error that can neither raise into training nor hold it up."""

import io
import os
import select
import sys
from typing import Any

STALL_SECONDS = 1.0


class _Lossy(io.FileIO):
    """Drops what cannot be written: the reader is gone or has stopped, or the disk is full."""

    _stalled = False

    def write(self, data: Any) -> int:
        try:
            patience = 0 if self._stalled else STALL_SECONDS
            self._stalled = not select.select([], [self], [], patience)[1]
            # A pipe that is ready takes this much without blocking. The caller sends the rest.
            written = None if self._stalled else super().write(data[: select.PIPE_BUF])
        except OSError:
            written = None
        return len(data) if written is None else written


def shield_output() -> None:
    """Replace `sys.stdout` and `sys.stderr`, for this package's prints and an environment's."""
    for fd, name in ((1, "stdout"), (2, "stderr")):
        old = getattr(sys, name)
        if old is None:  # Closed at launch. The next file to be opened would take its place.
            os.dup2(os.open(os.devnull, os.O_WRONLY), fd)
            os.set_inheritable(fd, True)
        stream = io.TextIOWrapper(
            io.BufferedWriter(_Lossy(fd, "w", closefd=False)),
            encoding=old and old.encoding,
            errors="backslashreplace",
            line_buffering=True,
        )
        setattr(sys, name, stream)
