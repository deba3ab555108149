"""Compose Hydra overrides and YAML files into plain data, with one-line errors."""

import re
import shutil
import tempfile
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml
from hydra import compose, initialize_config_dir
from hydra.errors import HydraException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from dreamer.config import FAST_SIZES, SIZE_FACTORS
from dreamer.errors import DreamerError, suggest, user_path
from dreamer.schema import flatten

_PACKAGE = Path(__file__).parents[1]
# A wheel carries the files inside the package; a checkout keeps them beside it.
CONFIGS = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"
GROUPS = ("env", "recipe", "collector")
# Values that are text, whatever Hydra's grammar would make of them.
TEXT_KEYS = (
    "run_dir",
    "out",
    "reference",
    "env.id",
    "collector.address",
    "wandb.project",
    "wandb.group",
)
RESOLVER_PREFIX = "DreamerError raised while resolving interpolation: "


def split_override(override: str) -> tuple[str, str]:
    key, equals, value = override.partition("=")
    if not equals:
        raise DreamerError(f"'{override}' is not an override; write key=value.")
    return key.strip().lstrip("+"), value.strip()


def compose_settings(
    name: str, overrides: Sequence[str], config_dirs: Sequence[str] = ()
) -> dict[str, Any]:
    """The settings of command `name`. Files in `config_dirs` add to the built-in ones."""
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Hydra warns when a file leaves `_self_` implicit.
        merged = Path(folder)
        shutil.copytree(CONFIGS, merged, dirs_exist_ok=True, copy_function=shutil.copyfile)
        for directory in config_dirs:
            _add_user_files(user_path(directory), merged)
        prepared = [_prepare(override, merged) for override in overrides]
        groups = [override for override in prepared if split_override(override)[0] in GROUPS]
        try:
            with initialize_config_dir(folder, version_base="1.3"):
                _refuse_unknown_keys(overrides, OmegaConf.to_container(compose(name, groups)))
                settings: Any = OmegaConf.to_container(compose(name, prepared), resolve=True)
        except (HydraException, OmegaConfBaseException) as error:
            cause = str(error.__cause__ or error).splitlines()[0]
            raise DreamerError(cause.removeprefix(RESOLVER_PREFIX)) from None
    return settings


def read_yaml(path: Path) -> str:
    """The text of a YAML file, however an editor encoded it, once it is known to parse."""
    data = path.read_bytes()
    encoding = "utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError:
        text = data.decode("cp1252", errors="replace")
    text = text.replace("\r\n", "\n").replace("\r", "\n").replace("\xa0", " ")
    try:
        if not isinstance(yaml.safe_load(text), dict):
            raise DreamerError(f"{path} must hold 'key: value' lines.")
        OmegaConf.create(text)  # Also refuses a key that is given twice.
    except (yaml.YAMLError, OmegaConfBaseException) as error:
        raise DreamerError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None
    return text


def _add_user_files(directory: Path, merged: Path) -> None:
    if not directory.is_dir():
        raise DreamerError(f"--config-dir {directory} is not a directory.")
    for group in GROUPS:
        # Not `glob`, to which a folder that may not be read is an empty one.
        paths = (directory / group).iterdir() if (directory / group).is_dir() else ()
        for path in sorted(path for path in paths if path.match("[!.]*.y*ml")):
            text = read_yaml(path)
            if group == "recipe":  # A recipe sets keys anywhere, with or without Hydra's header.
                text = f"# @package _global_\n{text}"
            (merged / group / f"{path.stem}.yaml").write_text(text, encoding="utf-8")


def _prepare(override: str, merged: Path) -> str:
    key, value = split_override(override)
    if key in GROUPS:
        choices = {path.stem.lower(): path.stem for path in (merged / key).glob("*.yaml")}
        if value.lower() not in choices:
            raise DreamerError(f"{key} cannot be '{value}'. {suggest(value, choices.values())}")
        return f"{key}={choices[value.lower()]}"
    if key in TEXT_KEYS and value != "null":
        value = _quoted(value)
    elif key == "runs":
        paths = (_quoted(path.strip()) for path in value.strip("[]").split(",") if path)
        value = f"[{','.join(paths)}]"
    elif re.fullmatch(r"[^\[{('\"]*,.*", value):
        raise DreamerError(
            f"{key}={value} lists several values. Add -m to run each, or write one without commas."
        )
    return f"++{key}={value}"


def _quoted(text: str) -> str:
    if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"":
        return text
    return "'" + text.replace("'", "\\'") + "'"


def _refuse_unknown_keys(overrides: Sequence[str], defaults: Any) -> None:
    known = set()
    for parts in (key.split(".") for key in flatten(defaults)):
        known |= {".".join(parts[: depth + 1]) for depth in range(len(parts))}
    for key, _ in map(split_override, overrides):
        if key not in known and not key.startswith("env.kwargs."):
            hint = suggest(key, known, otherwise="List the keys with --help.")
            raise DreamerError(f"Unknown key '{key}'. {hint}")


def _sized(width: int, *, _root_: Any) -> int:
    size = str(_root_.size).lower()
    if size not in SIZE_FACTORS:
        raise DreamerError(f"size cannot be '{_root_.size}'. {suggest(size, SIZE_FACTORS)}")
    return width * SIZE_FACTORS[size]


def _per_size(*values: Any, _root_: Any) -> Any:
    """`values` are for no size, then for each of `FAST_SIZES`."""
    size = _root_.size and str(_root_.size).lower()
    if size not in (None, *FAST_SIZES):
        hint = suggest(str(size), FAST_SIZES)
        raise DreamerError(f"size cannot be '{_root_.size}' with recipe={_root_.recipe}. {hint}")
    return values[(None, *FAST_SIZES).index(size)]


def _per_obs(state: Any, pixels: Any, *, _root_: Any) -> Any:
    return pixels if str(_root_.env.obs).lower() == "pixels" else state


def _per_suite(dmc: Any, gym: Any, *, _root_: Any) -> Any:
    return gym if str(_root_.env.suite).lower() == "gym" else dmc


for _resolver in (_sized, _per_size, _per_obs, _per_suite):
    OmegaConf.register_new_resolver(_resolver.__name__[1:], _resolver, replace=True)
