"""Counter observes the action that it really got, so its rows show which one was stored."""

import numpy as np
import pytest
import torch
from logs import OFFLINE, columns
from support import make_stepper, small_config, toy, train_here
from toy_envs import assert_counter_rows_are_whole

from dreamer.collection.acting import Acting
from dreamer.collection.evaluation import play_episodes
from dreamer.data.recording import EpisodeFolder, Recorded
from dreamer.envs.opening import make_environment
from dreamer.errors import DreamerError
from dreamer.records import numpy_views

BATCH = ("env=gym", "env.factory=toy_envs:guarded_batch")


@pytest.mark.parametrize(
    "task",
    [toy("Guarded"), (*BATCH, "env.kwargs.mode=NextStep"), (*BATCH, "env.kwargs.mode=SameStep")],
)
def test_replay_stores_it_across_rollouts(tmp_path, task, probing_here):
    short = ("collector=inline", "compile=false", "train_ratio=0", "frames=160")
    train_here(tmp_path, *task, *short, "collector.rollout_length=4", "prefill.steps=160")
    assert_counter_rows_are_whole(rows := columns(tmp_path, *OFFLINE))
    assert (rows["action"] == 0.25).sum() > 10


def test_the_belief_goes_on_from_it(monkeypatch):
    stepper, slot = make_stepper(*toy("Guarded"), "compile=false", steps=40)
    fed, decide = [], Acting.__call__

    def pushing(acting, observation, is_first, behaviour):
        if not is_first[0]:
            fed.append((float(acting._action[0, 0]), float(observation["vector"][0, 2])))
        decide(acting, observation, is_first, behaviour)
        acting._action = torch.ones(1, 1)
        return acting._action

    monkeypatch.setattr(Acting, "__call__", pushing)
    stepper.fill(slot, "explore")
    collected = len(fed)
    play_episodes(stepper._config, stepper._codec.spaces, stepper.acting.controller, 1, 0)
    assert (set(fed), len(fed) - collected) == ({(0.25, 0.25)}, 9)
    assert_counter_rows_are_whole({k: v[:-1, 0] for k, v in numpy_views(slot).items()})


def test_saved_episodes_have_its_mean_over_an_action_repeat(tmp_path):
    config = small_config(*toy("Guarded", length=2), "env.action_repeat=2")
    env = make_environment(config.env, 0)
    step = env.unwrapped.step
    env.unwrapped.step = lambda a: step(a if env.unwrapped.observation[1] else 0 * a)
    recorded = Recorded(env, EpisodeFolder(str(tmp_path), config, env.spaces))
    recorded.reset()
    recorded.step(np.float32([0.75]))  # Only its second frame reports another.
    assert np.load(tmp_path / "episode_000000.npz")["actions"].tolist() == [[0.5]]


@pytest.mark.parametrize("report", ["[1,2]", "stop"])
def test_what_is_no_action_is_refused(report):
    stepper, slot = make_stepper(*toy("Guarded", report=report), "compile=false")
    with pytest.raises(DreamerError, match=r"info\['executed_action'\]"):
        stepper.fill(slot, "random")
