"""The one place that knows what earlier versions stored. docs/design.md says how to add to it."""

import copy
import dataclasses
import json
import math
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from dreamer.settings.algorithm import LossWeights

FORMAT = 3  # Of a checkpoint. An earlier version refuses a later format.

# Keys that came after the first release, each with the value that keeps the behaviour from
# before it. That need not be its default. A loss's weight that has no row was 0.
ADDED_SETTINGS: dict[str, Any] = {
    "env.action_mask": None,
    "env.image_size": 64,
    "env.coarse_shapes": False,
    "env.batched": False,
    "env.instances": "many",
    "env.close_timeout": 10.0,
    "env.keep_normalizers": True,
    "env.atari_frames": False,
    "collector.realtime": False,
    "log.tensorboard": False,
    "wandb.name": None,
    "wandb.tags": None,
    "wandb.notes": None,
    "data.path": None,
    "data.updates": None,
    "data.share": 0.25,
    "data.cloning": 0.2,
    # These two replace the rules that guarded the actor, so a run that trains on needs them.
    "data.clone_updates": 3_000,
    "learner.rewards.caution": 2.0,
    "data.same_rewards": False,  # Rows that a run has taken in are not checked again.
    "data.observed": "auto",
    "data.unit_actions": False,
    "data.columns.observations": None,
    "data.columns.actions": None,
    "data.columns.rewards": None,
    "data.columns.costs": None,
    "data.columns.time": None,
    "data.columns.episode": None,
    "data.columns.decimal": "auto",
    "data.columns.dates": "auto",
    "model.encoders": {},
    "learner.terms": {},
    "model.ensemble.members": 0,
    "model.ensemble.width": 48,
    "learner.weights.ensemble": 0.1,
    "model.magnitude_width": 0,
    "learner.rewards.magnitude": 0.0,
    "learner.rewards.magnitude_floor": 0.8,
    "learner.rewards.faint_share": 0.9,
    "learner.rewards.faint_spread": 3.0,
    "learner.entropy_target": None,
    "learner.replay_lambda": None,
    "replay.hindsight": 0.0,
    "replay.recency": 1.0,
    "learner.rewards.fading": False,
    "learner.rewards.task": 1.0,
    "learner.rewards.disagreement": 0.0,
    "model.image.objective": "reconstruction",
    "model.image.keypoints": 0,
    "model.image.sharpness": 6.0,
    "model.image.faint": 30.0,
    "learner.weights.agreement": 1.0,
    "learner.weights.thumbnail": 15.0,
    "learner.weights.motion": 10.0,
    "learner.image_compression": 1.0,
    "model.actor.latent_noise": 1.0,
    "learner.imagination_noise": 1.0,
    "learner.vector_limit": None,
    "learner.expectile": 0.5,
    "learner.average_rate": 0.0,
    "learner.average_share": 0.1,
    "learner.choice_entropy": 0.4,
    "learner.log_alpha_rate": 0.01,
    "learner.log_alpha_min": -6.0,
    "learner.log_alpha_max": 4.0,
    "learner.moments_rate": 0.002,
    "learner.rewards.fading_power": 6.0,
    "learner.rewards.fading_updates": 15_000,
    "learner.rewards.rate": 0.02,
    "model.actor.mask_logit": -3.0,
    "model.rssm.history": [],
    "model.vector.noise_limit": None,
    "model.vector.gated": False,
    "model.vector.gate_gain": 10.0,
    "model.vector.history_gate": -1.5,
    "model.vector.history_limit": 24.0,
    "learner.white_below": 0.2,
    "learner.barrier": 0.0,
    "model.actor.hold_widening": 2.0,
    **{
        f"model.{head}.{key}": value
        for head in ("reward", "critic")
        for key, value in {"bins": 32, "reach": 11.0, "tail_gain": 20.0}.items()
    },
    "model.reward.tail": 2.0,
    "model.critic.tail": None,
    "learner.foresight": 2.0,
    "learner.foresight_min": 100.0,
    "learner.foresight_max": 500.0,
    "learner.real_steps": 0,
    "learner.real_share": 1.0,
    "learner.replay_regret": None,
    "learner.optimiser.actor_spike": None,
    "learner.held_power": 100.0,
    "learner.vector_floor": 0,
    "learner.least_risk": 0.0,
    "model.outcomes_from": "state",
    "model.actor.longest_hold": 0,
    "learner.baseline_rate": 0.0,
    "learner.kept_beyond": 3.0,
    "learner.centring": 0.02,
    "learner.reward_gradient": 0.1,
    "learner.held_share": 0.5,
    "learner.held_updates": 500,
    "learner.held_below": 8.0,
    "replay.lone_reward": 10.0,
    "env.factory": None,
    "env.wrappers": [],
    "log.info": [],
    "init_from": None,
    "reward_function": None,
    "constraint.key": None,
    "constraint.limit": None,
    "constraint.margin": 0.03,
    "constraint.gain": 0.5,
    "constraint.rate": 0.005,
    "trust": False,
}
# Each with what to tell someone who still gives it.
REMOVED_SETTINGS = {
    "learner.rollout": "It had no effect.",
    "model.image.edges": "The default network, sketch, reads outlines.",
}
# Like `ADDED_SETTINGS`, for the rest of a checkpoint's manifest.
ADDED_STATE: dict[str, Any] = {
    "spaces.action_tuples": [],
    "spaces.masked": False,
    "spaces.mask_keys": [],
    "spaces.bypassed": [],
    "spaces.frameskip": 1,
    "spaces.cost_key": None,
}
ADDED_TENSORS = {  # Scalars.
    "agent.log_alpha": 0.0,
    "agent.baseline": 0.0,
    "agent.actor_gradient_norm": 0.0,
    "agent.batches": 0.0,
    "agent.start_share": 0.0,
    "agent.terminal_share": 0.0,
    "agent.unrewarded": 1.0,
    "agent.value_spread": 0.0,
}
# How a tensor's name began, and how it begins now. An old beginning must never be used again.
RENAMED_TENSORS = {
    "agent.encoder.": "agent.world.encoder.",
    "agent.rssm.": "agent.world.rssm.",
    "agent.decoder.": "agent.world.decoder.",
    "agent.reward.": "agent.world.reward_head.",
    "agent.continuation.": "agent.world.continuation_head.",
    "agent.reward_moments": "agent.world.reward_moments",
    "agent.terms.ensemble.drought": "agent.unrewarded",
    "agent.entropy_gain": "agent.log_alpha",
    "agent.terms.ensemble.usual_disagreement": "agent.terms.ensemble.mean_disagreement",
}


