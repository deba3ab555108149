"""How a setting is declared: `name: type = setting(default, help)`, in a frozen dataclass.

Workers and learning code import the declarations, so these need neither Hydra nor pydantic.
"""

import dataclasses
import functools
import types
import typing
from typing import Annotated, Any

from annotated_types import Ge, Gt, Le

Count = Annotated[int, Ge(1)]
Whole = Annotated[int, Ge(0)]
Positive = Annotated[float, Gt(0)]
NonNegative = Annotated[float, Ge(0)]
Fraction = Annotated[float, Ge(0), Le(1)]


def setting(default: Any, help: str) -> Any:
    """`default` is as in a YAML file, and may be an interpolation.

    The dataclass itself gets no default, so that a stored run never takes today's unnoticed.
    """
    return dataclasses.field(metadata={"default": default, "help": help})


def section(**changed: Any) -> Any:
    """For a field that is a dataclass of settings itself. `changed` replaces defaults in it."""
    return setting(changed, "")


def defaults(kind: Any) -> dict[str, Any]:
    """Those of dataclass `kind`, as nested mappings."""
    found = {}
    for field in dataclasses.fields(kind):
        if dataclasses.is_dataclass(field.type):
            found[field.name] = defaults(field.type) | field.metadata.get("default", {})
        elif field.metadata:
            found[field.name] = field.metadata["default"]
    return found


@functools.cache
def leaf_types(kind: type) -> dict[str, Any]:
    """The type of each dotted key of dataclass `kind`, without its range or `| None`."""
    found: dict[str, Any] = {}
    hints = typing.get_type_hints(kind)
    for name, hint in ((field.name, hints[field.name]) for field in dataclasses.fields(kind)):
        if typing.get_origin(hint) in (typing.Union, types.UnionType):
            hint = typing.get_args(hint)[0]
        if isinstance(hint, type) and dataclasses.is_dataclass(hint):
            found |= {f"{name}.{key}": leaf for key, leaf in leaf_types(hint).items()}
        else:
            found[name] = hint
    return found
