import math

import pytest
import torch
from support import small_config

from dreamer.learning.window import Window
from dreamer.learning.world_model import emphasis, lagged_correlations
from dreamer.models.heads import HeavyTailedHead


def heavy_tailed():
    model = small_config().model
    return HeavyTailedHead(model.layer, model.reward, 3)


@pytest.mark.parametrize("rare", [300, -5000])
def test_a_heavy_tailed_mean_counts_a_rare_large_target_in_full(rare):
    head, targets = heavy_tailed(), torch.tensor([rare, *[1.0] * 99])
    head, targets = head.double(), targets.double()
    output = torch.zeros(len(head.bins), requires_grad=True)
    optimiser = torch.optim.Rprop([output, head.base_rate])
    for _ in range(200):
        optimiser.zero_grad()
        head.loss(output, targets).mean().backward()
        optimiser.step()
    assert head.mean(output).item() == pytest.approx(0.99 + rare / 100, rel=1e-3)


def test_a_heavy_tailed_head_starts_at_0_and_no_target_pulls_harder_than_another():
    head = heavy_tailed()
    output = head(torch.randn(3, 3))
    assert head.mean(output).tolist() == pytest.approx([0] * 3, abs=1e-4)
    (pull,) = torch.autograd.grad(head.loss(output, torch.tensor([3, 3e3, 3e30])).sum(), output)
    assert 0 < pull.abs().sum(-1).max() <= 2


def test_noise_is_what_follows_neither_its_last_value_nor_the_action():
    torch.manual_seed(0)
    action, white = torch.randn(2, 4, 2000, 1)
    slow, is_first = torch.randn(1, 2000, 1).repeat(4, 1, 1), torch.zeros(4, 2000, dtype=torch.bool)
    slow[2:], is_first[2] = torch.randn(2000, 1), True  # A new episode need not follow the last.
    values = torch.cat([white, slow, 3 - 2 * action, torch.full_like(slow, 5)], -1)
    window = Window(None, None, action, None, is_first, None, None)
    found = lagged_correlations(values, window, lambda x: x)
    assert found.flatten().tolist() == pytest.approx([0, 1, 0, 1, 0, 0, -1, 0], abs=0.05)


def test_white_values_share_one_weight():
    half = 0.2 / math.sqrt(math.sqrt(2))
    correlations = torch.tensor([[0.9, 0, 0, 0, half, 0], [0, -0.3, 0, 0, 0, -half]])
    assert emphasis(correlations, 1, 0.2).tolist() == pytest.approx(
        [1, 1, 1 / 3, 1 / 3, 2 / 3, 2 / 3]
    )
    assert emphasis(correlations, 3, 0.2).tolist() == pytest.approx([1] * 6)
    assert emphasis(correlations[:, :3], 1, 0.2).tolist() == pytest.approx([1] * 3)
