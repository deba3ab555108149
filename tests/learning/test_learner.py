import math

import pytest
import torch
from support import (
    MIXED_SPACES,
    RECIPES,
    assert_identical,
    awaken,
    make_learner,
    python,
    random_batch,
    snapshot,
    with_sequels,
)
from torch._subclasses.fake_tensor import DataDependentOutputException, FakeTensorMode

from dreamer.learning.agent import Agent
from dreamer.learning.normalisation import with_values_kept
from dreamer.learning.objective import Noise
from dreamer.runs.tensor_files import read_tensors, write_tensors


@pytest.mark.parametrize("recipe", RECIPES)
def test_resuming_from_a_file_is_bit_for_bit(recipe, tmp_path):
    def run(learner, updates):
        for update in updates:
            learner.update(random_batch(learner, update), learner.noise(update))
        return learner

    straight = run(make_learner(f"recipe={recipe}"), range(6))
    write_tensors(tmp_path / "state", run(make_learner(f"recipe={recipe}"), range(3)).state_dict())
    resumed = awaken(make_learner(f"recipe={recipe}"))
    resumed.load_state_dict(read_tensors(tmp_path / "state"))
    assert_identical(snapshot(run(resumed, range(3, 6))), snapshot(straight))


@pytest.mark.parametrize("prize", [1, 1e6])
def test_a_first_prize_beyond_the_windows_leaves_the_values_near(prize):
    learner = make_learner("learner.discount=0.998")
    batch = with_sequels(random_batch(learner))
    batch["reward"].zero_(), batch["sequel_reward"].zero_()
    batch["sequel_reward"][2, 0] = prize
    learner.update(batch, learner.noise(0))
    assert 0 < learner.agent.baseline < 1


@pytest.mark.parametrize(
    ("task", "batches", "level", "new_level", "new_spread"),
    [
        (1, 1, 50, 20, 4),  # 50 units of 2 above 3 / (1 - 0.9) are 20 of 4 above 5 / (1 - 0.9).
        (1, 1, -50, -30, 4),
        (2, 1, 50, 15, 4),
        (1, 1, 35, (35 + 12.5) / 2, 6),  # Half way into the range in which levels are kept.
        (1, 1, 30, 30, 8),
        (1, 0, 50, 50, 8),  # There was no unit yet.
        (0, 1, 50, 50, 8),  # Values hold only bonuses.
    ],
)
def test_large_values_keep_their_worth_when_the_rewards_scale_moves(
    task, batches, level, new_level, new_spread
):
    learner = make_learner(f"learner.rewards.task={task}")
    learner.agent.world.reward_scale.copy_(torch.tensor([3, 2, batches, 0]))
    moved = {
        "world.reward_scale": torch.tensor([5, 4, batches + 1.0, 0]),
        "baseline": learner.agent.baseline.fill_(level),
        "return_range": torch.tensor([6.0, 14.0]),
    }
    kept = with_values_kept(learner.agent, learner.config, moved, discount=0.9)
    assert kept["baseline"].item() == pytest.approx(new_level)
    assert kept["return_range"].diff().item() == pytest.approx(new_spread)


def acting(learner):
    return torch.cat(learner.agent.acting_tensors())


def test_the_policy_is_an_average_that_forgets_the_first_updates_quickly():
    learner, expected = make_learner("learner.average_rate=0.8"), 0
    for update, rate in enumerate([1, 1 / 1.1, 1 / 1.2, 0.8, 0.8]):
        learner.update(random_batch(learner, update), learner.noise(update))
        expected = (1 - rate) * expected + rate * acting(learner).double()
        torch.testing.assert_close(learner.policy().double(), expected, rtol=0, atol=1e-6)
    assert (learner.policy() - acting(learner)).abs().max() > 1e-4


