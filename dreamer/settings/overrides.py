"""Turns `key=value`, as people type it, into Hydra's grammar."""

import re
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import HydraException
from omegaconf import OmegaConf

from dreamer.errors import DreamerError
from dreamer.settings.schema import check_unambiguous

# Values that are text, or lists of text, whatever Hydra's grammar would make of them.
TEXT_KEYS = (
    *("run_dir", "init_from", "out", "reference", "collector.address"),
    *("hydra.run.dir", "hydra.sweep.dir"),
    *(f"wandb.{key}" for key in ("project", "entity", "group", "name", "notes")),
)
TEXT_LIST_KEYS = ("runs", "methods", "wandb.tags", "log.info")
OPENERS = ("[", "{", "'", '"')


def split_override(override: str) -> tuple[str, str]:
    key, equals, value = override.partition("=")
    if not equals or not key.strip("+ "):
        raise DreamerError(f"'{override}' is not an override; write key=value.")
    return key.strip().lstrip("+"), value.strip()


def typed_overrides(hydra: Any) -> list[str]:
    """Those in Hydra's own section. Read from it one by one, they would come resolved."""
    return list(map(str, OmegaConf.to_container(hydra.overrides.task) or ()))


def parse_override(override: str) -> Override:
    try:
        return OverridesParser.create().parse_override(override)
    except HydraException as error:
        raise DreamerError(f"Cannot read '{override}': {str(error).splitlines()[0]}") from None


def spell_value(key: str, value: str, kind: object) -> str:
    """`kind` is the key's type, if it has one."""
    if value in ("null", "None"):
        return "null"
    if key in TEXT_KEYS:
        return _quoted(value)
    if key in TEXT_LIST_KEYS:
        items = (item.strip() for item in value.strip("[]").split(","))
        return f"[{','.join(_quoted(item) for item in items if item)}]"
    if kind is int:
        for number in re.findall(r"[\w.]+", value):
            check_unambiguous(key, number)
    if value.startswith(OPENERS):
        parse_override(f"{key}={value}")
        return value
    if "," in value and not re.search(r"[({\\]", value):
        return ",".join(spell_value(key, choice.strip(), kind) for choice in value.split(","))
    try:
        parse_override(f"{key}={value}")
    except DreamerError:  # The grammar has no place for ~, é or a bracket in a bare word.
        return _quoted(value)
    return value


def _quoted(text: str) -> str:
    if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"":
        return text
    return QuotedString(text, Quote.single).with_quotes()
