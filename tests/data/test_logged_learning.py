"""Batches, latents and losses of logged rows."""

import math

import numpy as np
import pytest
import torch
from logs import play, read, save
from support import (
    MIXED_SPACES,
    STATE_SPACES,
    assert_learns_like,
    awaken,
    make_learner,
    random_batch,
    small_config,
    toy,
)

from dreamer.collection.acting import Acting
from dreamer.kernels.execution import Fused
from dreamer.learning.filtering import fill_latents
from dreamer.learning.imitation import behaviour_cloning
from dreamer.records import allocate, row_layout
from dreamer.replay.buffer import ReplayBuffer
from dreamer.replay.logged import MixedReplay
from dreamer.replay.storage import Storage
from dreamer.training.held_out import HeldOut

OFFLINE = (*toy("Counter"), "frames=0", "data.updates=1")
AS_WHILE_CLONING = ("learner.entropy_target=null", "learner.rewards.disagreement=0")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    episodes = [play("toy_envs:Counter-v0", seed, length=6 + seed % 3) for seed in range(40)]
    return save(tmp_path_factory.mktemp("logs"), episodes)


def test_batches_mix_by_the_share_and_latents_go_back_to_their_own_rows(folder):
    (logged, spaces), config = read(folder, *OFFLINE), small_config("data.share=0.25")
    layout = row_layout(spaces, config.model.rssm)
    collected = ReplayBuffer(Storage(layout, 2, 20), config.learner.window)
    mixed, held = MixedReplay(logged, collected, config.data), logged.column("held_out")
    assert np.flatnonzero(held[logged.episodes()[0]]).tolist() == [10, 30]
    assert held.sum() == 8 + 7

    batch, index = mixed.sample(5000)
    assert set(index.serial.ravel()) == set(np.flatnonzero(~held))
    assert (batch["cloning"] == config.data.cloning).all()
    assert [bool(mixed.sample(1)[0]["guarded"].any()) for _ in range(200)][-2:] == [False, True]

    before = logged.column("vector").copy()
    rows = allocate(layout, (10, 2))
    rows["vector"].fill_(-1)
    for _ in range(250):  # Far beyond its capacity, and as long as cloning takes to halve.
        collected.append(0, rows)
    batch, index = mixed.sample(8)
    assert (batch["vector"][:, 0, 1] >= 0).tolist() == [True] * 2 + [False] * 6
    assert batch["cloning"][:, 0].tolist() == pytest.approx([2 * config.data.cloning] * 2 + [0] * 6)
    assert not batch["guarded"].any()
    np.testing.assert_equal(logged.column("vector"), before)

    mixed[index.select(np.s_[:, 1:])] = {"h": batch["vector"][:, 1:, :1].expand(-1, -1, 16)}
    assert set(np.flatnonzero(logged.column("h")[:, 0])) == set(index.serial[:2, 1:].ravel())
    for stored in (logged.storage.columns, collected.storage.columns):
        written = stored["h"][:, 0] != 0
        assert written.any()
        np.testing.assert_equal(stored["h"][written, 0], stored["vector"][written, 0])


@pytest.mark.parametrize("recipe", ["fast", "v3"])
def test_latents_are_those_that_acting_would_have_had(folder, recipe):
    logged, spaces = read(folder, *OFFLINE, f"recipe={recipe}")
    agent = awaken(make_learner(f"recipe={recipe}", spaces=spaces)).agent
    rows = logged.tensors()
    fill_latents(agent.world, rows)
    acting = Acting(agent, 1, 0)
    for at in range(30):
        acting({"vector": rows["vector"][at : at + 1]}, rows["is_first"][at : at + 1], "mode")
        acting._action = rows["action"][at : at + 1]
        torch.testing.assert_close(rows["h"][at], acting.belief.h[0])
        torch.testing.assert_close(rows["z"][at], agent.world.rssm.latent.pack(acting.belief.z)[0])


def test_the_held_out_error_sees_only_held_out_rows(folder):
    logged, spaces = read(folder, *OFFLINE)
    world, report = make_learner(spaces=spaces).agent.world, HeldOut(logged)
    before = report.errors(world)
    logged.column("vector")[logged.column("held_out")] += 1e9
    after = report.errors(world)
    assert after["data/trained_error"] == before["data/trained_error"]
    assert after["data/held_out_error"] > 2 * before["data/held_out_error"]


def test_predictable_logs_pull_harder_and_leave_less_to_imagination():
    squared = torch.tensor([[0.01, 1.0], [0.03, 0.6], [50.0, 50.0]], requires_grad=True)
    acted = torch.tensor([[True, True], [True, True], [False, False]])
    loss, trust, worth, error = behaviour_cloning(squared, torch.zeros(3, 2), acted, 2, ())
    assert error.tolist() == pytest.approx([0.01, 0.4])
    assert loss.tolist() == pytest.approx([math.log(11), math.log(401)])
    assert trust.tolist() == pytest.approx([0.1, 1])
    assert worth.tolist() == pytest.approx([1, 1 / 64])
    loss.sum().backward()
    assert squared.grad[0].tolist() == pytest.approx([0.25 / 0.011, 0.25 / 0.401])


