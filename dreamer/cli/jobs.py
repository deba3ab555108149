"""One run of a sweep: a fresh process, and the stand-in for it that Hydra's launcher runs.

Launchers kill a job's whole process tree without notice. So the trainer leaves that tree, and takes
the loss of its stand-in as a stop. It stays in the process group, where a terminal can signal it.
"""

import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from typing import Any

from dreamer.settings.config import Config
from dreamer.system.signals import SAVES, STOPS, StopSignal, signals_held
from dreamer.system.streams import shield_output


def run_job(config: Config) -> int:
    """Returns the trainer's exit status. Signals are passed on to it, and a stop exits."""
    before: dict[int, Any] = {number: signal.getsignal(number) for number in STOPS + SAVES}
    ours, theirs = Pipe()
    heard, status = [], 1

    def pass_on(number: int, _: object) -> None:
        # A launcher's own handler may requeue the job and exit, so the run has to end first.
        ends = number in STOPS or callable(before[number])
        if ends and number not in heard:
            heard.append(number)
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGTERM if ends and number in SAVES else number)

    try:
        with signals_held(), theirs:
            command = [sys.executable, "-m", "dreamer.train", f"--job={theirs.fileno()}"]
            environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
            subprocess.run(command, pass_fds=[theirs.fileno()], env=environment, check=True)
            pid = ours.recv()
            ours.send(config)
            for number, handler in before.items():
                if handler != signal.SIG_IGN or number in SAVES:
                    signal.signal(number, pass_on)
        with suppress(EOFError, ConnectionError):
            while True:  # Until its process has ended.
                status = ours.recv()
    finally:
        ours.close()
        for number, handler in before.items():
            signal.signal(number, handler)
    for each in heard:
        if callable(before[each]):
            signal.raise_signal(each)
    if heard:
        sys.exit(128 + heard[0])
    return status


def serve_job(fd: int, train: Callable[[Config, StopSignal], int]) -> int:
    """The trainer's side of `run_job`."""
    connection = Connection(os.dup(fd))  # `fd` itself stays open until the process ends.
    os.set_inheritable(fd, False)
    if pid := os.fork():
        connection.send(pid)
        os._exit(0)
    try:
        config, stop = connection.recv(), StopSignal()
    except (EOFError, ConnectionError):  # The sweep was stopped just now.
        return 1
    shield_output()
    stop.install()

    def stop_when_alone() -> None:
        connection.poll(None)
        if not stop.requested:
            os.kill(os.getpid(), signal.SIGTERM)

    with signals_held():
        threading.Thread(target=stop_when_alone, daemon=True).start()
    status = train(config, stop)
    with suppress(OSError):
        connection.send(status)
    return status