def upgrade(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Today's form of whichever parts `stored` has: `config`, `tensors`, or a whole manifest."""
    parts = {
        name: _tensors(part) if name == "tensors" else copy.deepcopy(part)
        for name, part in stored.items()
    }
    config = parts.get("config")
    with suppress(LookupError, TypeError):
        if config and (image := config["model"]["image"])["edges"]:
            image["network"] = "sketch" if image["network"] == "thumbnail" else image["network"]
    for key in REMOVED_SETTINGS:
        _drop(config, key)
    with suppress(LookupError, TypeError):
        if config and not config["learner"]["scale_rewards"]:  # Then no reward was held back.
            _supply(config, "replay.lone_reward", None)
    absent = {f"learner.weights.{loss.name}": 0.0 for loss in dataclasses.fields(LossWeights)}
    for key, value in (absent | ADDED_SETTINGS).items():
        _supply(config, key, value)
    for key, value in ADDED_STATE.items():
        part, _, rest = key.partition(".")
        _supply(parts.get(part), rest, value)
    for entry in parts.get("logged", ()):  # Up to format 2, logs had to have rewards.
        _supply(entry, "state.rewarded", True)
    return parts


def with_true_keys(stored: dict[str, Any], config_file: Path) -> dict[str, Any]:
    """Manifests once made every key in `env.kwargs` text. The run's YAML file has them right."""
    with suppress(OSError, yaml.YAMLError, LookupError, TypeError, AttributeError):
        kwargs = dict(stored["env"]["kwargs"])
        for name, true in yaml.safe_load(config_file.read_bytes())["env"]["kwargs"].items():
            if name in kwargs and json.dumps(true) == json.dumps(kwargs[name]):
                kwargs[name] = true
        return stored | {"env": stored["env"] | {"kwargs": kwargs}}
    return stored


def _supply(section: Any, key: str, value: Any) -> None:
    """What is not a section is left for the schema to refuse."""
    if isinstance(section, dict):
        name, _, rest = key.partition(".")
        if rest:
            _supply(section.setdefault(name, {}), rest, value)
        else:
            section.setdefault(name, copy.deepcopy(value))


def _drop(section: Any, key: str) -> None:
    name, _, rest = key.partition(".")
    if isinstance(section, dict) and rest:
        _drop(section.get(name), rest)
    elif isinstance(section, dict):
        section.pop(name, None)


def _tensors(stored: Mapping[str, Any]) -> dict[str, Any]:
    tensors: dict[str, Any] = ADDED_TENSORS | {_renamed(key): x for key, x in stored.items()}
    # Up to format 2, rewards had no centre, and their unit was their root mean square.
    if (moments := tensors.pop("agent.world.reward_moments", None)) is not None:
        mean, variance, batches = moments.flatten().tolist()
        unit = max(math.sqrt(variance + mean**2), 1e-8)
        tensors["agent.world.reward_scale"] = moments.new_tensor([0, unit, batches, 0])
    return tensors


def _renamed(key: str) -> str:
    for old, new in RENAMED_TENSORS.items():
        if key.startswith(old):
            key = new + key.removeprefix(old)
    return key
