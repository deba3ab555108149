"""Two-hot regression over exponentially spaced bins, always in float32."""

import torch
from torch import Tensor

from dreamer.maths.transforms import symexp, symlog

BINS = 255
LIMIT = 20.0
MIDDLE = BINS // 2


def make_bins() -> Tensor:
    """[BINS], exactly symmetric about 0."""
    upper = symexp(torch.linspace(0, LIMIT, MIDDLE + 1, dtype=torch.float64)).float()
    return torch.cat([-upper[1:].flip(0), upper])


def twohot_mean(logits: Tensor, bins: Tensor) -> Tensor:
    """[..., BINS] -> [...]. Mirror bins cancel first, so uniform logits give exactly 0."""
    probs = logits.float().softmax(-1)
    return ((probs[..., MIDDLE + 1 :] - probs[..., :MIDDLE].flip(-1)) * bins[MIDDLE + 1 :]).sum(-1)


def twohot_loss(logits: Tensor, target: Tensor, bins: Tensor) -> Tensor:
    """Cross-entropy [...] against `target` [...], shared between two bins in raw units."""
    target = target.float()
    position = (symlog(target).nan_to_num() * (MIDDLE / LIMIT)).floor() + MIDDLE
    below = position.clamp(0, BINS - 2).long()
    share = ((target - bins[below]) / (bins[below + 1] - bins[below])).clamp(0, 1)
    logits = logits.float()
    lower, upper = logits.gather(-1, torch.stack([below, below + 1], -1)).unbind(-1)
    return logits.logsumexp(-1) - torch.lerp(lower, upper, share)
