import tracemalloc

import numpy as np
import pytest
import torch
from support import awkward, make_stepper, toy
from toy_envs import assert_counter_rows_are_whole

from dreamer.errors import DreamerError
from dreamer.records import numpy_views


@pytest.mark.parametrize("terminates", [False, True])
def test_an_episode_of_n_actions_fills_n_plus_one_rows(terminates):
    stepper, slot = make_stepper(*toy("Counter", length=3, terminates=terminates), steps=6)
    summary, rows = stepper.fill(slot, "explore"), numpy_views(slot[:, 0])
    assert_counter_rows_are_whole(rows)
    assert rows["reward"].tolist() == [0, 1, 2, 3, 0, 1]
    assert rows["is_last"].tolist() == [0, 0, 0, 1, 0, 0]
    assert rows["is_terminal"].tolist() == [0, 0, 0, terminates, 0, 0]
    assert (rows["action"][:, 0] == 0).tolist() == [0, 0, 0, 1, 0, 0]
    assert (summary.steps, summary.frames, summary.episodes) == (4, 4, [(6, 3, {})])


def test_a_dm_control_time_limit_is_not_terminal_and_frames_count_simulator_steps():
    stepper, slot = make_stepper("env=cartpole", "env.action_repeat=3", steps=336)
    from dm_control import suite  # Once the line above has chosen its renderer.

    summary = stepper.fill(slot, "constant")
    assert slot["is_last"].nonzero()[:, 0].tolist() == [334]
    assert not slot["is_terminal"].any()
    assert (summary.steps, summary.frames) == (334, 1000)
    seed = np.random.SeedSequence(0).generate_state(2).tolist()[1]
    bare = suite.load("cartpole", "swingup", task_kwargs={"random": seed})
    bare.reset()
    steps = [bare.step([0]) for _ in range(1000)]
    assert summary.episodes[0].total_reward == pytest.approx(sum(step.reward for step in steps))
    assert slot["vector"][334, 0].tolist() == pytest.approx(
        np.concatenate(list(steps[-1].observation.values()))
    )


@pytest.mark.parametrize("fault", ["raise", "nan_observation", "inf_reward"])
def test_a_fault_cuts_and_counts_its_episode(fault, tmp_path):
    stepper, slot = make_stepper(*toy("Counter", fault=fault, once_in=tmp_path))
    summary = stepper.fill(slot, "explore")
    assert_counter_rows_are_whole(numpy_views(slot[:, 0]))
    assert slot["is_first"].nonzero()[:, 0].tolist() == [0, 5, 16, 27]
    assert (len(summary.faults), summary.episodes) == (1, [(55, 10, {})] * 2)


def test_diverged_physics_cuts_its_episode():
    stepper, slot = make_stepper("env=cartpole", steps=4)
    stepper.fill(slot, "random")
    stepper.instances[0].env._env.physics.data.qvel[:] = 1e30
    assert "PhysicsError" in stepper.fill(slot, "random").faults[0]
    assert slot["is_first"][:, 0].tolist() == [1, 0, 0, 0]


def test_a_policy_that_is_not_finite_never_reaches_the_environment():
    stepper, slot = make_stepper(*toy("Counter"))
    stepper.acting.controller.actor.mean.bias.data.fill_(torch.nan)
    with pytest.raises(DreamerError, match="policy's output is not finite"):
        stepper.fill(slot, "explore")  # Counter would end the process on a NaN.


def test_filling_writes_in_place_and_keeps_nothing():
    stepper, slot = make_stepper(*toy("Counter"), envs=2)
    address = slot["vector"].data_ptr()
    tracemalloc.start()
    sizes = []
    for _ in range(12):
        stepper.fill(slot, "explore")
        sizes.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert slot["vector"].data_ptr() == address
    assert sizes[-1] - sizes[5] < 20_000
    with pytest.raises(DreamerError, match="'info' is a NonTensor"):
        stepper.fill(slot.set_non_tensor("info", "text"), "explore")


def test_blind_policies_are_uniform_or_constant():
    stepper, slot = make_stepper(*toy("Counter", length=10**6), steps=300, envs=4)
    stepper.fill(slot, "random")
    assert torch.histc(slot["action"], 4, -1, 1).tolist() == pytest.approx([300] * 4, rel=0.15)
    stepper.fill(slot, "constant")
    assert not slot["action"].any()


@pytest.mark.parametrize(
    ("leaves", "terminates", "steps"),
    [("a_nan", True, 8), ("nothing", True, 1), ("a_nan", False, 3)],
)
def test_a_crash_without_an_observation_keeps_its_reward_and_its_ending(leaves, terminates, steps):
    crashing = awkward("Crashing", leaves=leaves, terminates=terminates)
    stepper, slot = make_stepper(*crashing, steps=steps)
    summaries, parts = zip(
        *((stepper.fill(slot, "explore"), slot.clone()) for _ in range(4)), strict=True
    )
    rows = torch.cat(parts)[:4, 0]
    assert rows["reward"].tolist() == [0, 1, 2, -100]
    assert rows["is_terminal"].tolist() == [0, 0, 0, terminates]
    assert torch.equal(rows["vector"][3], rows["vector"][2])
    assert {episode[:2] for summary in summaries for episode in summary.episodes} == {(-97, 3)}
    assert not any(summary.faults for summary in summaries)


def test_the_global_generators_follow_the_seed():
    def tags():
        stepper, slot = make_stepper(*awkward("Simulator", shares="generators"))
        stepper.fill(slot, "constant")
        return slot["vector"][:, 0, 0].tolist()

    assert tags() == tags()
    assert len(set(tags())) == 3
