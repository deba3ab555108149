import pytest
import torch
from torch import nn

from dreamer.config import OptimiserConfig
from dreamer.maths.optimiser import Optimiser


def step(optimiser, gradients, apply=True):
    torch._foreach_copy_(optimiser.gradients, gradients)
    optimiser.clip()
    optimiser.step(torch.tensor(apply))


def test_adam_matches_torch_and_a_vetoed_step_leaves_no_trace():
    torch.manual_seed(0)
    ours = [nn.Parameter(torch.randn(3, 2)), nn.Parameter(torch.randn(5))]
    theirs = [nn.Parameter(parameter.detach().clone()) for parameter in ours]
    optimiser = Optimiser(ours, OptimiserConfig("adam", 0, 0, 0, 1e-7, 3.0, 0), 0.01)
    adam = torch.optim.Adam(theirs, 0.01, eps=1e-7)
    for bad in (torch.nan, torch.inf, 1e30) * 3:
        step(optimiser, [torch.full_like(parameter, bad) for parameter in ours], apply=False)
        for parameter in theirs:
            parameter.grad = torch.randn_like(parameter)
        step(optimiser, [parameter.grad for parameter in theirs])
        nn.utils.clip_grad_norm_(theirs, 3.0)
        adam.step()
    torch.testing.assert_close(ours, theirs)


def test_laprop_with_warm_up_and_adaptive_clipping_worked_by_hand():
    weight = nn.Parameter(torch.tensor([10.0]))
    optimiser = Optimiser([weight], OptimiserConfig("laprop", 0, 0, 0, 1e-20, 0.3, 4), 1.0)
    step(optimiser, [torch.tensor([50.0])])  # Clipped to 3, at a rate of 0.
    assert weight.item() == 10
    step(optimiser, [torch.tensor([-1.0])])
    normalised = -1 / ((0.999 * 9 + 1) / 1.999) ** 0.5
    assert weight.item() == pytest.approx(10 - 0.25 * (0.9 + normalised) / 1.9)
