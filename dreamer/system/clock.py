"""Time for judging whether another process hangs."""

import time

POLL_SECONDS = 0.1
LONGEST_GAP = 0.25


class Stopwatch:
    """Counts the seconds in which it is being read, which should be every `POLL_SECONDS` or so.

    A long gap between two readings hardly counts. The whole job may have been suspended in it,
    and then the other process had no chance to answer.
    """

    def __init__(self) -> None:
        self._seconds, self._read_at = 0.0, time.monotonic()

    def read(self) -> float:
        now = time.monotonic()
        self._seconds += min(now - self._read_at, LONGEST_GAP)
        self._read_at = now
        return self._seconds
