import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.wrappers.vector import TransformReward
from support import (
    assert_stored_rows_are_whole,
    awkward,
    make_stepper,
    small_config,
    toy,
    train_here,
)
from toy_envs import Counter, assert_counter_rows_are_whole

from dreamer.envs.batched import Batched
from dreamer.errors import DreamerError
from dreamer.records import row_layout
from dreamer.replay.storage import Storage

MODES = ["NEXT_STEP", "SAME_STEP", "DISABLED"]


class Hasty(SyncVectorEnv):
    """Resets within the last step, gives no final observation, and states no mode."""

    def __init__(self, make):
        super().__init__([make], autoreset_mode=AutoresetMode.SAME_STEP)
        self.metadata = {}

    def step(self, actions):
        return *super().step(actions)[:4], {}


def collect(envs, **kwargs):
    """The summaries of three rollouts, and each copy's rows as replay holds them."""
    stepper, slot = make_stepper(
        *awkward("Counters", **kwargs), "env.batched=true", steps=8, envs=envs
    )
    spaces, rssm = stepper._codec.spaces, stepper._config.model.rssm
    storage, summaries = Storage(row_layout(spaces, rssm), envs, 100), []
    for _ in range(3):
        summaries.append(stepper.fill(slot, "explore"))
        storage.append(0, slot, summaries[-1].kept)
    return summaries, [
        {key: column[100 * copy :][:count] for key, column in storage.columns.items()}
        for copy, count in enumerate(storage.cursor)
    ]


@pytest.mark.parametrize("mode", MODES)
def test_every_step_of_a_batch_is_stored_and_no_reset_passes_for_one(mode):
    summaries, streams = collect(3, mode=mode)
    for copy, rows in enumerate(streams):
        assert_counter_rows_are_whole(rows)
        steps = rows["vector"][:, 1]
        assert (steps == np.arange(len(steps)) % (copy + 2)).all()
        assert (rows["is_last"] == (steps == copy + 1)).all()
        assert (rows["is_terminal"] == rows["is_last"] & (copy == 1)).all()
    stored_steps = sum((~rows["is_first"]).sum() for rows in streams)
    assert sum(summary.steps for summary in summaries) == stored_steps
    assert stored_steps == (12 + 16 + 18 if mode == "NEXT_STEP" else 3 * 23)
    assert {e[:2] for summary in summaries for e in summary.episodes} == {(1, 1), (3, 2), (6, 3)}


@pytest.mark.parametrize("fault", ["raise", "nan_observation"])
def test_a_fault_in_one_copy_leaves_only_whole_rows(fault, tmp_path):
    summaries, streams = collect(4, mode="SAME_STEP", fault=fault, at=3, once_in=tmp_path, times=2)
    assert any(summary.faults for summary in summaries)
    assert_counter_rows_are_whole(streams[3])
    assert streams[3]["is_last"].any()


@pytest.mark.parametrize("mode", MODES)
def test_a_reward_wrapper_changes_the_steps_of_a_batch_and_not_its_resets(mode):
    for rows in collect(3, mode=mode, bonus=10)[1]:
        steps = rows["vector"][:, 1]
        assert (rows["reward"] == np.where(steps == 0, 0, steps + 10)).all()


@pytest.mark.parametrize("bonus", [0, 10])
@pytest.mark.parametrize(("mode", "stated"), [MODES[:2], MODES[1::-1]])
def test_a_batch_that_misstates_its_mode_is_refused(mode, stated, bonus):
    with pytest.raises(DreamerError, match="autoreset_mode"):
        collect(2, mode=mode, stated=stated, bonus=bonus)


def test_a_batch_that_restarts_at_once_and_does_not_say_so_is_refused():
    env = Hasty(lambda: Counter(length=2))
    env = Batched(TransformReward(env, np.negative), small_config(*toy("Counter")).env, 0)
    env.reset_all()
    for _ in range(2):
        env.step_all(np.zeros((1, 1), np.float32))
    with pytest.raises(DreamerError, match="autoreset_mode"):
        env.step_all(np.zeros((1, 1), np.float32))


@pytest.mark.parametrize("careless", [False, True])
def test_final_observations_that_the_reset_overwrote_are_warned_of(careless, caplog):
    collect(2, mode="SAME_STEP", careless=careless)
    assert caplog.text.count("let step return a copy") == careless


def test_a_batch_trains_in_a_worker_at_its_own_size(tmp_path, capsys):
    rows = train_here(tmp_path, *awkward("Counters", mode="NEXT_STEP", num_envs=3), "frames=200")
    assert "workers 1, envs 3" in capsys.readouterr().out
    assert assert_stored_rows_are_whole(tmp_path) > rows[-1]["steps"] >= 200
    assert rows[-1]["updates"] > 0
