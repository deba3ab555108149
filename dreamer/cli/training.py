"""The settings of a training run: typed, merged with a stored run's, and checked together."""

import dataclasses
import logging
from collections.abc import Sequence
from typing import Any

import yaml

from dreamer.cli.composition import compose_settings, read_yaml, split_override
from dreamer.cli.limits import check_limits
from dreamer.config import GROUPS, Config
from dreamer.errors import DreamerError, user_path
from dreamer.runs.directory import CONFIG, MARKER, has_checkpoint
from dreamer.schema import flatten, parse

log = logging.getLogger(__name__)

# `env=` covers the whole section, apart from the keys that a recipe decides.
RECIPE_ENV_KEYS = ("action_repeat", "cheap_rendering")
# Other keys take their defaults from these.
SHAPING_KEYS = {"env", "env.obs", "recipe", "size"}


def load_config(overrides: Sequence[str] = (), config_dirs: Sequence[str] = ()) -> Config:
    """In an existing run, the overrides apply to its stored settings instead of the defaults."""
    settings = compose_settings("train", overrides, config_dirs)
    keys = [split_override(override)[0] for override in overrides]
    if "size" in keys and settings["size"]:
        _check_size_matters(settings, overrides, config_dirs)
    if settings["run_dir"] and (stored := _stored_settings(settings["run_dir"], keys)):
        for key in keys:
            _copy_key(key, settings, stored)
        _say_what_is_kept(stored, settings, keys, bool(config_dirs))
        settings = stored
    # Names, unlike paths and Gymnasium ids, have no case.
    for section, key in [(settings, "size"), *((settings["env"], k) for k in ("domain", "task"))]:
        if isinstance(section.get(key), str):
            section[key] = section[key].lower()
    config = parse(Config, settings)
    check_limits(config)
    for broken, message in _rules(config):
        if broken:
            raise DreamerError(message)
    return config


def _check_size_matters(
    settings: dict[str, Any], overrides: Sequence[str], config_dirs: Sequence[str]
) -> None:
    """A recipe file takes a size only by using it in its widths."""
    if settings["run_dir"] and (user_path(settings["run_dir"]) / MARKER).exists():
        return  # The stored recipe counts, and the checkpoint's check covers its size.
    other = "12m" if str(settings["size"]).lower() == "1m" else "1m"
    resized = compose_settings("train", [*overrides, f"size={other}"], config_dirs)
    if resized | {"size": None} == settings | {"size": None}:
        raise DreamerError(f"recipe={settings['recipe']} has one size only; drop size.")


def _stored_settings(run_dir: str, keys: list[str]) -> dict[str, Any] | None:
    path = user_path(run_dir)
    if not has_checkpoint(path):
        # A run that died before its first checkpoint can still become a different one.
        if not ((path / MARKER).exists() and (path / CONFIG).exists()) or SHAPING_KEYS & set(keys):
            return None
    elif not (path / CONFIG).exists():
        from dreamer.runs.checkpoints import load_newest  # Only here, as it imports torch.

        return dataclasses.asdict(load_newest(path).config)
    try:
        return dataclasses.asdict(parse(Config, yaml.safe_load(read_yaml(path / CONFIG))))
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
    line = f"The run keeps its {CONFIG}; edits to recipe files are not applied. "
    # Unless the command names its files, they are the defaults, and any run may differ from those.
    if differing and (own_files or "recipe" in keys):
        log.warning("%sTo apply one, type it: %s.", line, ", ".join(differing))
    else:
        log.info("%sTo change a setting, type key=value.", line)


def _copy_key(key: str, source: dict[str, Any], target: dict[str, Any]) -> None:
    if key == "env":
        target["env"] |= {
            name: value for name, value in source["env"].items() if name not in RECIPE_ENV_KEYS
        }
        return
    *sections, name = ("collector.kind" if key == "collector" else key).split(".")
    for section in sections:
        source, target = source[section], target.setdefault(section, {})
    target[name] = source[name]


def _rules(config: Config) -> list[tuple[object, str]]:
    """Each contradiction, and what to say about it."""
    env, collector, learner, rssm = config.env, config.collector, config.learner, config.model.rssm
    dmc, span = env.suite == "dmc", env.action_range
    least_rows = collector.envs * max(learner.window, collector.rollout_length)
    blocks = rssm.cell == "block" or config.model.image.network == "pooled"
    return [
        (config.run_dir == "", "run_dir is empty; give a directory, or leave the key out."),
        (dmc and env.id, "env.id is for Gymnasium; add env=gym."),
        (dmc and not env.domain, "env.domain is missing; give one, such as env.domain=walker."),
        (dmc and not env.task, "env.task is missing; give one, such as env.task=walk."),
        (not dmc and not env.id, "env.id is missing; give one, such as env.id=CartPole-v1."),
        (
            not dmc and (env.domain or env.task),
            "env.domain and env.task are for dm_control; env=gym takes env.id.",
        ),
        (
            span is not None and (len(span) != 2 or span[0] >= span[1]),
            "env.action_range must be [low,high], with low below high.",
        ),
        (
            collector.worker_count > collector.envs,
            f"collector.workers={collector.workers} exceeds collector.envs={collector.envs}, "
            "the total; raise collector.envs.",
        ),
        (not collector.devices, "collector.devices is empty; give at least one, such as [cpu]."),
        (
            collector.address and collector.kind != "ray",
            "collector.address is for Ray; add collector=ray.",
        ),
        (
            config.replay.capacity < least_rows,
            f"replay.capacity must be at least {least_rows}, "
            "to hold a window and a rollout of each environment.",
        ),
        (
            blocks and rssm.recurrent % GROUPS,
            f"model.rssm.recurrent must be a multiple of {GROUPS} for block-linear layers.",
        ),
        (
            config.model.image.network == "pooled" and config.model.image.channels % 2,
            "model.image.channels must be even for the pooled network.",
        ),
        (
            rssm.latent == "categorical" and not 2 <= rssm.classes <= 256,
            "model.rssm.classes must be from 2 to 256 for categorical latents.",
        ),
        (
            learner.weights.replay_value
            and (
                learner.imagine_every > 1
                or not learner.imagine_from_last
                or learner.value_includes_arrival
            ),
            "learner.weights.replay_value needs a return from every row: set "
            "learner.imagine_every=1, "
            "learner.imagine_from_last=true and learner.value_includes_arrival=false.",
        ),
    ]
