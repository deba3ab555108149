"""Squashing of values of any magnitude, and running moments."""

import torch
from torch import Tensor


def symlog(x: Tensor) -> Tensor:
    return x.sign() * x.abs().log1p()


def symexp(x: Tensor) -> Tensor:
    return x.sign() * x.abs().expm1()


def updated_moments(moments: Tensor, samples: Tensor, slowest_rate: float) -> Tensor:
    """Blend `samples` [N, D] into `moments` [3, D]: mean, variance and batches seen.

    A plain average at first, so that the starting values are forgotten at once, then a moving one.
    """
    mean, variance, count = moments
    rate = (1 / (count + 1)).clamp(min=slowest_rate)
    shift = samples.mean(0) - mean
    variance = (
        torch.lerp(variance, samples.var(0, correction=0), rate) + rate * (1 - rate) * shift**2
    )
    return torch.stack([mean + rate * shift, variance, count + 1])
