"""Plan2Explore: the ensemble's loss, and its disagreement as a reward."""

import pytest
import torch
from support import RECIPES, assert_learns_like, awaken, make_learner, random_batch, small_config
from torch.testing import assert_close

from dreamer.errors import DreamerError
from dreamer.learning.behaviour import paid
from dreamer.learning.execution import Fused
from dreamer.models.terms import Steps
from dreamer.settings.config import RewardWeights

EXPLORING = ("model.ensemble.members=3", "learner.rewards.disagreement=1")


def test_disagreement_is_the_spread_of_the_members_and_is_paid_about_its_mean():
    ensemble = make_learner(*EXPLORING).agent.ensemble
    for member, guess in zip(ensemble.members, (1.0, 2.0, 6.0), strict=True):
        member[1].weight.data.zero_()
        member[1].bias.data.fill_(guess)
    # Four variables, each with variance (4 + 1 + 9) / 3.
    assert ensemble.disagreement(torch.ones(1, 16)).item() == pytest.approx((4 * 14 / 3) ** 0.5)
    reward = paid(RewardWeights(0.5, 2), *torch.tensor([[4.0, 4], [1, 3], [2, 2]]))
    assert reward.tolist() == [1, 3]


def test_the_members_learn_the_posterior_mean_and_disagree_away_from_the_data():
    agent = make_learner(*EXPLORING).agent
    ensemble, h = agent.ensemble, torch.randn(64, 16) * 0.1 + 0.5
    posterior = torch.cat([h[:, :4], torch.full((64, 4), 9.0)], -1)
    posterior[0], is_first = 100, torch.arange(64) == 0
    steps = Steps(torch.cat([h, posterior[:, :4]], -1), posterior, *[None] * 4, is_first, None)
    optimiser = torch.optim.Adam(ensemble.parameters(), 1e-2)
    for _ in range(200):
        optimiser.zero_grad()
        ensemble(agent.world, steps)["ensemble"].mean().backward()
        optimiser.step()
    assert_close(ensemble.members[1](h)[1:], h[1:, :4], atol=0.15, rtol=0)
    assert ensemble.disagreement(-h).min() > 3 * ensemble.disagreement(h).max()


@pytest.mark.parametrize("recipe", RECIPES)
def test_the_kernels_agree_and_the_ensemble_trains_nothing_else(recipe):
    fused, plain = (awaken(make_learner(f"recipe={recipe}", *EXPLORING)) for _ in range(2))
    fused.execute_with(Fused(1))
    assert_learns_like(fused, plain)
    assert plain.agent.ensemble.usual_disagreement > 0
    plain.objective(random_batch(plain), plain.noise(0)).losses["ensemble"].mean().backward()
    reached = [n for n, p in plain.agent.named_parameters() if p.grad is not None and p.grad.any()]
    assert {name.partition(".members")[0] for name in reached} == {"terms.ensemble"}


def test_without_the_tasks_reward_the_actor_follows_only_the_ensemble():
    def actor_gradient(change):
        learner = awaken(make_learner(*EXPLORING, "learner.rewards.task=0"))
        change(learner.agent).weight.data.neg_()
        learner.backward(random_batch(learner), learner.noise(0))
        return learner.optimisers["actor"].gradient

    usual = actor_gradient(lambda agent: agent.world.decoder.vector[0])
    assert torch.equal(actor_gradient(lambda agent: agent.world.reward_head[1]), usual)
    assert not torch.equal(actor_gradient(lambda agent: agent.ensemble.members[0][1]), usual)


def test_a_reward_that_cannot_be_paid_is_refused():
    with pytest.raises(DreamerError, match=r"model\.ensemble\.members=3"):
        small_config("model.ensemble.members=0", "learner.rewards.disagreement=1")
    with pytest.raises(DreamerError, match="no reward"):
        small_config("learner.rewards.task=0", "learner.rewards.disagreement=0")
