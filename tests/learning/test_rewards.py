"""The rewards' centre and unit, the value of an ending, and the discount."""

import pytest
import torch
from support import make_learner, random_batch, small_config
from torch.testing import assert_close

from dreamer.learning.actor_critic import Predictions, with_endings
from dreamer.learning.normalisation import discount, with_scaled_rewards
from dreamer.learning.window import Window, read_window
from dreamer.maths.returns import lambda_returns
from dreamer.maths.reward_scale import RewardScale

START = RewardScale(*torch.tensor([0.0, 1, 0, 0]))
FIRST = torch.tensor([True, False, False, False, False])
NEVER = torch.zeros(5, dtype=torch.bool)


@pytest.mark.parametrize("size", [1e-15, 1, 1e30])
def test_sparse_rewards_count_in_their_standard_deviation(size):
    reward = size * torch.tensor([99.0, 0, 0, 0, 8])
    scale = START.updated(reward, FIRST, NEVER, 0.4, True, sparse=1.0)
    assert float(scale.spread) / size == pytest.approx(12**0.5, rel=1e-4)


def test_the_scale_is_a_plain_average_at_first_and_leaves_first_rows_out():
    scale = START.updated(torch.tensor([0.0, 1, 2, 3, 10]), FIRST, NEVER, 0.4, True)
    assert list(scale) == [4, 3, 1, 0]
    assert scale.ending(0.5) == 0
    scale = scale.updated(torch.full((5,), 8.0), FIRST, ~FIRST, 0.4, True)
    assert list(scale) == [6, 2.5, 2, 1]
    assert scale.ending(0.5) == pytest.approx(-6 / 2.5 * 2)
    scale = scale.updated(torch.full((5,), 1.0), FIRST, NEVER, 0.4, True)
    assert [x.item() for x in scale] == pytest.approx([4, 2.7, 3, 1])


def test_equal_rewards_do_not_count_so_the_first_that_differs_sets_the_unit():
    scale = START
    for _ in range(3):
        scale = scale.updated(torch.full((5,), -1.0), FIRST, NEVER, 0.01, True)
    assert (scale.batches, scale.unit) == (0, pytest.approx(1e-5))
    assert scale._replace(terminates=torch.tensor(1)).unit == pytest.approx(0.01, rel=0.01)
    scale = scale.updated(torch.tensor([0.0, -1, -1, -1, 7]), FIRST, NEVER, 0.01, True)
    assert (scale.centre, scale.unit) == (1, 3)


@pytest.mark.parametrize("centre", [0, 3, -40])
def test_centring_takes_the_same_from_the_return_of_every_policy(centre):
    """Three policies earn 1, 6 and -2 a step, and survive it always, half the time, and never."""
    learner, steps, unit = make_learner(), 200, 2
    paid, survives = torch.tensor([1.0, 6, -2]), torch.tensor([1, 0.5, 0]).expand(steps, 3)
    scale = RewardScale(*torch.tensor([centre, unit, 9.0, 1]))
    heads = Predictions(((paid - centre) / unit).expand(steps, 3), survives, *[None] * 5)
    window = Window(*[None] * 7, 0.8, scale.ending(0.8))
    reward, continuation, *_ = with_endings(learner.agent, learner.config, heads, window, NEVER[:3])
    returns = lambda_returns(reward[1:], continuation[1:], torch.zeros(steps - 1, 3), 1)[0]
    assert (unit * returns + 5 * centre).tolist() == pytest.approx([5, 10, -2], abs=1e-3)


def scaled(learner, batch):
    window = read_window(learner.agent.world.rssm, batch, learner.config)
    window, statistics = with_scaled_rewards(learner.agent, learner.config, window, lambda x: x)
    learner.agent.world.reward_scale.copy_(statistics["world.reward_scale"])
    return window


@pytest.mark.parametrize(("gain", "shift"), [(1e-3, 0), (1e3, 0), (1, 1e3), (1, -1e3), (1e-9, 0)])
def test_other_units_give_the_same_scaled_rewards(gain, shift):
    plain, other = make_learner(), make_learner()
    for seed in range(3):
        batch = random_batch(plain, seed)
        batch["is_terminal"][:] = False
        reward = (gain * batch["reward"] + shift) * ~batch["is_first"]
        expected = scaled(plain, batch).reward
        assert_close(scaled(other, batch | {"reward": reward}).reward, expected, atol=1e-3, rtol=0)
    assert expected.std() > 0.5


@pytest.mark.parametrize(("sparse", "units"), [(0.0, 400), (1.0, 20)])
def test_a_lone_prize_is_the_largest_that_a_reward_can_be(sparse, units):
    scale, sparse = RewardScale(*torch.tensor([0.0, 1, 3, 0])), torch.tensor(sparse)
    reward, never = 1e9 * torch.eye(100)[0], torch.zeros(100, dtype=torch.bool)
    unit = scale.updated(reward, never, never, 0.01, False, sparse).unit
    assert [1e9 / unit, scale.largest(100, 0.01, sparse)] == pytest.approx([units] * 2, rel=1e-4)


def test_without_a_discount_rewards_keep_their_zero():
    learner = make_learner("learner.discount=1")
    batch = random_batch(learner)
    batch["reward"][:] = 7
    window = scaled(learner, batch)
    assert_close(window.reward, (~window.is_first).float())
    assert window.ending == 0


@pytest.mark.parametrize(
    ("length", "terminating", "horizon"),
    [(1000, 0, 50), (10, 1, 50), (100, 1, 300), (100, 0.5, 150), (100, 2, 300), (1000, 1, 400)],
)
def test_the_discount_sees_to_the_end_of_episodes_that_terminate(length, terminating, horizon):
    limits = ("learner.foresight=3", "learner.foresight_min=50", "learner.foresight_max=400")
    shares = torch.tensor([1, terminating]) / length
    assert discount(small_config(*limits).learner, *shares) == pytest.approx(1 - 1 / horizon)
    assert discount(small_config("learner.discount=0").learner, *shares) == 0
