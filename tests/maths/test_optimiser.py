import pytest
import torch
from torch import nn

from dreamer.maths.optimiser import Optimiser
from dreamer.maths.orthogonal import orthogonalised
from dreamer.settings.algorithm import OptimiserConfig


def step(optimiser, gradients, apply=True):
    torch._foreach_copy_(optimiser.gradients, gradients)
    optimiser.clip()
    optimiser.step(torch.tensor(apply))


def test_adam_matches_torch_and_a_vetoed_step_leaves_no_trace():
    torch.manual_seed(0)
    ours = [nn.Parameter(torch.randn(3, 2)), nn.Parameter(torch.randn(5))]
    theirs = [nn.Parameter(parameter.detach().clone()) for parameter in ours]
    optimiser = Optimiser(ours, OptimiserConfig("adam", 0, 0, 0, 1e-7, 3.0, None, 0), 0.01)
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
    optimiser = Optimiser([weight], OptimiserConfig("laprop", 0, 0, 0, 1e-20, 0.3, None, 4), 1.0)
    step(optimiser, [torch.tensor([50.0])])  # Clipped to 3, at a rate of 0.
    assert weight.item() == 10
    step(optimiser, [torch.tensor([-1.0])])
    normalised = -1 / ((0.999 * 9 + 1) / 1.999) ** 0.5
    assert weight.item() == pytest.approx(10 - 0.25 * (0.9 + normalised) / 1.9)


@pytest.mark.parametrize("shape", [(20, 50), (50, 20)])
def test_orthogonalising_keeps_singular_vectors_and_evens_out_their_values(shape):
    torch.manual_seed(0)
    left, _, right = torch.linalg.svd(torch.randn(shape), full_matrices=False)
    result = orthogonalised(left * torch.logspace(0, -1.6, 20) @ right, 1e-8)
    values = left.T @ result @ right.T / 50**0.5
    torch.testing.assert_close(values, torch.eye(20), rtol=0.29, atol=1e-3)
    assert not orthogonalised(torch.zeros(shape), 1e-8).any()


def test_muon_follows_nesterov_momentum_for_matrices_and_adam_for_the_rest():
    torch.manual_seed(0)
    shapes = [(5,), (256, 3, 8), (2, 40)]
    muon, adam = (
        Optimiser(
            [nn.Parameter(torch.zeros(shape)) for shape in shapes],
            OptimiserConfig(rule, 0, 0, 0, 1e-8, 1e6, None, 0),
            0.1,
        )
        for rule in ("muon", "adam")
    )
    first, second = ([torch.randn(shape) for shape in shapes] for _ in range(2))
    for gradients in (first, second):
        for bad in (torch.nan, 1e30):
            step(muon, [torch.full(shape, bad) for shape in shapes], apply=False)
        step(muon, gradients)
        step(adam, gradients)
    torch.testing.assert_close(muon.parameters[::2], adam.parameters[::2])
    expected = sum(
        torch.cat([orthogonalised(block, 0) for block in ahead.flatten(1).split(128)])
        for ahead in (first[1], 0.19 * second[1] + 0.081 * first[1])
    )
    torch.testing.assert_close(muon.parameters[1].flatten(1), -0.03 * expected)
