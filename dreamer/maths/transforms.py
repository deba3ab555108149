"""Squashing of values of any magnitude, and running moments."""

import torch
from torch import Tensor

from dreamer.spaces import FAR

FREAK_SPANS = 20  # For a Gaussian, about 75 deviations.


def symlog(x: Tensor) -> Tensor:
    return x.sign() * x.abs().log1p()


def symexp(x: Tensor) -> Tensor:
    return x.sign() * x.abs().expm1()


def typical(samples: Tensor) -> Tensor:
    """bool [N, D]: which of `samples` [N, D] are neither infinite nor freak values of their column.

    A freak lies far outside the bulk, both by the bulk's own span and in absolute terms: a rare
    event in a column that otherwise barely moves is a signal, and has to set the scale.
    """
    finite, tail = samples.abs() < FAR, len(samples) // 32 + 1
    low, high = (
        sign * torch.where(finite, sign * samples, -FAR).topk(tail, 0).values[-1]
        for sign in (-1, 1)
    )
    margin = torch.where(high > low, (FREAK_SPANS * (high - low)).clamp(min=1e2), 1e4)
    return finite & ((low > high) | ((samples >= low - margin) & (samples <= high + margin)))


def in_float32(x: Tensor) -> torch.autocast:
    """A context in which products on the device of `x` are not rounded to half precision."""
    return torch.autocast("cuda" if x.is_cuda else "cpu", enabled=False)


def unit_moments(size: int) -> Tensor:
    """[3, size]: mean 0 and variance 1, from no batches."""
    return torch.stack([torch.zeros(size), torch.ones(size), torch.zeros(size)])


def deviation(moments: Tensor) -> Tensor:
    # The floor keeps the rounding noise of a constant from looking like a signal.
    return torch.maximum(moments[1].sqrt(), 1e-6 + 1e-5 * moments[0].abs())


def standardised(x: Tensor, moments: Tensor) -> Tensor:
    return (x - moments[0]) / deviation(moments)


def updated_moments(
    moments: Tensor, samples: Tensor, slowest_rate: float, counted: Tensor | None = None
) -> Tensor:
    """Blend `samples` [N, D] into `moments` [3, D]: mean, variance and batches seen.

    A plain average at first, so that the starting values are forgotten at once, then a moving one.
    Only the samples that are true in `counted` [N, D] count.
    """
    mean, variance, count = moments
    rate = (1 / (count + 1)).clamp(min=slowest_rate)
    counted = torch.ones_like(samples, dtype=torch.bool) if counted is None else counted
    number = counted.float().sum(0)
    centre = torch.where(counted, samples, 0).sum(0) / number
    spread = torch.where(counted, samples - centre, 0).square().sum(0) / number
    shift = centre - mean
    variance = torch.lerp(variance, spread, rate) + rate * (1 - rate) * shift**2
    return torch.where(number > 0, torch.stack([mean + rate * shift, variance, count + 1]), moments)
