"""Turns the objects that are given to `fit` into settings that other processes can follow."""

import functools
import os
import sys
from collections.abc import Mapping
from typing import Any
from unittest import mock

import cloudpickle
import numpy as np
import torch

from dreamer.errors import DreamerError
from dreamer.settings.imports import CODE_KEYS, PASSED, Passed, replace_code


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

    return {key: _plain(key, value) for key, value in replace_code(given, name).items()}


def passed(key: str, label: str, value: Any, code: Any) -> Passed:
    """`value` as it is now, with the source of `code` if another process could not import it."""
    module = sys.modules.get(getattr(code, "__module__", ""))
    by_value = module if module and not _findable(module.__name__) else None
    if by_value:
        cloudpickle.register_pickle_by_value(by_value)
    try:
        # With its ids, loading a class here would overwrite the methods of the caller's own.
        with mock.patch("cloudpickle.cloudpickle._get_or_create_tracker_id", return_value=None):
            return Passed.of(PASSED + label, cloudpickle.dumps(value))
    except Exception as error:
        raise DreamerError(
            f"{key}: {label} cannot be sent to another process ({error}). Let it open files, "
            "locks and simulators itself, instead of referring to open ones."
        ) from error
    finally:
        if by_value:
            cloudpickle.unregister_pickle_by_value(by_value)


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
        return {name: _plain(f"{key}.{name}", part) for name, part in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(key, item) for item in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, torch.device):
        return str(value)
    if callable(value):
        raise DreamerError(f"{key} takes no code. The keys that do are {', '.join(CODE_KEYS)}.")
    raise DreamerError(
        f"{key} must be a number, text, a list or a mapping, not a {type(value).__name__}. "
        "To give an environment other things, pass fit a function that makes it."
    )
