"""Code that a setting names, as `module:name`."""

import functools
import importlib
from typing import Any

from dreamer.errors import DreamerError, suggest


def imported(path: str, key: str = "") -> Any:
    """The callable that `path` names. `key` is the setting that holds it, for messages."""
    said = f"{key}={path}" if key else path
    module_name, colon, name = path.partition(":")
    if not (module_name and colon and name) or module_name.startswith("."):
        raise DreamerError(f"{said} is not an import path. Write module:callable.")
    try:
        module = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        if not f"{module_name}.".startswith(f"{error.name}."):  # The module's own import failed.
            raise
        raise DreamerError(
            f"{said}: there is no module '{error.name}'. Start in the folder that holds it, "
            "or add that folder to PYTHONPATH."
        ) from None
    try:
        found = functools.reduce(getattr, name.split("."), module)
    except AttributeError:
        public = [each for each in vars(module) if not each.startswith("_")]
        hint = suggest(name, public, otherwise="Check the name.")
        raise DreamerError(f"{said}: {module_name} has no '{name}'. {hint}") from None
    if not callable(found):
        raise DreamerError(f"{said} is not callable. Name a function or a class.")
    return found
