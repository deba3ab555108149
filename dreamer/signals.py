"""The first SIGTERM or Ctrl-C asks for a stop; the second exits at once."""

import os
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager

# Tools such as `timeout` deliver one signal twice, to the process and to its group.
ECHO_SECONDS = 0.02


class Interrupted(KeyboardInterrupt):
    """Raised by a signal inside `StopSignal.interruptible`."""


class StopSignal:
    def __init__(self) -> None:
        self.number = 0
        self._received_at = 0.0
        self._interruptible = False

    @property
    def requested(self) -> bool:
        return self.number != 0

    def install(self) -> None:
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, self._handle)

    @contextmanager
    def interruptible(self) -> Iterator[None]:
        """For long work that changes no training state, and so can be dropped at any point."""
        self._interruptible = True
        try:
            if self.requested:
                raise Interrupted
            yield
        except Exception:
            if self.requested:  # Libraries wrap the interruption in errors of their own.
                raise Interrupted from None
            raise
        finally:
            self._interruptible = False

    def _handle(self, number: int, _: object) -> None:
        if not self.requested:
            self.number, self._received_at = number, time.monotonic()
            os.write(2, b"\nStopping. A second signal exits at once, without saving.\n")
            if self._interruptible:
                raise Interrupted
        elif time.monotonic() - self._received_at > ECHO_SECONDS:
            os._exit(128 + number)
