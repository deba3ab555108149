"""Loggers in processes of their own, where they can hang or fail without harming the run."""

import logging
import queue
import threading
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Literal

from dreamer.system.clock import POLL_SECONDS, Stopwatch
from dreamer.system.processes import Child, Failure

log = logging.getLogger(__name__)

MAX_WAITING_ROWS = 100_000
HURRIED_SECONDS = 3.0

Row = Mapping[str, float | Path]  # Paths are videos or pictures.
Ending = Literal["finished", "stopped", "failed"]


class Sink:
    """Runs `target(connection, *arguments)`, which calls `receive_rows` and then sends True."""

    def __init__(self, name: str, timeout: float, target: str, *arguments: Any) -> None:
        self._name, self._timeout, self._child = name, timeout, Child(target, *arguments)
        self._rows: queue.SimpleQueue[Row | Ending] = queue.SimpleQueue()
        self._failed = False
        threading.Thread(target=self._send, daemon=True).start()  # A full socket blocks only it.

    def write(self, row: Row) -> None:
        if self._failed or self._hear(0):
            return
        if self._rows.qsize() > MAX_WAITING_ROWS:
            self._give_up("It has stopped reading.")
        else:
            self._rows.put(row)

    def close(self, ending: Ending, hurried: Callable[[], bool]) -> None:
        """Wait for the logger to finish, but only briefly once `hurried`."""
        self._rows.put(ending)
        waited = Stopwatch()
        while not self._failed and not self._hear(POLL_SECONDS):
            limit = HURRIED_SECONDS if hurried() else self._timeout
            if waited.read() > limit:
                self._give_up(f"It did not finish in {limit:g} s.")
        self._child.stop()

    def _hear(self, timeout: float) -> bool:
        """Whether the logger has ended. Text from it is for the user."""
        message = self._child.receive(timeout)
        if isinstance(message, str):
            log.info("%s", message)
        elif isinstance(message, Failure):
            self._give_up(message.reason.splitlines()[-1])
        return self._failed or message is True

    def _give_up(self, reason: str) -> None:
        self._failed = True
        log.warning("Leaving %s behind; metrics.jsonl is complete. %s", self._name, reason)

    def _send(self) -> None:
        while not isinstance(row := self._rows.get(), str):
            self._child.send(row)
        self._child.send(row)


def receive_rows(connection: Connection, write: Callable[[Row], object]) -> Ending:
    while not isinstance(message := connection.recv(), str):
        write(message)
    return message  # type: ignore[return-value]
