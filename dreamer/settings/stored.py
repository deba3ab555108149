"""The form in which a Config leaves the process: exact, and without secrets.

It is plain data. Text with `${oc.env:` in it is a reference. What JSON or YAML would change is a
mapping with one key, such as {"!tuple": [1, 2]}.
"""

import copy
import dataclasses
import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import yaml

from dreamer.settings.config import Config
from dreamer.settings.references import Reference, is_reference, map_leaves, private_places, read
from dreamer.settings.schema import flatten, parse

TAGS: dict[str, Callable[[Any], Any]] = {
    "!tuple": tuple,
    "!mapping": dict,
    "!float": float,
    "!bytes": bytes.fromhex,
    "!text": "${".join,
}


def stored_form(config: Config) -> dict[str, Any]:
    """For JSON. `from_stored` is its inverse."""
    return dict(pack(unresolved(config), for_json=True))


def stored_yaml(config: Config) -> str:
    """The same for people to read, with fewer tags."""
    return yaml.safe_dump(pack(unresolved(config)), sort_keys=False)


def from_stored(stored: Mapping[str, Any]) -> Config:
    """References stay as they are, but for those that `admit_code` has found to be needed."""
    settings, references = copy.deepcopy(stored), {}
    for key, section, name in private_places(settings):
        written = unpack(section[name])  # Only here: elsewhere a tag could hide a name of code.
        section[name] = map_leaves(written, lambda leaf: read(leaf, key))  # noqa: B023
        if section[name] != written:
            references[key] = written
    return dataclasses.replace(parse(Config, settings), references=references)


def unresolved(config: Config) -> dict[str, Any]:
    """Nested settings that are fit to show: each has its reference, if it came from one."""
    settings, references = dataclasses.asdict(config), vars(config)["references"] or {}
    for key, section, name in private_places(settings):
        section[name] = references.get(key, section[name])
    return settings


def changes(before: Config, after: Config) -> dict[str, tuple[Any, Any]]:
    """Both values of each dotted key that differs, fit to show. A reference equals its value."""
    old, new = (flatten(unresolved(config)) for config in (before, after))
    had, has = (flatten(dataclasses.asdict(config)) for config in (before, after))
    return {
        key: (old.get(key), new.get(key))
        for key in old | new
        if _comparable(old.get(key)) != _comparable(new.get(key))
        and (key not in had or _comparable(had[key]) != _comparable(has.get(key)))
    }


def _comparable(value: Any) -> Any:
    """NaN is itself, an empty section is none, and a tuple is the list that it once became."""
    if isinstance(value, Mapping):
        return {name: _comparable(part) for name, part in value.items()} or None
    if isinstance(value, list | tuple):
        return list(map(_comparable, value))
    return value if value == value else "nan"


def pack(value: Any, for_json: bool = False) -> Any:
    if isinstance(value, Mapping):
        kinds = str if for_json else str | int | float
        if all(isinstance(name, kinds) and name not in TAGS for name in value):
            return {name: pack(part, for_json) for name, part in value.items()}
        return {"!mapping": pack([list(item) for item in value.items()], for_json)}
    if isinstance(value, list | tuple):
        items = [pack(item, for_json) for item in value]
        return items if isinstance(value, list) else {"!tuple": items}
    if isinstance(value, str):
        is_text = is_reference(value) and not isinstance(value, Reference)
        return {"!text": value.split("${")} if is_text else str(value)
    if isinstance(value, bytes):
        return {"!bytes": value.hex()}
    if for_json and isinstance(value, float) and not math.isfinite(value):
        return {"!float": repr(value)}
    return value


def unpack(value: Any) -> Any:
    if isinstance(value, Mapping):
        parts = {name: unpack(part) for name, part in value.items()}
        if len(parts) == 1 and (tag := next(iter(parts))) in TAGS:
            with suppress(TypeError, ValueError):  # Then it is someone's own mapping.
                return TAGS[tag](parts[tag])
        return parts
    if isinstance(value, list):
        return list(map(unpack, value))
    return Reference(value) if type(value) is str and is_reference(value) else value
