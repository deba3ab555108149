import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from dreamer.maths.returns import lambda_returns, return_scale, updated_return_range
from dreamer.maths.transforms import updated_moments
from dreamer.maths.twohot import make_bins, twohot_loss, twohot_mean

BINS = make_bins()


def label(target):
    logits = torch.zeros(255, requires_grad=True)
    return 1 / 255 - torch.autograd.grad(twohot_loss(logits, torch.tensor(target), BINS), logits)[0]


def test_published_two_hot_values():
    assert BINS[[0, 126, 127, 128, 254]].tolist() == pytest.approx(
        [-4.8517e8, -0.17056, 0, 0.17056, 4.8517e8], rel=1e-4
    )
    assert label(0.1)[127:129].tolist() == pytest.approx([0.4137, 0.5863], abs=1e-4)
    assert twohot_mean(torch.zeros(255), BINS).item() == 0
    assert twohot_loss(torch.zeros(255), torch.tensor(3.0), BINS).item() == pytest.approx(
        math.log(255)
    )
    assert (label(1e12)[254].item(), label(-1e12)[0].item()) == pytest.approx((1, 1))


@given(st.floats(-4e8, 4e8))
def test_two_hot_encodes_and_decodes_in_raw_units(target):
    weights = label(target)
    logits = torch.where(weights > 1e-6, weights.log(), -math.inf)
    assert twohot_mean(logits, BINS).item() == pytest.approx(target, rel=1e-4, abs=1e-5)


def test_two_hot_stays_float32_under_autocast():
    logits = torch.randn(255).bfloat16()
    with torch.autocast("cpu", torch.bfloat16):
        mean, loss = twohot_mean(logits, BINS), twohot_loss(logits, torch.tensor(2.0), BINS)
    assert mean == twohot_mean(logits.float(), BINS)
    assert loss == twohot_loss(logits.float(), torch.tensor(2.0), BINS)


def test_lambda_returns_worked_by_hand():
    returns = lambda_returns(
        torch.tensor([1.0, 2.0]), torch.tensor([0.9, 0.9]), torch.tensor([10.0, 20.0]), 0.95
    )
    assert returns.tolist() == pytest.approx([18.55, 20])


def test_the_return_scale_follows_percentiles_and_is_at_least_one():
    returns = torch.randn(7, 33) * 500 + 100
    low, high = np.percentile(returns, [5, 95])
    moved = updated_return_range(torch.tensor([1.0, 2.0]), returns)
    assert moved.tolist() == pytest.approx([0.99 + 0.01 * low, 1.98 + 0.01 * high], rel=1e-5)
    assert return_scale(torch.tensor([10.0, 14.0])) == 4
    assert return_scale(torch.tensor([10.0, 10.5])) == 1


def test_moments_start_as_those_of_all_samples_so_far():
    batches = [torch.randn(50, 2) * 3 + shift for shift in (1000, 1010, 990)]
    moments = torch.tensor([[0.0, 0], [1, 1], [0, 0]])
    for batch in batches:
        moments = updated_moments(moments, batch, 0.01)
    everything = torch.cat(batches)
    assert_close(
        moments[:2],
        torch.stack([everything.mean(0), everything.var(0, correction=0)]),
        rtol=1e-4,
        atol=0,
    )
