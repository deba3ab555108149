"""Faint rewards, such as exp(-distance²) from far away. Their logarithm still shows the way.

Next to the rare large ones, the reward head cannot tell them from 0.
"""

import torch
from torch import Tensor, nn

from dreamer.learning.window import Gather
from dreamer.models.layers import MLP, Linear
from dreamer.settings.algorithm import ModelConfig, RewardWeights

LOWEST, HIGHEST = -30, 10  # Nats from the mean reward.
OUTPUT_UNIT = 10  # Nats


class Magnitude(nn.Module):
    """Predicts the `excess` of the reward from h, which it does not train."""

    faint: Tensor  # The running mean of `faint_share`.

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        style, width = config.layer, config.magnitude_width
        self.head = nn.Sequential(
            MLP(style, config.rssm.recurrent, width), Linear(style, width, 1, 0)
        )
        self.register_buffer("faint", torch.zeros(()))

    def forward(self, h: Tensor) -> Tensor:
        """[N, D] -> [N]: in nats."""
        return OUTPUT_UNIT * self.head(h).float().squeeze(-1)

    def loss(self, h: Tensor, target: Tensor) -> Tensor:
        """[N]"""
        return ((self(h) - target) / OUTPUT_UNIT).square()


def in_nats(reward: Tensor, mean: Tensor) -> Tensor:
    """How far each reward is from their running `mean`."""
    return (reward.clamp(min=0) / mean.clamp(min=1e-20)).log().clamp(LOWEST, HIGHEST)


def excess(weights: RewardWeights, nats: Tensor, gather: Gather) -> Tensor:
    """The head's targets [T, B]: how far `nats` are above most of the batch's, less their mean.

    A plain logarithm makes a failure cost far more than a success pays, so the humanoid would
    settle for sitting. Under this floor a failure is free, and only doing better than usual pays.
    """
    ordered = gather(nats).flatten().sort().values
    floor = ordered[int(weights.magnitude_floor * (len(ordered) - 1))]
    return nats.maximum(floor) - ordered.maximum(floor).mean()


def faint_share(weights: RewardWeights, reward: Tensor, mean: Tensor) -> Tensor:
    """Of the rewards, those that are above 0 but below their running `mean`.

    They count only if they span orders of magnitude. A small bonus, or a cost of effort taken from
    one, says nothing of where the large rewards are, and must not be magnified.
    """
    faint = (reward > 0) & (reward < mean)
    each, nats = faint / faint.sum().clamp(min=1), in_nats(reward, mean)
    variance = (each * (nats - (each * nats).sum()).square()).sum()
    return faint.float().mean() * (variance > weights.faint_spread**2)


def need(weights: RewardWeights, faint: Tensor) -> Tensor:
    """0 up to the least share of `faint` rewards, and 1 from half way between that and all.

    Once large rewards are common they are the better guide.
    """
    return (2 * (faint - weights.faint_share) / (1 - weights.faint_share + 1e-6)).clamp(0, 1)
