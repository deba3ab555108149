"""Turn plain data, as people type it, into typed dataclasses."""

import dataclasses
import functools
import math
import re
import types
import typing
from collections.abc import Mapping
from typing import Annotated, Any, Literal, TypeVar

from dreamer.errors import DreamerError, suggest

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class Range:
    low: float
    high: float = math.inf
    exclusive: bool = False

    def check(self, value: float, key: str) -> None:
        if value < self.low or (self.exclusive and value == self.low):
            bound = "above" if self.exclusive else "at least"
            raise DreamerError(f"{key} must be {bound} {self.low}, not {value}.")
        if value > self.high:
            raise DreamerError(f"{key} must be at most {self.high}, not {value}.")


def parse(kind: type[T], data: Any, key: str = "") -> T:
    """Build dataclass `kind` from nested mappings. Errors name the dotted key."""
    if not isinstance(data, Mapping):
        raise DreamerError(f"{key} is a section; set one of its keys, not {data!r}.")
    prefix = f"{key}." if key else ""
    hints = typing.get_type_hints(kind, include_extras=True)
    for name in data:
        if name not in hints:
            choices = (prefix + valid for valid in hints)
            raise DreamerError(
                f"Unknown key '{prefix}{name}'. {suggest(f'{prefix}{name}', choices)}"
            )
    for name in hints:
        if name not in data and not hasattr(kind, name):
            raise DreamerError(f"{prefix}{name} is missing; give it a value.")
    return kind(**{name: _convert(hints[name], data[name], prefix + name) for name in data})


def flatten(data: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested mappings as one mapping from dotted keys."""
    flat: dict[str, Any] = {}
    for name, value in data.items():
        if isinstance(value, Mapping) and value:
            flat |= flatten(value, f"{prefix}{name}.")
        else:
            flat[f"{prefix}{name}"] = value
    return flat


@functools.cache
def leaf_types(kind: type) -> dict[str, Any]:
    """The type of each dotted key of dataclass `kind`, without its range or `| None`."""
    found: dict[str, Any] = {}
    for name, hint in typing.get_type_hints(kind).items():
        if typing.get_origin(hint) in (typing.Union, types.UnionType):
            hint = typing.get_args(hint)[0]
        if isinstance(hint, type) and dataclasses.is_dataclass(hint):
            found |= {f"{name}.{key}": leaf for key, leaf in leaf_types(hint).items()}
        else:
            found[name] = hint
    return found


def check_unambiguous(key: str, typed: str) -> None:
    """For a whole number. In much of the world, 200.000 is two hundred thousand."""
    if re.fullmatch(r"[1-9]\d{0,2}(\.\d{3})+", typed):
        raise DreamerError(
            f"{key}={typed} is ambiguous. Write {typed.replace('.', '_')} for thousands, "
            "or a whole number without a point."
        )


def _convert(hint: Any, value: Any, key: str) -> Any:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin in (typing.Union, types.UnionType):  # Only `X | None` occurs.
        return None if value is None else _convert(arguments[0], value, key)
    if origin is Annotated:
        number = _convert(arguments[0], value, key)
        arguments[1].check(number, key)
        return number
    if origin is Literal:
        word = str(value).strip().lower()
        if word not in arguments:
            raise DreamerError(f"{key} cannot be '{value}'. {suggest(word, arguments)}")
        return word
    if origin is list:
        items = value if isinstance(value, list | tuple) else [value]
        return [_convert(arguments[0], item, key) for item in items]
    if origin is dict:
        if not isinstance(value, Mapping):
            raise DreamerError(f"{key} must be a mapping such as {{name: 1}}, not {value!r}.")
        if arguments[1] is Any:
            return dict(value)
        if value and arguments[1] is str:  # A name may have dots, which Hydra reads as nesting.
            value = flatten(value)
        return {str(k): _convert(arguments[1], v, f"{key}.{k}") for k, v in value.items()}
    if dataclasses.is_dataclass(hint):
        return parse(hint, value, key)  # type: ignore[arg-type]
    if hint is bool:
        if str(value).lower() not in ("true", "false", "1", "0"):
            raise DreamerError(f"{key} must be true or false, not {value!r}.")
        return str(value).lower() in ("true", "1")
    if hint is str:
        if value is None:
            raise DreamerError(f"{key} is missing; give it as {key}=...")
        if isinstance(value, Mapping | list):
            raise DreamerError(f"{key} must be text, not {value!r}.")
        return value if isinstance(value, str) else str(value)  # A `Passed` stays one.
    return _number(hint, value, key)


def _number(hint: type, value: Any, key: str) -> float:
    try:
        number = math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError):
        number = math.nan
    if not math.isfinite(number):
        raise DreamerError(f"{key} must be a finite number, not {value!r}.")
    if hint is int and not number.is_integer():
        raise DreamerError(f"{key} must be a whole number, not {value!r}.")
    return int(number) if hint is int else number
