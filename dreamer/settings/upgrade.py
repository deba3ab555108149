"""The one place that knows what earlier versions stored. docs/design.md says how to add to it."""

import copy
from collections.abc import Mapping
from typing import Any

FORMAT = 2  # Of a checkpoint. An earlier version refuses a later format.

# Keys that came after the first release, each with the value that keeps the behaviour from
# before it. That need not be its default, which is in configs/.
ADDED_SETTINGS: dict[str, Any] = {
    "env.action_mask": None,
    "env.image_size": 64,
    "env.coarse_shapes": False,
    "env.batched": False,
    "env.instances": "many",
    "env.close_timeout": 10.0,
    "collector.realtime": False,
    "log.tensorboard": False,
    "wandb.name": None,
    "wandb.tags": None,
    "wandb.notes": None,
    "data.path": None,
    "data.updates": None,
    "data.share": 0.25,
    "data.cloning": 0.02,
    "model.encoders": {},
    "learner.terms": {},
    "model.ensemble.members": 0,
    "model.ensemble.width": 48,
    "learner.weights.ensemble": 0.1,
    "learner.entropy_target": None,
    "learner.replay_lambda": None,
    "replay.recency": 1.0,
    "learner.rewards.fading": False,
    "learner.rewards.task": 1.0,
    "learner.rewards.disagreement": 0.0,
    "model.image.objective": "reconstruction",
    "model.image.edges": False,
    "learner.weights.agreement": 1.0,
    "learner.weights.thumbnail": 15.0,
    "learner.weights.motion": 10.0,
    "learner.image_compression": 1.0,
    "model.actor.latent_noise": 1.0,
    "learner.imagination_noise": 1.0,
    "learner.vector_limit": None,
    "learner.expectile": 0.5,
    "learner.average_rate": 0.0,
    "env.factory": None,
    "env.wrappers": [],
    "log.info": [],
    "init_from": None,
    "trust": False,
}
# Likewise for the rest of a checkpoint's manifest.
ADDED_STATE: dict[str, Any] = {
    "spaces.action_tuples": [],
    "spaces.masked": False,
    "spaces.mask_keys": [],
}
ADDED_TENSORS = {"agent.entropy_gain": 0.0}  # Scalars.
# How a tensor's name began, and how it begins now. An old beginning must never be used again.
RENAMED_TENSORS = {
    "agent.encoder.": "agent.world.encoder.",
    "agent.rssm.": "agent.world.rssm.",
    "agent.decoder.": "agent.world.decoder.",
    "agent.reward.": "agent.world.reward_head.",
    "agent.continuation.": "agent.world.continuation_head.",
    "agent.reward_moments": "agent.world.reward_moments",
}


def upgrade(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Today's form of whichever parts `stored` has: `config`, `tensors`, or a whole manifest.

    Settings composed from an old recipe file are a `config` too.
    """
    parts = {
        name: ADDED_TENSORS | {_renamed(key): tensor for key, tensor in part.items()}
        if name == "tensors"
        else copy.deepcopy(part)
        for name, part in stored.items()
    }
    for key, value in ADDED_SETTINGS.items():
        _supply(parts.get("config"), key, value)
    for key, value in ADDED_STATE.items():
        part, _, rest = key.partition(".")
        _supply(parts.get(part), rest, value)
    return parts


def _supply(section: Any, key: str, value: Any) -> None:
    """What is not a section is left for the schema to refuse."""
    if isinstance(section, dict):
        name, _, rest = key.partition(".")
        if rest:
            _supply(section.setdefault(name, {}), rest, value)
        else:
            section.setdefault(name, copy.deepcopy(value))


def _renamed(key: str) -> str:
    for old, new in RENAMED_TENSORS.items():
        if key.startswith(old):
            key = new + key.removeprefix(old)
    return key
