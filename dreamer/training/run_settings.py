"""The settings of a training run: typed, merged with a stored run's, and checked together."""

import copy
import dataclasses
import logging
import os
from collections.abc import Sequence
from typing import Any

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf

from dreamer.errors import DreamerError, user_path
from dreamer.runs.directory import CONFIG, MARKER, has_checkpoint
from dreamer.settings.composition import CONFIGS, Composer, resolve
from dreamer.settings.config import GROUPS, Config
from dreamer.settings.files import read_yaml
from dreamer.settings.limits import check_limits
from dreamer.settings.overrides import split_override
from dreamer.settings.schema import flatten, parse
from dreamer.settings.upgrade import upgrade

log = logging.getLogger(__name__)

# What `env=` stands for on a resume. The run keeps the section's other keys, unless they are typed.
TASK_KEYS = ("suite", "domain", "task", "id")
# Other keys take their defaults from these.
SHAPING_KEYS = {"env", "env.obs", "recipe", "size", "experiment"}
# YAML reads a bare `off` as false.
WANDB_MODES = {"off": "disabled", "false": "disabled", "dryrun": "offline"}


def load_config(overrides: Sequence[str] = (), config_dirs: Sequence[str] = ()) -> Config:
    return settle(Composer(Config, "train", overrides, config_dirs).compose_one())


def settle(composed: DictConfig, run_dir: str | None = None) -> Config:
    """In an existing run, the overrides apply to its stored settings instead of the defaults."""
    settings, hydra = upgrade({"config": resolve(composed)})["config"], HydraConfig.get()
    keys = [split_override(override)[0] for override in hydra.overrides.task]
    if not run_dir and settings.get("run_dir") is None and hydra.run.dir != ".":
        run_dir = os.path.join(hydra.runtime.cwd, hydra.run.dir)
    settings["run_dir"] = run_dir or settings.get("run_dir")
    own_files = hydra.searchpath or any(
        source.provider == "dreamer" and source.path != str(CONFIGS)
        for source in hydra.runtime.config_sources
    )
    if stored := settings["run_dir"] and _stored_settings(settings["run_dir"], keys):
        for key in ("run_dir", *keys):
            if key.partition(".")[0] in stored:  # Others choose files.
                _copy_key(key, settings, stored)
        _say_what_is_kept(stored, settings, keys, bool(own_files))
        settings = stored
    elif "size" in keys and settings["size"]:
        _check_size_matters(composed)
    return _checked(settings)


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
    config = parse(Config, settings)
    check_limits(config)
    for broken, message in _rules(config):
        if broken:
            raise DreamerError(message)
    return config


def _check_size_matters(composed: DictConfig) -> None:
    """A recipe file takes a size only by using it in its widths."""
    resized = copy.deepcopy(composed)
    resized.size = "12m" if str(composed.size).lower() == "1m" else "1m"
    if resolve(resized) | {"size": None} == resolve(composed) | {"size": None}:
        raise DreamerError(f"recipe={composed.recipe} has one size only; drop size.")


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
        stored = upgrade({"config": OmegaConf.to_container(read_yaml(path / CONFIG)[1])})
        return dataclasses.asdict(parse(Config, stored["config"]))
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


def _rules(config: Config) -> list[tuple[object, str]]:
    """Each contradiction, and what to say about it."""
    env, collector, learner, rssm = config.env, config.collector, config.learner, config.model.rssm
    dmc, gym, span = env.suite == "dmc", env.suite == "gym", env.action_range
    least_rows = collector.envs * max(learner.window, collector.rollout_length)
    blocks = rssm.cell == "block" or config.model.image.network == "pooled"
    return [
        (config.run_dir == "", "run_dir is empty; give a directory, or leave the key out."),
        (not gym and env.id, "env.id is for Gymnasium; add env=gym."),
        (not gym and env.batched, "env.batched is for Gymnasium; add env=gym."),
        (not dmc and not gym and env.domain, "env.domain is for dm_control; a game is env.task."),
        (env.suite == "crafter" and env.task, "env=crafter has one task; drop env.task."),
        (dmc and not env.domain, "env.domain is missing; give one, such as env.domain=walker."),
        (dmc and not env.task, "env.task is missing; give one, such as env.task=walk."),
        (gym and not env.id, "env.id is missing; give one, such as env.id=CartPole-v1."),
        (
            gym and (env.domain or env.task),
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
        (
            collector.realtime
            and (
                collector.kind != "process"
                or collector.worker_count > 1
                or env.instances not in ("auto", "one")
            ),
            "collector.realtime=true serves one device from one process; drop collector=, "
            "collector.workers and env.instances.",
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
            learner.rewards.disagreement and config.model.ensemble.members < 2,
            "learner.rewards.disagreement needs an ensemble: set model.ensemble.members=3.",
        ),
        (
            not (learner.rewards.task or learner.rewards.disagreement),
            "With learner.rewards.task=0 the actor has no reward. To explore without the task's, "
            "set learner.rewards.disagreement=1.",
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
