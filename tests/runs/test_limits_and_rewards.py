"""`constraint.*` and `reward_function`, through whole runs with tiny networks."""

import json

import gymnasium as gym
import numpy as np
import pytest
import torch
from support import SMALL, files_in, run_main, values

import dreamer
from dreamer import diagnose, evaluate
from dreamer.collection import evaluation
from dreamer.collection.stepper import Episode
from dreamer.errors import DreamerError
from dreamer.records import cost_tag
from dreamer.runs.checkpoints import load_newest
from dreamer.runs.journal import read_segments

QUICK = SMALL | {"compile": False, "env.instances": "many", "frames": 96, "eval.episodes": 1}
LIMIT = {"constraint.key": "wear", "constraint.limit": 3}
pytestmark = pytest.mark.usefixtures("probing_here")


class Ramp(gym.Env):
    """Counts six frames. Each pays 1, and wears by its number."""

    observation_space, action_space = gym.spaces.Box(0, 9, (1,)), gym.spaces.Box(2, 4, (1,))

    def reset(self, *, seed=None, options=None):
        self.now, self.info = 0, {"wear": np.zeros(1)}
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.now += 1
        self.info["wear"][0] = self.now  # The same array at every frame.
        return np.float32([self.now]), 1.0, False, self.now == 6, self.info


def ramps(num_envs):
    return gym.vector.SyncVectorEnv([Ramp] * num_envs)


def thousands(observation, action, next_observation):
    assert ((action >= 2) & (action <= 4)).all()
    return 1000 * observation[:, 0] + next_observation[:, 0]


def stored(run_dir, name="replay"):
    entry = load_newest(run_dir).content[name][0] | {"latents": []}
    parts = list(read_segments(run_dir / "replay", entry))
    return {key: torch.cat([part[key] for part in parts]).numpy() for key in parts[0]}


def reward_centre(run_dir):
    return float(load_newest(run_dir).tensors()["agent.world.reward_scale"][0])


@pytest.mark.parametrize(("env", "repeat"), [(Ramp, 2), (ramps, 1)])
def test_a_cost_is_summed_over_frames_stored_and_logged(env, repeat, tmp_path, caplog):
    run = dreamer.fit(env, tmp_path, settings=QUICK | LIMIT | {"env.action_repeat": repeat})
    rows, metrics = stored(tmp_path), run.metrics()
    now, first = rows["vector"][:, 0], rows["is_first"]
    assert (rows["cost"] == np.where(first, 0, now if repeat == 1 else 2 * now - 1)).all()
    assert (rows["cost_tag"] == ~first * cost_tag("wear")).all()
    assert {*values(metrics, "episode/wear")} == {*values(metrics, "eval/wear")} == {21}
    assert "Its mean wear is 21, over constraint.limit=3" in caplog.text


def test_a_resume_may_add_a_limit_and_drop_it(tmp_path, caplog):
    dreamer.fit(Ramp, tmp_path, settings=QUICK)
    before = files_in(tmp_path)
    with pytest.raises(DreamerError, match=r"constraint.key=waer.* it has: wear"):
        dreamer.fit(Ramp, tmp_path, settings=LIMIT | {"constraint.key": "waer"})
    assert files_in(tmp_path) == before

    run = dreamer.fit(Ramp, tmp_path, settings=LIMIT | {"frames": 352, "constraint.rate": 1})
    assert "constraint.limit=3 cannot be met" in caplog.text
    assert values(run.metrics(), "constraint/unmet")[-1] == 1
    assert 15 < values(run.metrics(), "constraint/cost")[-1] < 27
    assert json.loads(run_main(evaluate, f"run_dir={tmp_path}", "video=false"))["wear"] == 21
    assert json.loads(run_main(diagnose, f"run_dir={tmp_path}", "steps=30"))

    dropped = dict.fromkeys(LIMIT) | {"frames": 384}
    assert values(dreamer.fit(Ramp, tmp_path, settings=dropped).metrics(), "frames")[-1] >= 384


def test_the_best_keeps_the_limit_or_comes_nearest(tmp_path, monkeypatch):
    scores, kept = [(9, 8), (1, 5), (2, 3), (3, 1), (99, 3.1)], []

    def scored(*_):
        if len(scores) < 5:
            kept.append(load_newest(tmp_path, "best").content["return"])
        mean, wear = scores.pop(0)
        return [Episode(mean, 1, {"wear": wear})]

    monkeypatch.setattr(evaluation, "_evaluate", scored)
    dreamer.fit(Ramp, tmp_path, settings=QUICK | LIMIT | {"eval.every_frames": 32, "frames": 160})
    dreamer.fit(Ramp, tmp_path, settings={"frames": 192})
    assert [*kept, load_newest(tmp_path, "best").content["return"]] == [9, 1, 2, 3, 3]


def test_a_reward_function_comes_and_goes_and_the_environments_rewards_stay(tmp_path, caplog):
    def resume(frames, **settings):
        caplog.clear()
        with caplog.at_level("INFO"):
            run = dreamer.fit(Ramp, tmp_path, settings=settings | {"frames": frames})
        rows = stored(tmp_path)
        assert (rows["reward"] == ~rows["is_first"]).all()
        return run.metrics(), "rewards have changed" in caplog.text

    dreamer.fit(Ramp, tmp_path, settings=QUICK | {"reward_function": lambda o, a, n: n[:, 0]})
    assert 2 < reward_centre(tmp_path) < 5
    before = files_in(tmp_path)
    with pytest.raises(DreamerError, match=r"reward_function=.* returned shape"):
        resume(128, reward_function=wrong_shape)
    assert files_in(tmp_path) == before

    metrics, changed = resume(128, reward_function=thousands)
    assert changed and 1500 < reward_centre(tmp_path) < 3500
    for kind in ("episode", "eval"):
        assert values(metrics, f"{kind}/return")[-1] == 15_021
        assert values(metrics, f"{kind}/env_return")[-1] == 6
    summary = json.loads(run_main(evaluate, f"run_dir={tmp_path}", "video=false"))
    assert (summary["return_mean"], summary["env_return"]) == (15_021, 6)
    assert not resume(160)[1]

    assert resume(192, reward_function=None)[1] and reward_centre(tmp_path) == pytest.approx(1)
    assert load_newest(tmp_path, "best").content["return"] == 6


def wrong_shape(observation, action, next_observation):
    return action


def test_logs_with_no_reward_get_one_and_a_column_is_their_cost(tmp_path):
    lines = [f"{n // 7},{n % 7},{2 + n % 3},{'' if n == 3 else n % 7}" for n in range(140)]
    (table := tmp_path / "log.csv").write_text("\n".join(["episode,obs,action,Wear", *lines]))
    settings = QUICK | LIMIT | {"frames": 0, "data.path": str(table), "data.updates": 4}
    settings |= {"data.observed": "before", "reward_function": thousands}
    with pytest.raises(DreamerError, match=r"data.columns.costs"):
        dreamer.fit(None, tmp_path / "run", settings=settings)
    dreamer.fit(None, tmp_path / "run", settings=settings | {"data.columns.costs": ["Wear"]})
    rows = stored(tmp_path / "run", "logged")
    assert 1500 < reward_centre(tmp_path / "run") < 3500 and not rows["reward"].any()
    assert not load_newest(tmp_path / "run").content["logged"][0]["state"]["rewarded"]
    assert rows["cost"][:7].tolist() == [0, 0, 1, 2, 0, 4, 5]
    assert (rows["cost_tag"][:7] > 0).tolist() == [0, 1, 1, 1, 0, 1, 1]
