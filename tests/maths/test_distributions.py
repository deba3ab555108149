import pytest
import torch
import torch.distributions as D
from torch.testing import assert_close

from dreamer.maths.distributions import IndependentNormal, OneHot, TanhNormal, gumbel_noise

LOC = torch.tensor([[0.3, -1.2], [2.0, 0.0]])
NOISE = torch.tensor([[0.5, -1.0], [0.1, 2.0]])
SCALES = [0.7, torch.tensor(0.7), torch.full((2, 2), 0.7), lambda loc: 0.7 * torch.ones_like(loc)]


@pytest.mark.parametrize("scale", SCALES)
def test_normals_match_torch_with_every_form_of_scale(scale):
    ours, theirs = IndependentNormal(LOC, scale), D.Independent(D.Normal(LOC, 0.7), 1)
    assert_close(ours.sample(NOISE), LOC + 0.7 * NOISE)
    assert_close(ours.log_prob(NOISE), theirs.log_prob(NOISE))
    assert_close(ours.entropy(), theirs.entropy())
    other = D.Independent(D.Normal(NOISE, 1.3), 1)
    assert_close(ours.kl(IndependentNormal(NOISE, 1.3)), D.kl_divergence(theirs, other))

    squashed = TanhNormal(LOC, scale)
    sample = squashed.sample(NOISE)
    expected = D.TransformedDistribution(theirs, D.TanhTransform()).log_prob(sample)
    assert_close(squashed.log_prob(sample), expected)
    assert_close(squashed.log_prob_of_sample(NOISE), expected)


def test_tanh_normal_is_stable_at_and_beyond_the_bounds():
    loc = torch.tensor([30.0, -30.0], requires_grad=True)
    policy = TanhNormal(loc, 1.0)
    assert policy.sample(torch.zeros(2)).tolist() == [1, -1]
    assert policy.log_prob(torch.tensor([1.0, -1.0])).isfinite()
    log_prob = policy.log_prob_of_sample(torch.zeros(2))
    assert log_prob.item() == pytest.approx(
        2 * (-0.91894 + 60 - 1.38629)
    )  # -ln(1 - tanh²) ≈ 2x - ln 4
    assert_close(torch.autograd.grad(log_prob, loc)[0], torch.tensor([2.0, -2.0]))


def test_one_hot_mixes_in_a_uniform_for_samples_and_kl():
    logits = torch.tensor([[50.0, 0.0]], requires_grad=True)
    sure = OneHot(logits, 0.01)
    assert_close(sure.probs, torch.tensor([[0.995, 0.005]]))
    assert sure.kl(OneHot(logits.flip(-1), 0.01)).item() == pytest.approx(0.99 * 5.29330)  # ln 199
    noise = gumbel_noise((100_000, 1, 2), torch.Generator().manual_seed(0))
    assert sure.sample(noise)[..., 1].mean().item() == pytest.approx(0.005, abs=0.001)


def test_a_one_hot_sample_carries_the_gradient_of_its_probabilities():
    logits = torch.zeros(1, 2, requires_grad=True)
    sample = OneHot(logits).sample(torch.tensor([[0.0, 1.0]]))
    assert sample.tolist() == [[0, 1]]
    assert_close(torch.autograd.grad(sample[0, 0], logits)[0], torch.tensor([[0.25, -0.25]]))
