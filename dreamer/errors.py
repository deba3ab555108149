"""Errors that the user can fix, which commands print without a traceback."""

import difflib
import importlib
from collections.abc import Iterable
from types import ModuleType


class DreamerError(Exception):
    """The message names the cause and the fix."""


def suggest(typed: object, choices: Iterable[str], otherwise: str = "") -> str:
    """A sentence that offers the nearest valid choice. If none is near, it lists them all."""
    choices = sorted(choices)
    if nearest := difflib.get_close_matches(str(typed).lower(), choices, n=1, cutoff=0.6):
        return f"Did you mean '{nearest[0]}'?"
    return otherwise or f"Choose from: {', '.join(choices)}."


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say which extra provides it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise DreamerError(
            f"{error.name} is not installed; it comes with the '{extra}' extra. "
            f"Run pip install '.[{extra}]' in the dreamer checkout."
        ) from None
