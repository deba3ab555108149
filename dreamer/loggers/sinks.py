"""Loggers in processes of their own, where they can hang or fail without harming the run."""

import logging
import queue
import threading
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Literal, NamedTuple

from dreamer.system.clock import POLL_SECONDS, Stopwatch
from dreamer.system.processes import Child, Failure
from dreamer.system.signals import signals_held

log = logging.getLogger(__name__)

MAX_WAITING_ROWS = 100_000
HURRIED_SECONDS = 3.0

Row = Mapping[str, float | Path]  # Paths are videos or pictures.
Ending = Literal["finished", "stopped", "failed"]


class StopRequest(NamedTuple):
    """Sent by a logger whose own interface was told to stop the run."""

    reason: str


class Sink:
    """Runs `target(connection, *arguments)`, which calls `receive_rows` and then sends True.

    Meanwhile it may send text for the user, or a `StopRequest`, which calls `on_stop`.
    """

    def __init__(
        self,
        name: str,
        timeout: float,
        target: str,
        *arguments: Any,
        on_stop: Callable[[], None] = lambda: None,
    ) -> None:
        self._name, self._timeout, self._child = name, timeout, Child(target, *arguments)
        self._rows: queue.SimpleQueue[Row | Ending] = queue.SimpleQueue()
        self._ended = False
        # A full socket blocks only the one thread, and the other hears a stop between rows too.
        self._listener = threading.Thread(target=self._listen, args=(on_stop,), daemon=True)
        with signals_held():  # They must wake the main thread.
            threading.Thread(target=self._send, daemon=True).start()
            self._listener.start()

    def write(self, row: Row) -> None:
        if self._ended:
            return
        if self._rows.qsize() > MAX_WAITING_ROWS:
            self._give_up("It has stopped reading.")
        else:
            self._rows.put(row)

    def close(self, ending: Ending, hurried: Callable[[], bool]) -> None:
        """Wait for the logger to finish, but only briefly once `hurried`."""
        self._rows.put(ending)
        waited = Stopwatch()
        while self._listener.is_alive():
            self._listener.join(POLL_SECONDS)
            limit = HURRIED_SECONDS if hurried() else self._timeout
            if waited.read() > limit and not self._ended:
                self._give_up(f"It did not finish in {limit:g} s.")
        self._child.stop()

    def _listen(self, on_stop: Callable[[], None]) -> None:
        while not self._ended:
            match self._child.receive(POLL_SECONDS):
                case str(text):
                    log.info("%s", text)
                case StopRequest(reason):
                    log.info("Stopping, as %s.", reason)
                    on_stop()
                case Failure(reason):
                    self._give_up(reason.splitlines()[-1])
                case True:
                    self._ended = True

    def _give_up(self, reason: str) -> None:
        self._ended = True
        log.warning("Leaving %s behind; metrics.jsonl is complete. %s", self._name, reason)

    def _send(self) -> None:
        while not isinstance(row := self._rows.get(), str):
            self._child.send(row)
        self._child.send(row)


def receive_rows(connection: Connection, write: Callable[[Row], object]) -> Ending:
    while not isinstance(message := connection.recv(), str):
        write(message)
    return message  # type: ignore[return-value]
