"""Ends every process that descends from this one, however this one ends. Linux only.

Descendants are known by a mark: a random value for a resource limit that the kernel no longer
enforces. Unlike a parent, a process group or a variable, it survives daemonising and a cleared
environment. The reaper runs this file as a script, so it imports only the standard library.
"""

import atexit
import os
import resource
import signal
import subprocess
import sys
import time

RLIMIT_LOCKS = 10
WATCH_SECONDS = 0.2


def end_descendants_at_exit() -> None:
    from dreamer.system.signals import signals_held  # The script cannot import it.

    if sys.platform != "linux" or resource.getrlimit(RLIMIT_LOCKS)[1] != resource.RLIM_INFINITY:
        return
    mark, owner = 2**56 + int.from_bytes(os.urandom(7)), os.getpid()
    with signals_held():  # For good: it has to outlast a signal to every process of the job.
        reaper = subprocess.Popen(
            [sys.executable, "-I", "-S", __file__, str(owner), str(mark)],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
    resource.setrlimit(RLIMIT_LOCKS, (mark, resource.RLIM_INFINITY))

    @atexit.register
    def reap_now() -> None:
        if os.getpid() == owner:
            _kill_marked(mark)
            reaper.kill()
            reaper.wait()


def _kill_marked(mark: int) -> None:
    seen = {os.getpid()}
    # Until none is new, because one may fork while the others are being killed.
    while marked := {pid for pid in _processes() - seen if _kill_if_marked(pid, mark)}:
        seen |= marked


def _processes() -> set[int]:
    return {int(name) for name in os.listdir("/proc") if name.isdigit()}


def _kill_if_marked(pid: int, mark: int) -> bool:
    try:
        if marked := resource.prlimit(pid, RLIMIT_LOCKS)[0] == mark:
            os.kill(pid, signal.SIGKILL)
    except OSError:  # It has gone, or is another user's.
        return False
    return marked


if __name__ == "__main__":
    while os.getppid() == int(sys.argv[1]):
        time.sleep(WATCH_SECONDS)
    _kill_marked(int(sys.argv[2]))
