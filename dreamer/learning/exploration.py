"""What keeps the actor trying new things: its entropy, and the ensemble's disagreement."""

import math
from functools import reduce
from operator import add

import torch
from torch import Tensor, nn

from dreamer.learning.normalisation import Gather
from dreamer.learning.window import Window
from dreamer.learning.world_model import Steps
from dreamer.models.actor import Actor
from dreamer.models.layers import MLP, Linear
from dreamer.models.rssm import RSSM
from dreamer.settings.algorithm import LearnerConfig, ModelConfig, RewardWeights

FADING_POWER = 6  # Half of the bonus is left when a tenth of the steps are rewarded.


class Ensemble(nn.Module):
    """Plan2Explore (Sekar et al., 2020): predictors of z from h disagree where data is scarce.

    h has seen the last state and action, but not the observation. No gradient reaches the model.
    """

    mean_disagreement: Tensor  # Its running mean in imagination; 0 before the first update.
    drought: Tensor  # The running share of replayed steps for which the task paid nothing.

    def __init__(self, config: ModelConfig, rssm: RSSM) -> None:
        super().__init__()
        style, width, (h_size, z_size) = config.layer, config.ensemble.width, rssm.sizes
        self.members = nn.ModuleList(
            nn.Sequential(MLP(style, h_size, width), Linear(style, width, z_size))
            for _ in range(config.ensemble.members)
        )
        self.register_buffer("mean_disagreement", torch.zeros(()))
        self.register_buffer("drought", torch.ones(()))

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


def with_intrinsic_reward(
    weights: RewardWeights, reward: Tensor, disagreement: Tensor, mean: Tensor, drought: Tensor
) -> Tensor:
    """The reward that the actor learns from.

    The bonus is centred, so that it is no reason either to end an episode or to prolong it.
    """
    fades = weights.fading and weights.task > 0 and weights.disagreement > 0
    bonus = weights.disagreement * (drought**FADING_POWER if fades else 1)
    return weights.task * reward + bonus * (disagreement / mean - 1)


def updated_statistics(
    rate: float, ensemble: Ensemble, disagreement: Tensor, window: Window, gather: Gather
) -> tuple[Tensor, Tensor]:
    old, new = ensemble.mean_disagreement, gather(disagreement).mean()
    drought = updated_drought(
        ensemble.drought, gather(window.reward), gather(window.is_first), rate
    )
    return torch.where(old > 0, old.lerp(new, rate), new), drought


def updated_drought(drought: Tensor, reward: Tensor, is_first: Tensor, rate: float) -> Tensor:
    """A step paid nothing if it ties for the batch's lowest reward, and that is 0 or a cost."""
    lowest = torch.where(is_first, 0, reward).min().clamp(max=0)
    share = ((reward == lowest) & ~is_first).sum() / (~is_first).sum().clamp(min=1)
    return drought.lerp(share, rate)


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
