"""Turn plain data, as people type it, into typed dataclasses."""

import dataclasses
import functools
import re
import types
import typing
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, TypeVar

from dreamer.errors import DreamerError, suggest
from dreamer.settings.declaration import leaf_types
from dreamer.settings.upgrade import REMOVED_SETTINGS

T = TypeVar("T")

# What a value must be, by the type of pydantic's error.
NEEDS = {
    "greater_than": "above {gt:,.12g}",
    "greater_than_equal": "at least {ge:,.12g}",
    "less_than_equal": "at most {le:,.12g}",
    "int_from_float": "a whole number",
    "int_parsing_size": "below 1e18",
    "bool_parsing": "true or false",
}


def parse(kind: type[T], data: Any, key: str = "") -> T:
    """Build dataclass `kind` from nested mappings. Errors name the dotted key."""
    if not isinstance(data, Mapping):
        raise DreamerError(f"{key} is a section; set one of its keys, not {data!r}.")
    prefix = f"{key}." if key else ""
    hints = {field.name: field.type for field in dataclasses.fields(kind)}  # type: ignore[arg-type]
    for name in data:
        if name not in hints:
            raise unknown_key(f"{prefix}{name}", (prefix + valid for valid in hints))
    for name in hints:
        if name not in data and not hasattr(kind, name):
            raise DreamerError(f"{prefix}{name} is missing; give it a value.")
    return kind(**{name: convert(hints[name], data[name], prefix + name) for name in data})


def unknown_key(key: str, known: Iterable[str], otherwise: str = "") -> DreamerError:
    if key in REMOVED_SETTINGS:
        return DreamerError(f"{key} is no longer a setting; drop it. {REMOVED_SETTINGS[key]}")
    return DreamerError(f"Unknown key '{key}'. {suggest(key, known, otherwise)}")


def flatten(
    tree: Any,
    nests: Callable[[str, Any], object] = lambda _, part: isinstance(part, Mapping) and part,
    prefix: str = "",
) -> dict[str, Any]:
    """The leaves of mappings or sequences, by dotted keys. `nests(key, part)` finds a branch."""
    flat: dict[str, Any] = {}
    for name, part in tree.items() if isinstance(tree, Mapping) else enumerate(tree):
        key = f"{prefix}{name}"
        flat |= flatten(part, nests, f"{key}.") if nests(key, part) else {key: part}
    return flat


def by_setting(kind: type, values: Mapping[str, Any]) -> dict[str, Any]:
    """A section of `kind` that is given as a mapping stands for each of its keys."""
    keys = leaf_types(kind)
    return flatten(
        values,
        lambda key, part: (
            isinstance(part, Mapping) and any(leaf.startswith(f"{key}.") for leaf in keys)
        ),
    )


def check_unambiguous(key: str, typed: str) -> None:
    """For a whole number. In much of the world, 200.000 is two hundred thousand."""
    if re.fullmatch(r"[1-9]\d{0,2}(\.\d{3})+", typed):
        raise DreamerError(
            f"{key}={typed} is ambiguous. Write {typed.replace('.', '_')} for thousands, "
            "or a whole number without a point."
        )


def convert(hint: Any, value: Any, key: str) -> Any:
    """Looser than pydantic where people are: a word has any case, and one item is a list."""
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin in (typing.Union, types.UnionType):  # Only `X | None` occurs.
        return None if value is None else convert(arguments[0], value, key)
    if origin is Literal:
        word = str(value).strip().lower()
        if word not in arguments:
            raise DreamerError(f"{key} cannot be '{value}'. {suggest(word, arguments)}")
        return word
    if origin is list:
        items = value if isinstance(value, list | tuple) else [value]
        return [convert(arguments[0], item, key) for item in items]
    if origin is dict:
        if not isinstance(value, Mapping):
            raise DreamerError(f"{key} must be a mapping such as {{name: 1}}, not {value!r}.")
        if arguments[1] is Any:
            return dict(value)
        if value and arguments[1] is str:  # A name may have dots, which Hydra reads as nesting.
            value = flatten(value)
        return {str(k): convert(arguments[1], v, f"{key}.{k}") for k, v in value.items()}
    if dataclasses.is_dataclass(hint):
        return parse(hint, value, key)  # type: ignore[arg-type]
    if hint is str:
        if value is None:
            raise DreamerError(f"{key} is missing; give it as {key}=...")
        if isinstance(value, Mapping | list):
            raise DreamerError(f"{key} must be text, not {value!r}.")
        return value if isinstance(value, str) else str(value)  # A `Passed` stays one.
    return _scalar(hint, value, key)


def _scalar(hint: Any, value: Any, key: str) -> Any:
    import pydantic  # Only here, which a worker process never comes to.

    try:  # From text, so that true is no number. As a float first, so that 1e6 is a whole one.
        plain = _validator(bool if hint is bool else pydantic.FiniteFloat)(str(value))
        return _validator(hint)(plain)
    except pydantic.ValidationError as error:
        fault = error.errors()[0]
        need = NEEDS.get(fault["type"], "a finite number").format(**fault.get("ctx", {}))
        raise DreamerError(f"{key} must be {need}, not {value!r}.") from None


@functools.cache
def _validator(hint: Any) -> Any:
    from pydantic import TypeAdapter

    return TypeAdapter(hint).validate_python
