"""Builds the kernels for this CPU, once, and loads them. It does not import torch."""

import ctypes
import fcntl
import hashlib
import os
import platform
import shlex
import subprocess
from functools import cache
from pathlib import Path

SOURCES = Path(__file__).with_name("native")
# No fast-math: NaN and inf must survive, so that an update with one is skipped.
FLAGS = (
    *("-std=c++17", "-O2", "-fopenmp-simd", "-ffp-contract=fast"),
    *("-fno-math-errno", "-fno-trapping-math", "-fno-strict-aliasing", "-fPIC", "-pthread"),
)


class BuildError(Exception):
    """Its message is one line."""


@cache
def kernels() -> ctypes.CDLL:
    library = ctypes.CDLL(str(built_library()))
    library.operations.restype = ctypes.c_char_p
    return library


def build_problem() -> str | None:
    """Why there are no kernels, in one line; None if there are."""
    try:
        kernels()
    except (BuildError, OSError) as error:
        return str(error)
    return None


def built_library() -> Path:
    this_cpu = "-march=native" if platform.machine() == "x86_64" else "-mcpu=native"
    compiler, *options = shlex.split(os.environ.get("CXX") or "c++")
    command = [compiler, this_cpu, *FLAGS, *options]
    # The predefined macros name the compiler's version and every feature of the CPU that it uses.
    macros = _run([*command, "-dM", "-E", "-x", "c++", os.devnull])
    sources = [path.read_bytes() for path in sorted(SOURCES.iterdir())]
    key = hashlib.sha256(repr((command, sorted(macros.splitlines()), sources)).encode())
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "dreamer"
    path = folder / f"kernels-{key.hexdigest()[:20]}.so"
    if path.exists():
        return path
    folder.mkdir(parents=True, exist_ok=True)
    with path.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not path.exists():
            # Named for the process, as a killed run's compiler may still be writing.
            unfinished = path.with_suffix(f".{os.getpid()}.partial")
            _run([*command, "-shared", str(SOURCES / "kernels.cpp"), "-o", str(unfinished)])
            with unfinished.open("rb") as file:
                os.fsync(file.fileno())
            unfinished.replace(path)
    return path


def _run(command: list[str]) -> str:
    try:
        result = subprocess.run(command, capture_output=True, text=True, errors="replace")
    except FileNotFoundError:
        raise BuildError(f"there is no C++ compiler '{command[0]}'") from None
    if result.returncode:
        lines = result.stderr.splitlines() or [f"{command[0]} exited with {result.returncode}"]
        raise BuildError(next((line for line in lines if "error" in line), lines[-1]))
    return result.stdout
