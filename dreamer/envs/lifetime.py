"""What surrounds a user's environment: global random generators, and time to close."""

import logging
import os
import random
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

from dreamer.envs.mistakes import describe
from dreamer.errors import DreamerError
from dreamer.system.processes import Child

log = logging.getLogger(__name__)

# Unused otherwise, and fatal by default, which suits a child that has nothing open yet.
DISMISSAL = signal.SIGVTALRM
ANSWER_SECONDS = 2.0

_closing = False
_has_hung = False


class Overdue(BaseException):
    """Not an Exception, which the code that hangs might catch and go on."""


def seed_generators(seed: int) -> None:
    """Many environments draw from these, whatever seed their `reset` is given."""
    random.seed(seed)
    np.random.seed(seed)
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(seed)


@contextmanager
def generators_kept() -> Iterator[None]:
    """Leave the global generators as they were."""
    torch = sys.modules.get("torch")
    states = random.getstate(), np.random.get_state(), torch and torch.get_rng_state()
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        if torch:
            torch.set_rng_state(states[2])


@contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    """Raises `Overdue`. Python can interrupt only its main thread, and no native code."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return

    def interrupt(*_: object) -> None:
        raise Overdue

    previous = signal.signal(signal.SIGALRM, interrupt)
    callers_timer = signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
        signal.setitimer(signal.ITIMER_REAL, *callers_timer)


def close_all(envs: Iterable[Any], seconds: float) -> None:
    """Give each `close` its time, whatever the others do. After a hang, the rest get a tenth."""
    global _closing, _has_hung
    _closing = True
    for env in envs:
        try:
            with time_limit(seconds / 10 if _has_hung else seconds):
                env.close()
        except Overdue:
            if not _has_hung:
                log.warning("close() did not return within env.close_timeout=%g s.", seconds)
            _has_hung = True
        except Exception as error:
            log.warning("close() failed. %s", describe(error))
    _closing = False


@contextmanager
def closed_after(envs: list[Any], seconds: float) -> Iterator[list[Any]]:
    """Closes all that the list holds by then."""
    try:
        yield envs
    finally:
        close_all(envs, seconds)


@contextmanager
def dismissible(connection: Connection) -> Iterator[None]:
    """In a child: on `dismiss`, hang up, and unwind to where its environments are closed."""

    def leave(*_: object) -> None:
        with suppress(OSError), socket.socket(fileno=os.dup(connection.fileno())) as line:
            line.shutdown(socket.SHUT_RDWR)  # Unlike closing, this holds if a fork shares it.
        if not _closing:
            raise DreamerError("The process was dismissed.")

    signal.signal(DISMISSAL, leave)
    try:
        yield
    finally:
        signal.signal(DISMISSAL, signal.SIG_IGN)


def dismiss(children: Sequence[Child], seconds: float, patience: float = 0.0) -> None:
    """End children that hold environments, giving them `seconds` to close those.

    They have `patience` to end by themselves. One that does not answer at all is killed.
    """
    children = [child for child in children if not child.connection.closed]
    deadline = time.monotonic() + patience
    for child in children:
        with suppress(subprocess.TimeoutExpired):
            child.process.wait(max(0, deadline - time.monotonic()))
        child.process.send_signal(DISMISSAL)
    deadline = time.monotonic() + ANSWER_SECONDS
    for child in children:
        answered = child.process.poll() is None and _hangs_up(child.connection, deadline)
        child.stop(grace=answered * max(0, deadline + seconds - time.monotonic()))


def _hangs_up(connection: Connection, deadline: float) -> bool:
    try:
        while connection.poll(max(0, deadline - time.monotonic())):
            connection.recv_bytes()
    except (EOFError, OSError):
        return True
    return False
