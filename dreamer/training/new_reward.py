"""What a run does about a new reward: it relabels rows, forgets the old scale, and explores."""

import logging

import numpy as np
import torch

from dreamer.data.tasks import task_of
from dreamer.envs.reward_function import reward_function_of
from dreamer.learning.learner import Learner
from dreamer.maths.reward_scale import RewardScale
from dreamer.records import numpy_views
from dreamer.replay.buffer import ReplayBuffer, rewards_at
from dreamer.runs.checkpoints import Checkpoint, Checkpoints
from dreamer.runs.journal import read_segments
from dreamer.settings.config import Config
from dreamer.spaces import Spaces

log = logging.getLogger(__name__)


def try_reward_function(
    config: Config, spaces: Spaces, checkpoint: Checkpoint | None, rank: int
) -> None:
    """A function that is new to a run has to work on its rows before the run records it."""
    function = reward_function_of(config, spaces)
    if not (function and checkpoint) or checkpoint.config.reward_function == config.reward_function:
        return
    entry = checkpoint.content["replay"][rank] | {"latents": []}
    for segment in read_segments(Checkpoints(checkpoint.run_dir).replay, entry, lambda _: None):
        rows = numpy_views(segment)
        follows = (np.diff(rows["stream"]) == 0) & ~rows["is_first"][1:]
        before = np.flatnonzero(follows)
        rewards_at(function.of_rows, rows, before, before + 1)


def relabel(
    config: Config,
    learner: Learner,
    replay: ReplayBuffer,
    logged: ReplayBuffer | None,
    source: Checkpoint | None,
) -> None:
    """Call on every rank. `logged` are rows that it has trained on, and `source` is `init_from`."""
    function = reward_function_of(config, learner.spaces)
    replay.relabel(function.of_rows if function else None)
    changed = replay.rewards_changed or bool(logged and logged.rewards_changed)
    if source:
        other_task = task_of(source.config) != task_of(config)
        changed |= bool(other_task or function or source.config.reward_function)
    if any(learner.ranks.share(changed)):
        _forget_old_reward(learner)


def _forget_old_reward(learner: Learner) -> None:
    """The heads count in the rewards' own centre and unit, so they keep what still holds.

    The next update replaces those two, which would otherwise take thousands to follow. Bonuses
    and held actions fade with the counts of batches, so they start again too.
    """
    log.info("The rewards have changed, so their scale and the level of values are measured anew.")
    agent = learner.agent
    scale = RewardScale(*agent.world.reward_scale)
    agent.world.reward_scale.copy_(torch.stack(scale._replace(batches=0 * scale.batches)))
    for statistic in (agent.baseline, agent.batches, agent.actor_gradient_norm):
        statistic.zero_()
