"""Faint rewards: when they count as such, and what the actor is then paid."""

import math

import pytest
import torch
from support import assert_learns_like, awaken, make_learner, random_batch, small_config

from dreamer.errors import DreamerError
from dreamer.kernels.execution import Fused
from dreamer.learning.exploration import magnitude_weight
from dreamer.learning.magnitude import excess, faint_share, in_nats


def test_rewards_are_measured_in_nats_from_their_mean():
    rewards = torch.tensor([1e30, 2, 2 / math.e, 2e-20, 0, -1])
    assert in_nats(rewards, torch.tensor(2)).tolist() == pytest.approx([10, 0, -1, -30, -30, -30])


def test_only_doing_better_than_usual_counts():
    nats = torch.tensor([[-30.0, -20, -3], [-12, -9, -10]])  # Four fifths are at or below -9.
    found = excess(small_config().learner.rewards, nats, lambda x: x)
    assert found.tolist() == [[-1, -1, 5], [-1, -1, -1]]


@pytest.mark.parametrize("unit", [1e-3, 1, 1e3])
@pytest.mark.parametrize(
    ("rewards", "share"),
    [
        ([1e-12, 1e-8, 1e-4, 4], 0.75),  # The tail of a bell.
        ([0, 1e-8, 1e-4, 4], 0.5),
        ([0, 0, 0, 4], 0),  # A rare prize.
        ([1e-6, 1e-6, 1e-6, 4], 0),  # With a small bonus for each step.
        ([1e-4, 5e-4, 1e-3, 4], 0),  # Less a cost of effort.
        ([-1e-12, -1e-8, -1e-4, 4], 0),
        ([1e-12, 1e-8, 1e-4, -4], 0),  # There is nothing large to find.
        ([0.2, 0.5, 1.3, 2], 0),
    ],
)
def test_only_small_rewards_of_many_sizes_are_faint(rewards, share, unit):
    rewards = unit * torch.tensor(rewards).float()
    assert faint_share(small_config().learner.rewards, rewards, rewards.mean()) == share


@pytest.mark.parametrize(
    ("faint", "updates", "cloning", "task", "weight"),
    [
        (0.98, 0, False, 1, 0.4),
        (0.925, 0, False, 1, 0.2),
        (0.89, 0, False, 1, 0),
        (0.98, 11_250, False, 1, 0.2),
        (0.98, 15_000, False, 1, 0),
        (0.98, 0, True, 1, 0),
        (0.98, 0, False, 0, 0),  # Exploring without the task's reward.
    ],
)
def test_the_bonus_gives_way_to_the_reward_itself(faint, updates, cloning, task, weight):
    config = small_config(f"learner.rewards.task={task}").learner
    paid = magnitude_weight(config, torch.tensor(faint), torch.tensor(updates), cloning)
    assert paid == pytest.approx(weight, rel=1e-3)


def faint_batch(learner, terminates):
    batch = random_batch(learner)
    batch["reward"] = (-25 * torch.rand(batch["reward"].shape)).exp()
    batch["is_terminal"] &= terminates
    return batch


@pytest.mark.parametrize("terminates", [False, True])
def test_it_is_paid_only_where_no_episode_terminates(terminates):
    learner = make_learner("learner.rewards.rate=1", "learner.rewards.faint_share=0.3")
    for update in range(3):
        result = learner.update(faint_batch(learner, terminates), learner.noise(update))
    assert (result.metrics["actor/magnitude_weight"] > 0) != terminates
    assert (learner.agent.unrewarded > 0.5) != terminates


def test_the_kernels_agree_and_the_head_trains_nothing_else():
    fused, plain = (awaken(make_learner()) for _ in range(2))
    fused.execute_with(Fused(1))
    plain.agent.magnitude.faint.fill_(1)
    assert_learns_like(fused, plain)
    plain.objective(random_batch(plain), plain.noise(0)).losses["magnitude"].mean().backward()
    reached = [n for n, p in plain.agent.named_parameters() if p.grad is not None and p.grad.any()]
    assert {name.partition(".head")[0] for name in reached} == {"terms.magnitude"}


def test_the_bonus_needs_its_head():
    assert small_config("model.magnitude_width=0").learner.rewards.magnitude == 0
    with pytest.raises(DreamerError, match=r"model\.magnitude_width=32"):
        small_config("model.magnitude_width=0", "learner.rewards.magnitude=1")
