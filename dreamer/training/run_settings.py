"""The settings of a training run: typed, merged with a stored run's, and checked together."""

import copy
import dataclasses
import json
import logging
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf

from dreamer.errors import DreamerError, user_path
from dreamer.runs.directory import CONFIG, MARKER, has_checkpoint
from dreamer.settings.composition import (
    CONFIGS,
    FILE_GROUPS,
    Composer,
    explained,
    hydra_set_aside,
    resolve,
    resolve_stored,
)
from dreamer.settings.config import Config
from dreamer.settings.files import read_yaml
from dreamer.settings.imports import named_code, replace_code
from dreamer.settings.overrides import split_override, typed_overrides
from dreamer.settings.references import Reference, own_path, read, references_as
from dreamer.settings.rules import check_rules
from dreamer.settings.schema import by_setting, convert, flatten
from dreamer.settings.stored import from_stored, pack, unresolved
from dreamer.settings.trust import admit_resume
from dreamer.settings.upgrade import upgrade

log = logging.getLogger(__name__)

# What `env=` stands for on a resume. The run keeps the section's other keys, unless they are typed.
TASK_KEYS = ("suite", "domain", "task", "id", "factory")
NAMING_KEYS = {"env", *(f"env.{key}" for key in TASK_KEYS)}
# Other keys take their defaults from these.
SHAPING_KEYS = {"env", "env.obs", "recipe", "size", "experiment"}
# YAML reads a bare `off` as false.
WANDB_MODES = {"off": "disabled", "false": "disabled", "dryrun": "offline"}


def load_config(overrides: Sequence[str] = (), config_dirs: Sequence[str] = ()) -> Config:
    return settle(Composer(Config, "train", overrides, config_dirs).compose_one())


def config_from_values(values: Mapping[str, Any]) -> Config:
    """The same from Python's values by dotted key, which need not pass through Hydra's grammar."""
    choices = {
        key: value
        for key, value in values.items()
        if key.startswith("hydra") or (key in FILE_GROUPS and not isinstance(value, Mapping))
    }
    others = by_setting(Config, {key: each for key, each in values.items() if key not in choices})
    with hydra_set_aside():
        composer = Composer(Config, "train", [f"{key}={value}" for key, value in choices.items()])
        composed = composer.compose_one()
        for key, value in others.items():
            composer.check_key(key)
            with explained():
                plain = references_as(Reference, value)  # For OmegaConf to resolve.
                # It has no tuples, which only an environment can tell from lists.
                plain = (
                    pack(plain) if key.startswith("env.kwargs") else json.loads(json.dumps(plain))
                )
                OmegaConf.update(composed, key, plain, force_add=True)
        return settle(composed, values=others)


def settle(
    composed: DictConfig, run_dir: str | None = None, values: Mapping[str, Any] | None = None
) -> Config:
    """In an existing run, the overrides apply to its stored settings instead of the defaults.

    `values` have been put into `composed`, and count as overrides.
    """
    settings, hydra = resolve_stored(composed), HydraConfig.get()
    # OmegaConf has kept the names of objects that were passed, but not their pickles.
    passed = {(key, code): code for key, code in named_code(values or {})}
    settings = replace_code(settings, lambda key, code: passed.get((key, code), code))
    keys = [*(split_override(override)[0] for override in typed_overrides(hydra)), *(values or {})]
    if not run_dir and settings.get("run_dir") is None and hydra.run.dir != ".":
        run_dir = os.path.join(hydra.runtime.cwd, hydra.run.dir)
    settings["run_dir"] = run_dir or settings.get("run_dir")
    own_files = hydra.searchpath or any(
        source.provider == "dreamer" and source.path != str(CONFIGS)
        for source in hydra.runtime.config_sources
    )
    path = settings["run_dir"] and user_path(str(read(settings["run_dir"], "run_dir")))
    if stored := path and _stored_settings(path, keys):
        stored = admit_resume(
            stored, path, convert(bool, settings["trust"], "trust"), settings, keys
        )
        for key in ("run_dir", *keys):
            if key.partition(".")[0] in stored:  # Others choose files.
                _copy_key(key, settings, stored)
        _say_what_is_kept(stored, settings, keys, bool(own_files))
        settings = stored
        if not has_checkpoint(path):  # Nothing has been read from these yet.
            own_path(settings["init_from"], "init_from")
            own_path(settings["data"]["path"], "data.path")
    elif _has_no_task(settings, keys, bool(own_files)):
        repeat = {} if "env.action_repeat" in keys else {"action_repeat": 1}
        for key, value in (dict.fromkeys(TASK_KEYS) | {"suite": "none"} | repeat).items():
            OmegaConf.update(composed, f"env.{key}", value)
        return settle(composed, run_dir, values)  # A recipe's values may depend on the suite.
    elif "size" in keys and settings["size"]:
        _check_size_matters(composed)
    return _checked(settings)


