"""Turns the objects that are given to `fit` into settings that other processes can follow."""

import functools
import io
import os
import pkgutil
import sys
from collections.abc import Mapping
from typing import Any
from unittest import mock

import cloudpickle
import numpy as np
import torch

from dreamer.errors import DreamerError
from dreamer.settings.imports import CODE_KEYS, PASSED, Passed, replace_code

# Code may hold a few on purpose. Half of all that there are, or many, are a copy of the lot.
FEW_VARIABLES, MANY_VARIABLES = 3, 12


def as_settings(given: Mapping[str, Any]) -> dict[str, Any]:
    """Plain data, as YAML can hold it, with a name in the place of each class and function."""
    taken: set[tuple[str, str]] = set()

    def name(key: str, code: Any) -> str:
        if isinstance(code, str):
            return code
        if not callable(code) or isinstance(code, torch.nn.Module):
            raise DreamerError(
                f"{key} takes a class or a function that makes the object, or module:callable, "
                f"not a {type(code).__name__}. A lambda will do."
            )
        if path := _import_path(code):
            return path
        inner = _defined(code)
        label = getattr(inner, "__name__", type(inner).__name__).strip("<>")
        while (key, label) in taken:  # Two wrappers may both be a lambda.
            label += "_"
        taken.add((key, label))
        return passed(key, label, code, inner)

    settings = {key: _plain(key, value) for key, value in replace_code(given, name).items()}
    for key, value in settings.items():
        _refuse_environment_copy(key, repr(value).encode())
    return settings


def passed(key: str, label: str, value: Any, code: Any) -> Passed:
    """`value` as it is now, with the source of `code` if another process could not import it."""
    module = sys.modules.get(getattr(code, "__module__", ""))
    by_value = module if module and not _findable(module.__name__) else None
    if by_value:
        cloudpickle.register_pickle_by_value(by_value)
    file = io.BytesIO()
    try:
        # With its ids, loading a class here would overwrite the methods of the caller's own.
        with mock.patch("cloudpickle.cloudpickle._get_or_create_tracker_id", return_value=None):
            _Pickler(file).dump(value)
    except Exception as error:
        raise DreamerError(
            f"{key}: {label} cannot be sent to another process ({error}). Let it open files, "
            "locks and simulators itself, instead of referring to open ones."
        ) from error
    finally:
        if by_value:
            cloudpickle.unregister_pickle_by_value(by_value)
    _refuse_environment_copy(f"{key}: {label}", file.getvalue())
    return Passed.of(PASSED + label, file.getvalue())


class _Pickler(cloudpickle.Pickler):
    """Stores the environment variables by name, so that whoever loads them gets their own."""

    def reducer_override(self, value: Any) -> Any:
        for name in ("environ", "environb"):
            if value is getattr(os, name):
                return pkgutil.resolve_name, (f"os:{name}",)
        return super().reducer_override(value)


def _refuse_environment_copy(subject: str, stored: bytes) -> None:
    """A copy can be of any type, so this looks for the variables in what would be stored."""
    held = sum(name in stored and value in stored for name, value in os.environb.items() if value)
    if held > max(FEW_VARIABLES, min(MANY_VARIABLES, len(os.environb) // 2)):
        raise DreamerError(
            f"{subject} holds a copy of {held} environment variables, which would be stored in the "
            "run with any secrets among them. Read os.environ inside the function or class instead."
        )


def _defined(code: Any) -> Any:
    return _defined(code.func) if isinstance(code, functools.partial) else code


def _import_path(code: Any) -> str | None:
    module, name = getattr(code, "__module__", None), getattr(code, "__qualname__", "")
    if module and _findable(module) and getattr(sys.modules.get(module), name, None) is code:
        return f"{module}:{name}"
    return None


def _findable(module: str) -> bool:
    """Whether a new process can import it. A script or a notebook must not run again there."""
    if module == "__main__" or module not in sys.modules:
        return False
    parts, spec = module.split("."), None
    for depth in range(len(parts)):  # As `import` would, if nothing had been imported yet.
        name, within = ".".join(parts[: depth + 1]), spec and spec.submodule_search_locations
        spec = next(filter(None, (each.find_spec(name, within) for each in sys.meta_path)), None)
        if spec is None:
            return False
    return spec is not None and spec.origin == getattr(sys.modules[module].__spec__, "origin", "")


def _plain(key: str, value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {_plain(key, name): _plain(f"{key}.{name}", part) for name, part in value.items()}
    if isinstance(value, list | tuple):
        items = [_plain(key, item) for item in value]
        return tuple(items) if isinstance(value, tuple) else items
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if value is None or isinstance(value, str | bytes | int | float):
        return value
    if isinstance(value, torch.device):
        return str(value)
    if callable(value):
        raise DreamerError(f"{key} takes no code. The keys that do are {', '.join(CODE_KEYS)}.")
    raise DreamerError(
        f"{key} must be a number, text, a list or a mapping, not a {type(value).__name__}. "
        "To give an environment other things, pass fit a function that makes it."
    )
