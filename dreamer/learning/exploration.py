"""What keeps the actor trying new things: its entropy, and the ensemble's disagreement."""

import math

import torch
from torch import Tensor

from dreamer.models.actor import Actor
from dreamer.settings.config import RewardWeights

RATE = 0.02  # Of the running means.
FADING_POWER = 6  # Half of the bonus is left when a tenth of the steps are rewarded.
ENTROPY_RATE = 0.01
CHOICE_ENTROPY = 0.4  # The target, as a share of a uniform choice's.
LEAST_GAIN, MOST_GAIN = -6.0, 4.0  # So that it returns soon from a hopeless target.


def paid(
    weights: RewardWeights, reward: Tensor, disagreement: Tensor, usual: Tensor, drought: Tensor
) -> Tensor:
    """The reward that the actor learns from.

    The bonus is centred, so that it is no reason either to end an episode or to prolong it.
    """
    fades = weights.fading and weights.task > 0 and weights.disagreement > 0
    bonus = weights.disagreement * (drought**FADING_POWER if fades else 1)
    return weights.task * reward + bonus * (disagreement / usual - 1)


def updated_usual(usual: Tensor, disagreement: Tensor) -> Tensor:
    return torch.where(usual > 0, usual.lerp(disagreement.mean(), RATE), disagreement.mean())


def updated_drought(drought: Tensor, reward: Tensor, is_first: Tensor) -> Tensor:
    """A step paid nothing if it ties for the batch's lowest reward, and that is 0 or a cost."""
    lowest = torch.where(is_first, 0, reward).min().clamp(max=0)
    share = ((reward == lowest) & ~is_first).sum() / (~is_first).sum().clamp(min=1)
    return drought.lerp(share, RATE)


def updated_entropy_gain(gain: Tensor, entropy: Tensor, actor: Actor, target: float) -> Tensor:
    """`entropy` is of the whole action, and `target` of each continuous value."""
    wanted = target * actor.continuous + CHOICE_ENTROPY * sum(map(math.log, actor.classes))
    short = (wanted - entropy) / (actor.continuous + len(actor.classes))
    # A mask may leave too few choices for the target, so their weight is only ever lowered.
    most = 0.0 if actor.classes else MOST_GAIN
    return (gain + ENTROPY_RATE * short.clamp(-1, 1)).clamp(LEAST_GAIN, most)
