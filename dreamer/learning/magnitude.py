"""Faint rewards, such as exp(-distance²) from far away. Their logarithm still shows the way.

Next to the rare large ones, the reward head cannot tell them from 0.
"""

import torch
from torch import Tensor, nn

from dreamer.models.layers import MLP, Linear
from dreamer.settings.algorithm import ModelConfig, RewardWeights

DEEPEST = -30  # Nats below the mean reward, at which a reward counts as none.
OUTPUT_UNIT = 10  # Nats


class Magnitude(nn.Module):
    """Predicts the logarithm of the reward from h, which it does not train."""

    faint: Tensor  # The running mean of `faint_share`.

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        style, width = config.layer, config.magnitude_width
        self.head = nn.Sequential(
            MLP(style, config.rssm.recurrent, width), Linear(style, width, 1, 0)
        )
        self.register_buffer("faint", torch.zeros(()))

    def forward(self, h: Tensor) -> Tensor:
        """[N, D] -> [N]: in nats above the average of replayed steps."""
        return OUTPUT_UNIT * self.head(h).float().squeeze(-1)

    def loss(self, h: Tensor, target: Tensor) -> Tensor:
        """[N]"""
        return ((self(h) - target) / OUTPUT_UNIT).square()


def in_nats(reward: Tensor, mean: Tensor) -> Tensor:
    """How far each reward is below their running `mean`. Above it, the reward head sees enough."""
    return (reward.clamp(min=0) / mean.clamp(min=1e-20)).log().clamp(DEEPEST, 0)


def faint_share(weights: RewardWeights, reward: Tensor, mean: Tensor) -> Tensor:
    """Of the rewards, those that are above 0 but far below their running `mean`.

    They count only if they span orders of magnitude. A small bonus, or a cost of effort taken from
    one, says nothing of where the large rewards are, and must not be magnified.
    """
    faint = (reward > 0) & (reward < weights.faint_below * mean)
    each, nats = faint / faint.sum().clamp(min=1), in_nats(reward, mean)
    variance = (each * (nats - (each * nats).sum()).square()).sum()
    return faint.float().mean() * (variance > weights.faint_spread**2)


def need(faint: Tensor) -> Tensor:
    """From 0, where half of the rewards are `faint`, to 1 where three quarters are."""
    return (4 * faint - 2).clamp(0, 1)
