"""The settings of a training run: typed, merged with a stored run's, and checked together."""

import copy
import dataclasses
import json
import logging
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf

from dreamer.errors import DreamerError, user_path
from dreamer.settings.composition import (
    CONFIGS,
    FILE_GROUPS,
    Composer,
    explained,
    resolve,
    resolve_stored,
)
from dreamer.settings.config import Config
from dreamer.settings.imports import named_code, replace_code
from dreamer.settings.overrides import split_override, typed_overrides
from dreamer.settings.references import Reference, read, references_as
from dreamer.settings.rules import check_rules
from dreamer.settings.schema import by_setting, convert, flatten
from dreamer.settings.stored import from_stored, pack, unresolved
from dreamer.settings.trust import admit_resume

log = logging.getLogger(__name__)

# What `env=` stands for on a resume. The run keeps the section's other keys, unless they are typed.
TASK_KEYS = ("suite", "domain", "task", "id", "factory")
NAMING_KEYS = {"env", *(f"env.{key}" for key in TASK_KEYS)}
# YAML reads a bare `off` as false.
WANDB_MODES = {"off": "disabled", "false": "disabled", "dryrun": "offline"}


def compose_values(values: Mapping[str, Any]) -> tuple[DictConfig, dict[str, Any]]:
    """From Python's values, which need not pass through Hydra's grammar.

    Also returns those that choose no file, by dotted key.
    """
    choices = {
        key: value
        for key, value in values.items()
        if key.startswith("hydra") or (key in FILE_GROUPS and not isinstance(value, Mapping))
    }
    others = by_setting(Config, {key: each for key, each in values.items() if key not in choices})
    composer = Composer(Config, "train", [f"{key}={value}" for key, value in choices.items()])
    composed = composer.compose_one()
    for key, value in others.items():
        composer.check_key(key)
        with explained():
            plain = references_as(Reference, value)  # For OmegaConf to resolve.
            # It has no tuples, which only an environment can tell from lists.
            plain = pack(plain) if key.startswith("env.kwargs") else json.loads(json.dumps(plain))
            OmegaConf.update(composed, key, plain, force_add=True)
    return composed, others


def merge(
    composed: DictConfig,
    stored_in: Callable[[Path, list[str]], Config | None],
    run_dir: str | None,
    values: Mapping[str, Any] | None,
) -> Config:
    """In an existing run, the overrides apply to its stored settings instead of the defaults.

    `stored_in(run_dir, typed_keys)` reads those. `values` have been put into `composed`, and count
    as overrides.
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
    if path and (earlier := stored_in(path, keys)):
        trust = convert(bool, settings["trust"], "trust")
        stored = admit_resume(pack(unresolved(earlier)), path, trust, settings, keys)
        for key in ("run_dir", *keys):
            if key.partition(".")[0] in stored:  # Others choose files.
                _copy_key(key, settings, stored)
        _say_what_is_kept(stored, settings, keys, bool(own_files))
        settings = stored
    elif _has_no_task(settings, keys, bool(own_files)):
        repeat = {} if "env.action_repeat" in keys else {"action_repeat": 1}
        for key, value in (dict.fromkeys(TASK_KEYS) | {"suite": "none"} | repeat).items():
            OmegaConf.update(composed, f"env.{key}", value)
        return merge(composed, stored_in, run_dir, values)  # A recipe may depend on the suite.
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
    small, large = copy.deepcopy(composed), copy.deepcopy(composed)
    small.size, large.size = "12m", "50m"  # At 1m, a default of `at_size` differs too.
    if resolve(small) | {"size": None} == resolve(large) | {"size": None}:
        raise DreamerError(f"recipe={composed.recipe} has one size only; drop size.")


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
    line = "The run keeps its config.yaml; edits to recipe and experiment files are not applied. "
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