@pytest.mark.parametrize(("continuous", "classes"), [(0, (2,)), (0, (18, 3)), (4, (5,)), (4, ())])
def test_random_logs_are_as_little_worth_copying_whatever_the_actions(continuous, classes):
    squared, surprise = torch.tensor([[[continuous / 3]], [[math.log(math.prod(classes))]]])
    random = behaviour_cloning(squared, surprise, torch.ones(1, 1), continuous, classes)
    assert (random.error.item(), random.cloning_weight.item()) == pytest.approx((1 / 3, 0.027))


def test_offline_what_is_imagined_from_predictable_logs_counts_for_less(monkeypatch):
    monkeypatch.setattr("dreamer.learning.imitation.TRUSTED_ERROR", 1000)
    learner = awaken(make_learner(*AS_WHILE_CLONING))
    batch, noise = random_batch(learner), learner.noise(0)
    plain = learner.objective(batch, noise).losses["actor"]
    batch |= {"cloning": batch["reward"].abs(), "guarded": torch.ones_like(batch["is_first"])}
    guarded = learner.objective(batch, noise)
    trust = (guarded.losses["actor"] / plain)[-1].mean()  # An earlier start is terminal, and has 0.
    torch.testing.assert_close(trust, guarded.metrics["actor/cloning_error"] / 1000)


@pytest.mark.parametrize(("baseline", "centre"), [(400, 0), (-400, 0), (0, 30), (-20, 30)])
def test_cloning_grows_with_the_size_of_the_returns_over_their_range(baseline, centre):
    learner = make_learner(*AS_WHILE_CLONING, "learner.discount=0.5")
    batch, noise = random_batch(learner), learner.noise(0)
    batch |= {"cloning": torch.ones(4, 5), "guarded": torch.zeros(4, 5, dtype=torch.bool)}
    learner.agent.return_range.copy_(torch.tensor([0, 1e4]))
    plain = learner.objective(batch, noise).losses["cloning"]  # The balance is at its floor of 1.

    learner.agent.return_range.copy_(torch.tensor([0, 2]))
    learner.agent.baseline.fill_(baseline)
    learner.agent.world.reward_scale[0] = centre  # With a unit of 1, it adds twice that to values.
    outcome = learner.objective(batch, noise)
    size = abs(outcome.metrics["critic/imagined_return"] + 2 * centre)
    balance = size / outcome.metrics["critic/return_scale"]
    assert balance > 5
    torch.testing.assert_close(outcome.losses["cloning"], balance * plain)


def test_cloning_aims_at_each_rows_own_action_in_logged_windows_and_moves_only_the_actor():
    learner = awaken(make_learner(*AS_WHILE_CLONING, spaces=MIXED_SPACES))
    batch, noise = random_batch(learner), learner.noise(0)
    plain = learner.backward(batch, noise)
    gradients = {name: each.gradient.clone() for name, each in learner.optimisers.items()}
    batch["cloning"] = torch.tensor([1.0, 1, 0, 0])[:, None].expand_as(batch["reward"])
    batch["guarded"] = torch.zeros_like(batch["is_first"])
    cloned = learner.backward(batch, noise)
    assert (cloned.losses["cloning"] != 0).tolist() == [True, True, False, False]
    assert torch.equal(cloned.losses["actor"], plain.losses["actor"])
    same = {
        name: torch.equal(each.gradient, gradients[name])
        for name, each in learner.optimisers.items()
    }
    assert same == {"model": True, "actor": False, "critic": True}

    # The last row's action leads nowhere in the window, so only cloning can depend on it.
    changed = batch | {"action": batch["action"].clone()}
    changed["action"][1, -1] += 1
    moved = learner.objective(changed, noise).losses["cloning"] != cloned.losses["cloning"]
    assert moved.tolist() == [False, True, False, False]


@pytest.mark.parametrize(("recipe", "spaces"), [("fast", STATE_SPACES), ("v3", MIXED_SPACES)])
def test_the_kernels_clone_and_slow_down_as_plain_torch_does(recipe, spaces, monkeypatch):
    settings = (f"recipe={recipe}", "learner.optimiser.warmup=0")
    fused, plain = (awaken(make_learner(*settings, spaces=spaces)) for _ in range(2))
    fused.execute_with(Fused(1))
    for optimiser in (*fused.optimisers.values(), *plain.optimisers.values()):
        optimiser.lr_scale.fill_(0.3)

    def logged_batch(*arguments):
        batch = random_batch(*arguments)
        return batch | {"cloning": batch["reward"].abs(), "guarded": ~batch["is_first"]}

    monkeypatch.setattr("support.random_batch", logged_batch)
    assert_learns_like(fused, plain)
