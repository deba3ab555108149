"""λ-returns and their scale. Time is the first axis."""

import math

import torch
from torch import Tensor

RETURN_RANGE_RATE = 0.01


def lambda_returns(
    reward: Tensor, continuation: Tensor, next_value: Tensor, next_lambda: Tensor | float
) -> Tensor:
    """R_t = reward_t + continuation_t · ((1 - λ_t) · next_value_t + λ_t · R_{t+1}).

    All are [T, ...] and describe the move from t to t + 1. The continuation contains the discount.
    The last `next_value` stands in for R_T.
    """
    immediate = (reward + continuation * (1 - next_lambda) * next_value).unbind()
    carried = (continuation * next_lambda).unbind()
    returns = [next_value[-1]]
    for now, weight in zip(immediate[::-1], carried[::-1], strict=True):
        returns.append(torch.addcmul(now, weight, returns[-1]))
    return torch.stack(returns[:0:-1])


def updated_return_range(low_high: Tensor, returns: Tensor) -> Tensor:
    """Move `low_high` [2] towards the 5th and 95th percentiles of `returns`."""
    ordered = returns.detach().flatten().sort().values
    percentiles = []
    for fraction in (0.05, 0.95):  # `torch.quantile` checks its arguments, which forces a sync.
        position = fraction * (len(ordered) - 1)
        below, above = ordered[math.floor(position)], ordered[math.ceil(position)]
        percentiles.append(torch.lerp(below, above, position - math.floor(position)))
    return torch.lerp(low_high, torch.stack(percentiles), RETURN_RANGE_RATE)


def return_scale(low_high: Tensor) -> Tensor:
    return (low_high[1] - low_high[0]).clamp(min=1)
