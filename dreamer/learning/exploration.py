"""What keeps the actor trying new things: its entropy, its bonuses, and held actions."""

import math
from functools import reduce
from operator import add

import torch
from torch import Tensor, nn

from dreamer.learning.magnitude import need
from dreamer.learning.world_model import Steps
from dreamer.models.actor import Actor
from dreamer.models.layers import MLP, Linear
from dreamer.models.rssm import RSSM
from dreamer.settings.algorithm import LearnerConfig, ModelConfig


class Ensemble(nn.Module):
    """Plan2Explore (Sekar et al., 2020): predictors of z from h disagree where data is scarce.

    h has seen the last state and action, but not the observation. No gradient reaches the model.
    """

    mean_disagreement: Tensor  # Its running mean in imagination; 0 before the first update.

    def __init__(self, config: ModelConfig, rssm: RSSM) -> None:
        super().__init__()
        style, width, (h_size, z_size) = config.layer, config.ensemble.width, rssm.sizes
        self.members = nn.ModuleList(
            nn.Sequential(MLP(style, h_size, width), Linear(style, width, z_size))
            for _ in range(config.ensemble.members)
        )
        self.register_buffer("mean_disagreement", torch.zeros(()))

    def loss(self, rssm: RSSM, steps: Steps) -> Tensor:
        """[N]"""
        h = rssm.split(steps.features.detach()).h
        target = rssm.latent.mean(steps.posterior.detach())
        errors = torch.cat([member(h).float() - target for member in self.members], -1)
        # An episode's start is chance, not something left to learn.
        return errors.square().sum(-1).masked_fill(steps.is_first, 0)

    def disagreement(self, h: Tensor) -> Tensor:
        """[N, D] -> [N]: the root of the members' variance, summed over z."""
        guesses = [member(h).float() for member in self.members]
        centre = reduce(add, guesses) / len(guesses)
        squares = torch.cat([guess - centre for guess in guesses], -1).square()
        return (squares.sum(-1) / len(guesses) + 1e-8).sqrt()


def intrinsic_reward(
    config: LearnerConfig,
    disagreement: Tensor,
    mean: Tensor,
    unrewarded: Tensor,
    rewarded_updates: Tensor,
    cloning: Tensor | bool,
) -> Tensor:
    """It is centred, so that it is no reason either to end an episode or to prolong it."""
    weights = config.rewards
    weight: Tensor | float = weights.disagreement
    if weights.fading and weights.task > 0 and weights.disagreement > 0:
        weight = weight * _left(config, rewarded_updates, cloning)
        weight = weight * unrewarded**weights.fading_power
    return weight * (disagreement / mean - 1)


def magnitude_weight(
    config: LearnerConfig, faint: Tensor, rewarded_updates: Tensor, cloning: Tensor | bool
) -> Tensor:
    """What the actor is paid for each nat of the reward."""
    weight = config.rewards.task * config.rewards.magnitude
    return weight * need(config.rewards, faint) * _left(config, rewarded_updates, cloning)


def _left(config: LearnerConfig, rewarded_updates: Tensor, cloning: Tensor | bool) -> Tensor:
    """The share of a bonus that is still paid.

    A reward may stay sparse under the best policy, and the sum of a small bonus over a long
    episode would then outweigh it for ever. So it ends, some updates after rewards are found.
    """
    left = (2 - 2 * rewarded_updates / config.rewards.fading_updates).clamp(0, 1)
    return left * (1 - 1 * cloning)


def updated_mean_disagreement(mean: Tensor, disagreement: Tensor, rate: float) -> Tensor:
    new = disagreement.mean()
    return torch.where(mean > 0, mean.lerp(new, rate), new)


def unrewarded_share(reward: Tensor, is_first: Tensor, terminates: Tensor) -> Tensor:
    """Of the steps, those that tie for the batch's lowest reward, unless that pays for living."""
    steps = reward.masked_fill(is_first, math.inf)
    lowest = steps.min()
    return (steps == lowest).sum() / (~is_first).sum().clamp(min=1) * ~(terminates & (lowest > 0))


def updated_value_spread(spread: Tensor, value: Tensor, alive: Tensor, rate: float) -> Tensor:
    """From the `value` [N] of replayed states, of which terminal ones are 0 in `alive` [N]."""
    weights = alive / alive.sum().clamp(min=1e-6)
    return spread.lerp(((value - (value * weights).sum()).abs() * weights).sum(), rate)


def held_share(
    config: LearnerConfig, value_spread: Tensor, unrewarded: Tensor, batches: Tensor
) -> Tensor:
    """Of collected steps, those on which to hold a random action.

    While no state is worth more than another, the reward says nothing of where to go. It may only
    be a cost of effort, which hides a prize from an actor that has learnt to keep still.
    """
    flat = (2 - 2 * value_spread / config.held_below).clamp(0, 1)
    lost = flat.maximum(unrewarded**config.held_power)
    return lost * config.held_share / (1 + batches / config.held_updates)


def updated_log_alpha(
    config: LearnerConfig, log_alpha: Tensor, entropy: Tensor, actor: Actor
) -> Tensor:
    """Moves the entropy's weight towards its target, as in SAC. `entropy` is of whole actions."""
    assert config.entropy_target is not None
    uniform = sum(map(math.log, actor.classes))
    target = config.entropy_target * actor.continuous + config.choice_entropy * uniform
    short = ((target - entropy) / (actor.continuous + len(actor.classes))).clamp(-1, 1)
    # A mask may leave too few choices for the target, so their weight is only ever lowered.
    most = 0.0 if actor.classes else config.log_alpha_max
    return (log_alpha + config.log_alpha_rate * short).clamp(config.log_alpha_min, most)
