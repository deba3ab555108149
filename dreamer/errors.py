"""Errors that the user can fix, which commands print without a traceback."""

import difflib
import errno
import importlib
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType

_FIXES = {
    (errno.EACCES, errno.EPERM): "Change the permissions, or use another path.",
    (errno.EROFS,): "Use a path that can be written.",
    (errno.ENOSPC, errno.EDQUOT): "Free some space.",
    (errno.EFBIG,): "Raise the limit on file size (ulimit -f), or use another file system.",
    (errno.EMFILE,): "Raise the limit on open files (ulimit -n).",
    (errno.ENOENT, errno.ELOOP): "Check the path, and any links in it.",
    (errno.ENOTDIR, errno.EEXIST): "A folder is needed there: move what is in its way.",
    (errno.EISDIR,): "A file is needed there, not a folder.",
    (errno.ENAMETOOLONG,): "Use a shorter name.",
    (errno.EIO, errno.ESTALE): "Check the disk, or its mount.",
}


class DreamerError(Exception):
    """A mistake that the user can mend. The message names the cause and the fix."""


def suggest(typed: object, choices: Iterable[str], otherwise: str = "") -> str:
    """A sentence that offers the nearest valid choice. If none is near, it lists them all."""
    choices = sorted(choices)
    if nearest := difflib.get_close_matches(str(typed).lower(), choices, n=1, cutoff=0.6):
        return f"Did you mean '{nearest[0]}'?"
    return otherwise or f"Choose from: {', '.join(choices)}."


def explain(error: OSError) -> str:
    """The path, the cause and the fix, as far as the system names them."""
    path = error.filename2 or error.filename
    if str(path).startswith("/proc/"):  # A run writes through a handle of its directory.
        path = os.path.realpath(path)
    fix = next((fix for numbers, fix in _FIXES.items() if error.errno in numbers), "")
    cause = error.strerror or str(error).strip().partition("\n")[0]
    return f"{cause}{f': {path}' if path else ''}. {fix}".rstrip()


@contextmanager
def os_errors_as(failure: str) -> Iterator[None]:
    """Raises an OSError as a DreamerError that starts with the sentence `failure`."""
    try:
        yield
    except OSError as error:
        raise DreamerError(f"{failure} {explain(error)}") from None


def user_path(typed: str | Path) -> Path:
    try:
        return Path(typed).expanduser()
    except RuntimeError:
        raise DreamerError(
            f"{typed} starts with a home directory that does not exist. Write the path in full."
        ) from None


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say which extra provides it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise DreamerError(
            f"{error.name} is not installed; it comes with the '{extra}' extra. "
            f"Run pip install '.[{extra}]' in the dreamer checkout."
        ) from None