def _has_no_task(settings: Mapping[str, Any], keys: list[str], own_files: bool) -> bool:
    """Whether an offline run has only the default task, which would be a wrong guess."""
    named = own_files or NAMING_KEYS & set(keys) or settings["env"]["suite"] == "none"
    return str(settings["frames"]) in ("0", "0.0") and not named


def _checked(settings: dict[str, Any]) -> Config:
    if isinstance(wandb := settings.get("wandb"), dict) and "mode" in wandb:
        wandb["mode"] = WANDB_MODES.get(str(wandb["mode"]).lower(), wandb["mode"])
    # Names, unlike paths and Gymnasium ids, have no case.
    for section, key in [
        (settings, "size"),
        *((settings.get("env"), k) for k in ("domain", "task")),
    ]:
        if isinstance(section, dict) and isinstance(section.get(key), str):
            section[key] = section[key].lower()
    if isinstance(env := settings.get("env"), dict) and env["factory"] and env["suite"] == "dmc":
        env["suite"] = "gym"  # Which stands for all that is not built in.
    # `trust` has done its work, and is never stored.
    config = dataclasses.replace(from_stored(settings), trust=False)
    check_rules(config)
    return config


def _check_size_matters(composed: DictConfig) -> None:
    """A recipe file takes a size only by using it in its widths."""
    resized = copy.deepcopy(composed)
    resized.size = "12m" if str(composed.size).lower() == "1m" else "1m"
    if resolve(resized) | {"size": None} == resolve(composed) | {"size": None}:
        raise DreamerError(f"recipe={composed.recipe} has one size only; drop size.")


def _stored_settings(path: Path, keys: list[str]) -> dict[str, Any] | None:
    if not has_checkpoint(path):
        # A run that died before its first checkpoint can still become a different one.
        if not ((path / MARKER).exists() and (path / CONFIG).exists()) or SHAPING_KEYS & set(keys):
            return None
    elif not (path / CONFIG).exists():
        from dreamer.runs.checkpoints import load_newest  # Only here, as it imports torch.

        return dict(pack(unresolved(load_newest(path).config)))
    try:
        stored = upgrade({"config": read_yaml(path / CONFIG, stored=True)[1]})
        return dict(pack(unresolved(from_stored(stored["config"]))))
    except DreamerError as error:
        cause = str(error) if str(path) in str(error) else f"In {path / CONFIG}: {error}"
        raise DreamerError(
            f"{cause} Mend the file, or delete it to use the last checkpoint's settings."
        ) from None


def _say_what_is_kept(
    stored: dict[str, Any], composed: dict[str, Any], keys: list[str], own_files: bool
) -> None:
    """A run does not record which of its settings were typed, so no file can be applied safely."""
    kept = flatten(stored)
    differing = [
        f"{key}={value} (kept: {kept.get(key)})"
        for key, value in flatten(composed).items()
        if str(value).lower() != str(kept.get(key)).lower() and value != kept.get(key)
    ]
    line = f"The run keeps its {CONFIG}; edits to recipe and experiment files are not applied. "
    # Unless the command names its files, they are the defaults, and any run may differ from those.
    if differing and (own_files or "recipe" in keys):
        log.warning("%sTo apply one, type it: %s.", line, ", ".join(differing))
    else:
        log.info("%sTo change a setting, type key=value.", line)


def _copy_key(key: str, source: dict[str, Any], target: dict[str, Any]) -> None:
    if key == "env":
        target["env"] |= {name: source["env"][name] for name in TASK_KEYS}
        return
    *sections, name = ("collector.kind" if key == "collector" else key).split(".")
    for section in sections:
        source, target = source[section], target.setdefault(section, {})
    target[name] = source[name]
