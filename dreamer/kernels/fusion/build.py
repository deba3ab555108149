"""Builds the kernels for this CPU, once, and loads them. It does not import torch."""

import ctypes
import fcntl
import hashlib
import os
import platform
import shlex
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import platformdirs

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
    library.operations.restype = library.call_names.restype = ctypes.c_char_p
    library.idle_seconds.restype = ctypes.c_double
    return library


def build_problem() -> str | None:
    """Why there are no kernels, in one line; None if there are."""
    try:
        kernels()
    except (BuildError, OSError, ValueError) as error:  # The last is for a quote in CXX.
        return str(error)
    return None


def built_library() -> Path:
    this_cpu = "-march=native" if platform.machine() == "x86_64" else "-mcpu=native"
    words = shlex.split(os.environ.get("CXX", "")) or ["c++"]
    # A launcher such as ccache comes first, and the user's options last, where they prevail.
    split = next((i for i, word in enumerate(words) if word.startswith("-")), len(words))
    command = [*words[:split], this_cpu, *FLAGS, *words[split:]]
    # The predefined macros name the compiler's version and every feature of the CPU that it uses.
    macros = _run([*command, "-dM", "-E", "-x", "c++", os.devnull])
    sources = [path.read_bytes() for path in sorted(SOURCES.iterdir())]
    key = _digest(repr((command, sorted(macros.splitlines()), sources)).encode())
    folder = platformdirs.user_cache_path("dreamer")
    stem = f"kernels-{os.geteuid()}-{key}"
    if path := _cached(folder, stem):
        return path
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / f"{stem}.lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if path := _cached(folder, stem):
            return path
        with tempfile.TemporaryDirectory(dir=folder) as private:
            built = Path(private, "kernels.so")
            _run([*command, "-shared", str(SOURCES / "kernels.cpp"), "-o", str(built)])
            built.chmod(0o755)
            return built.replace(folder / f"{stem}-{_digest(built.read_bytes())}.so")


def _cached(folder: Path, stem: str) -> Path | None:
    """A library that only this user can have written, with the content that its name promises."""
    for path in folder.glob(f"{stem}-*.so"):
        status = path.lstat()
        is_own = status.st_uid == os.geteuid() and not status.st_mode & 0o022
        if is_own and path.stem == f"{stem}-{_digest(path.read_bytes())}":
            return path
    return None


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:20]


def _run(command: list[str]) -> str:
    try:
        result = subprocess.run(command, capture_output=True, text=True, errors="replace")
    except FileNotFoundError:
        raise BuildError(f"there is no C++ compiler '{command[0]}'") from None
    if result.returncode:
        lines = result.stderr.splitlines() or [f"{command[0]} exited with {result.returncode}"]
        raise BuildError(next((line for line in lines if "error" in line), lines[-1]))
    return result.stdout
