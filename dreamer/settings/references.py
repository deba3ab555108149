"""Settings that read environment variables. The reference is stored, and never the value."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException
from omegaconf.resolvers import oc

from dreamer.errors import DreamerError
from dreamer.settings.config import Config
from dreamer.settings.declaration import leaf_types

# Free text, where a secret can be. A number, a choice, or the name of a task, a recipe or a piece
# of code says what the weights mean, and is stored as its value.
PRIVATE_KEYS = (
    "env.kwargs",
    *(
        key
        for key, kind in leaf_types(Config).items()
        if kind in (str, list[str]) and not key.startswith(("env.", "recipe", "size"))
    ),
)


class Reference(str):
    """Text such as `https://${oc.env:KEY}@host`, which refers to no other setting."""


class Granted(Reference):
    """One that is needed, and that the user wrote or trusts."""


class Denied(Reference):
    """One that is needed, but that a stranger may have written."""


class Withheld(Reference):
    """A path that a stranger may have written. The run remembers it, but does not read it."""


def own_path(path: str, key: str) -> str:
    """For a path that is about to be read."""
    if isinstance(path, Withheld):
        raise DreamerError(
            f"The run needs its {key}={path}, which you have not trained with on this machine. "
            "To let it read that, type the setting, or add trust=true."
        )
    return path


def is_reference(value: Any) -> bool:
    return isinstance(value, str) and bool(re.search(r"\$\{\s*oc\.env\s*:", value))


def map_leaves(value: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(value, Mapping):
        return {name: map_leaves(part, change) for name, part in value.items()}
    if isinstance(value, list | tuple):
        items = [map_leaves(item, change) for item in value]
        return items if isinstance(value, list) else tuple(items)
    return change(value)


def references_as(kind: type[Reference], value: Any) -> Any:
    return map_leaves(value, lambda leaf: kind(leaf) if is_reference(leaf) else leaf)


def private_places(settings: Mapping[str, Any]) -> Iterator[tuple[str, Any, str]]:
    """Each private key that `settings` has, with its section and its name there."""
    for key in PRIVATE_KEYS:
        *path, name = key.split(".")
        section: Any = settings
        for part in path:
            section = section.get(part) if isinstance(section, Mapping) else None
        if isinstance(section, Mapping) and name in section:
            yield key, section, name


def read(value: Any, key: str) -> Any:
    """`value` with its granted references resolved."""
    if isinstance(value, Denied):
        raise DreamerError(
            f"The run's {key} has {value}, and you have not trained with that on this machine. It "
            "would hand your environment variable to the run's environment. If you trust whoever "
            f"made the run, add trust=true. To evaluate, you may type {key}.NAME=VALUE instead."
        )
    try:
        return _resolved(value) if isinstance(value, Granted) else value
    except OmegaConfBaseException as error:
        unset = re.search(r"Environment variable '(.*?)' not found", str(error))
        fix = f"{unset[1]} is not set. Export it" if unset else "that cannot be resolved. Mend it"
        raise DreamerError(f"The run's {key} has {value}, but {fix}, and try again.") from None


def with_references(parent: Any, name: Any, value: Any, key: str) -> Any:
    """`value`, to which OmegaConf resolves `parent[name]`, with a reference for each variable."""
    symbolic = None
    with _variables_unread() as names, suppress(OmegaConfBaseException):
        symbolic = parent[name]
    if OmegaConf.is_dict(symbolic) and not names:
        return {k: with_references(symbolic, k, v, f"{key}.{k}") for k, v in value.items()}
    if OmegaConf.is_list(symbolic) and not names:
        return [with_references(symbolic, i, item, key) for i, item in enumerate(value)]
    if not names or value is None:
        return value
    written = OmegaConf.to_container(parent)[name]  # type: ignore[index]
    for text in filter(is_reference, (written, symbolic)):
        with suppress(OmegaConfBaseException):
            if repr(_resolved(text)) == repr(value):
                return Granted(text)
    raise DreamerError(
        f"{key} is computed from the environment variable {names[0]} and from other settings, so "
        f"it cannot be stored without the value. Give it as ${{oc.env:NAME}} directly."
    )


def _resolved(text: Any) -> Any:
    return OmegaConf.to_container(OmegaConf.create([str(text)]), resolve=True)[0]  # type: ignore[index]


@contextmanager
def _variables_unread() -> Iterator[list[str]]:
    """Within this, `${oc.env:NAME}` resolves to its own text. Yields the names that were met."""
    names: list[str] = []

    def env(name: str, *default: Any) -> str:
        names.append(name)
        quoted = ["null" if each is None else repr(str(each)) for each in default]
        return f"${{oc.env:{','.join([name, *quoted])}}}"

    def decode(text: Any, _parent_: Any, _node_: Any) -> Any:
        return (
            f"${{oc.decode:{text!r}}}" if is_reference(text) else oc.decode(text, _parent_, _node_)
        )

    try:
        OmegaConf.register_new_resolver("oc.env", env, replace=True)
        OmegaConf.register_new_resolver("oc.decode", decode, replace=True)
        yield names
    finally:
        OmegaConf.register_new_resolver("oc.env", oc.env, replace=True)
        OmegaConf.register_new_resolver("oc.decode", oc.decode, replace=True)
