"""Helper processes that cannot outlive their parent, and memory shared with them.

`multiprocessing`'s locks, events and queues can hang once a child is killed, and its named shared
memory outlives a killed parent. Here each child has one socket, and memory has no name.
"""

import ctypes
import gc
import logging
import mmap
import os
import pkgutil
import signal
import socket
import struct
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from dreamer.errors import DreamerError
from dreamer.system.clock import POLL_SECONDS, Stopwatch
from dreamer.system.signals import handle_signals, signals_held
from dreamer.system.streams import shield_output

PR_SET_PDEATHSIG = 1
HALF_MESSAGE_TIMEOUT = 5  # Seconds; a child can freeze in the middle of a message.


class Failure(NamedTuple):
    """Sent in place of a result. Trying again is pointless when it is `fatal`."""

    reason: str
    fatal: bool = False


class Child:
    """Runs `module:function` as `function(connection, *arguments)` in a fresh interpreter.

    With `keyboard` it shares our standard input, for an environment that waits for a person.
    """

    def __init__(
        self, target: str, *arguments: Any, fds: Sequence[int] = (), keyboard: bool = False
    ) -> None:
        ours, theirs = socket.socketpair()
        ours.setsockopt(
            socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", HALF_MESSAGE_TIMEOUT, 0)
        )
        search_path = os.pathsep.join(map(str, sys.path))
        with theirs, signals_held():
            self.process = subprocess.Popen(
                [
                    sys.executable,
                    "-P",
                    "-c",
                    "import dreamer.system.processes as p; p.serve()",
                    target,
                    str(theirs.fileno()),
                    str(os.getpid()),
                ],
                stdin=None if keyboard else subprocess.DEVNULL,
                pass_fds=(theirs.fileno(), *fds),
                env=os.environ | {"PYTHONPATH": search_path, "OMP_NUM_THREADS": "1"},
                start_new_session=True,  # Ctrl-C is for the parent, which saves first.
            )
        self.connection = Connection(ours.detach())
        self.send(arguments)

    def send(self, message: Any) -> None:
        with suppress(OSError):  # `receive` reports the death.
            self.connection.send(message)

    def receive(self, timeout: float = 0.0) -> Any:
        """The next message; None if there is none in time; a `Failure` if the child is gone."""
        try:
            waited = Stopwatch()
            while not self.connection.poll(min(timeout, POLL_SECONDS)):
                if waited.read() >= timeout:
                    return None
            return self.connection.recv()
        except (EOFError, OSError):
            code = self.stop(grace=0.5)
            return Failure(
                f"It was killed by signal {-code}."
                if code < 0
                else f"It exited with status {code}."
            )

    def stop(self, grace: float = 0.0) -> int:
        """Hang up, wait `grace` seconds, then kill the child and all that it started."""
        if not self.connection.closed:
            self.connection.close()
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(grace)
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self.process.pid, signal.SIGKILL)
        return self.process.wait()


def shared_file(size: int) -> int:
    """A descriptor of `size` zero bytes that vanish with their last user. /dev/shm is not used."""
    if hasattr(os, "memfd_create"):
        fd = os.memfd_create("dreamer")
    else:
        fd, path = tempfile.mkstemp()
        os.unlink(path)
    os.ftruncate(fd, size)
    return fd


def map_file(fd: int) -> memoryview:
    return memoryview(mmap.mmap(fd, 0))


@contextmanager
def lasting_imports() -> Iterator[None]:
    """Hide modules from the garbage collector, which would spend a second on torch's alone."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def serve() -> None:
    """The entry point of a `Child`."""
    target, fd, parent = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
    _die_with(parent)
    # Schedulers signal every process of a job. A handler, unlike SIG_IGN, is not inherited.
    handle_signals(lambda *_: None)
    shield_output()
    logging.lastResort.setFormatter(logging.Formatter("Warning: %(message)s"))  # type: ignore[union-attr]
    os.set_inheritable(fd, False)
    connection = Connection(fd)
    try:
        with lasting_imports():
            arguments = connection.recv()
            run = pkgutil.resolve_name(target)
        run(connection, *arguments)
    except Exception as error:
        fatal = isinstance(error, DreamerError)
        with suppress(OSError):  # The usual end: the parent hung up.
            connection.send(
                Failure(str(error) if fatal else traceback.format_exc().rstrip(), fatal)
            )
    sys.stdout.flush()
    os._exit(0)  # Tearing torch down takes a second, for nothing.


def _die_with(parent: int) -> None:
    if sys.platform == "linux":  # Works even while native code holds the GIL.
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os.killpg(0, signal.SIGKILL)  # The group is its own, with all that it started.

    threading.Thread(target=watch, daemon=True).start()
