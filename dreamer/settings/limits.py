"""The largest sizes that a run may ask for. Below them, memory decides."""

import dataclasses
from fnmatch import fnmatchcase

from dreamer.errors import DreamerError
from dreamer.settings.config import Config
from dreamer.settings.schema import flatten

# Each is far beyond any published use. docs/runs.md lists them.
LIMITS = {
    "collector.envs": 16_384,
    "collector.workers": 4_096,
    "collector.rollout_length": 100_000,
    "threads": 1_024,
    "env.action_repeat": 10_000,
    "eval.episodes": 100_000,
    "learner.batch_size": 1_000_000,
    "learner.length": 10_000,
    "learner.horizon": 1_000,
    "model.ensemble.members": 100,
    "model.*layers": 100,
    "model.*.width": 65_536,
    "model.rssm.recurrent": 65_536,
    "model.rssm.variables": 65_536,
    "model.image.channels": 4_096,
}


def check_limits(config: Config) -> None:
    for key, value in flatten(dataclasses.asdict(config)).items():
        for pattern, limit in LIMITS.items():
            if value and fnmatchcase(key, pattern) and value > limit:
                raise DreamerError(f"{key} must be at most {limit:,}, not {value:,}.")