def test_averaging_changes_no_update_and_can_begin_at_a_resume():
    plain, averaged = make_learner("learner.average_rate=0"), make_learner()
    for update in range(3):
        for learner in (plain, averaged):
            learner.update(random_batch(learner, update), learner.noise(update))
    assert_identical(snapshot(averaged), snapshot(plain) | {"average": averaged.policy()})
    averaged.load_state_dict(plain.state_dict())
    assert_identical([averaged.policy(), plain.policy()], [acting(plain)] * 2)


def test_an_infinite_buffer_stays_so_in_the_average(monkeypatch):
    held = Agent.acting_tensors
    monkeypatch.setattr(Agent, "acting_tensors", lambda a: [*held(a), torch.tensor([-math.inf])])
    learner = make_learner()
    learner.update(random_batch(learner), learner.noise(0))
    assert (learner.policy() == -math.inf).sum() == 1
    assert not learner.policy().isnan().any()


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("key", ["vector", "reward"])
def test_an_update_that_is_not_finite_changes_nothing(recipe, key):
    learner = make_learner(f"recipe={recipe}")
    learner.update(random_batch(learner), learner.noise(0))
    before, poisoned = snapshot(learner), random_batch(learner)
    poisoned[key][1, 2] = math.nan
    assert [int(learner.update(poisoned, learner.noise(1)).skips_in_a_row) for _ in range(2)] == [
        1,
        2,
    ]
    assert_identical(snapshot(learner), before | {"skips": torch.tensor(2)})
    assert learner.update(random_batch(learner), learner.noise(1)).skips_in_a_row == 0


@pytest.mark.parametrize("recipe", RECIPES)
def test_an_update_stays_on_its_device_and_never_waits_for_it(recipe):
    template = make_learner(f"recipe={recipe}", spaces=MIXED_SPACES)
    batch, noise, device = (
        with_sequels(random_batch(template)),
        template.noise(0),
        torch.device("meta"),
    )
    with FakeTensorMode():
        learner = make_learner(f"recipe={recipe}", spaces=MIXED_SPACES, device=device)

        def there(tensor):
            return torch.empty(tensor.shape, dtype=tensor.dtype, device=device)

        batch, noise = (
            {key: there(value) for key, value in batch.items()},
            Noise(*map(there, noise)),
        )
        update = learner.update(batch, noise)
        results = update.latents | update.metrics | learner.state_dict()
        assert {value.device for value in results.values()} == {device}
        # The mode does notice both kinds of mistake.
        with pytest.raises(DataDependentOutputException):
            update.skips_in_a_row.item()
        with pytest.raises(RuntimeError, match="device"):
            learner.update(batch | {"reward": torch.zeros(batch["reward"].shape)}, noise)


@pytest.mark.parametrize("recipe", RECIPES)
def test_bfloat16_is_for_activations_only(recipe):
    exact, rough = (
        awaken(make_learner(f"recipe={recipe}", spaces=MIXED_SPACES, dtype=dtype))
        for dtype in (torch.float32, torch.bfloat16)
    )
    seen = []
    rough.agent.world.reward_head.register_forward_hook(lambda *call: seen.append(call[2].dtype))
    batch, noise = random_batch(exact), exact.noise(0)
    losses = rough.backward(batch, noise).losses
    expected, actual = (learner.update(batch, noise) for learner in (exact, rough))
    assert set(seen) == {torch.bfloat16}
    floats = [
        *losses.values(),
        actual.latents["h"],
        *(v for k, v in rough.state_dict().items() if k != "skips"),
    ]
    assert {value.dtype for value in floats} == {torch.float32}
    for name in ("loss/image", "loss/vector", "loss/reward"):
        assert actual.metrics[name].item() == pytest.approx(expected.metrics[name].item(), rel=0.05)


def test_learning_imports_without_the_rest_of_the_stack():
    blocked = "dm_control mujoco hydra omegaconf wandb yaml psutil tqdm safetensors"
    modules = "dreamer.kernels.pipeline, dreamer.kernels.compilation"
    result = python(
        "-c",
        f"import sys; sys.modules.update(dict.fromkeys('{blocked}'.split())); import {modules}",
    )
    assert result.returncode == 0, result.stderr
