"""The list of settings that `--help` prints, from their declarations."""

import dataclasses
import json
from collections.abc import Iterator
from typing import Any, Literal, get_args, get_origin

from dreamer.settings.declaration import defaults


def settings_help(kind: Any) -> str:
    """A line for each key: its default, its meaning and its choices."""
    return "\n".join(_lines(kind, defaults(kind), ""))


def _lines(kind: Any, values: dict[str, Any], prefix: str) -> Iterator[str]:
    for field in dataclasses.fields(kind):
        key, value = prefix + field.name, values.get(field.name)
        if dataclasses.is_dataclass(field.type):
            yield from [""] * (not prefix)
            yield from _lines(field.type, values[field.name], f"{key}.")
        elif field.metadata:
            typed = key + "=" + json.dumps(value).replace('"', "")
            choices = get_args(field.type) if get_origin(field.type) is Literal else ()
            listed = f" ({', '.join(choices)})" * bool(choices)
            yield f"{typed:<38}  {field.metadata['help']}{listed}"
