"""Which weights count as the best, and what their score means."""

import json
import math
import re
import shutil

import pytest
import torch
from support import SMALL, assert_identical, files_in, run_main, values
from toy_envs import Counter

import dreamer
from dreamer import evaluate
from dreamer.collection import evaluation
from dreamer.collection.stepper import Episode
from dreamer.errors import DreamerError
from dreamer.runs.checkpoints import load_newest

QUICK = SMALL | {"compile": False, "env.instances": "many", "eval.every_frames": 96}
QUICK |= {"eval.episodes": 2, "frames": 96}
pytestmark = pytest.mark.usefixtures("probing_here")


def fit_scoring(evaluations, run_dir, env=Counter, **changes):
    """With these returns in each of its evaluations. Gives the weights that each was of."""
    evaluated = []

    def scored(config, spaces, weights, *_):
        evaluated.append(weights.clone())
        return [Episode(each, 1, {}) for each in evaluations[len(evaluated) - 1]]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(evaluation, "_evaluate", scored)
        dreamer.fit(env, run_dir, settings=QUICK | changes)
    assert len(evaluated) == len(evaluations)
    return evaluated


def best_weights(run_dir):
    return torch.cat(dreamer.load_policy(run_dir, "best")._controller.acting_tensors())


@pytest.fixture(scope="module")
def scored_five(tmp_path_factory):
    fit_scoring([[5, 5]], run_dir := tmp_path_factory.mktemp("five"))
    return run_dir


@pytest.fixture
def run_dir(scored_five, tmp_path):
    return shutil.copytree(scored_five, tmp_path / "run")


def test_the_mean_decides_and_the_later_of_equals_wins(run_dir):
    evaluated = fit_scoring([[1, 9], [4, 4], [0, 9.9]], run_dir, frames=384)
    assert_identical(best_weights(run_dir), evaluated[0])
    assert load_newest(run_dir, "best").content["return"] == 5


@pytest.mark.parametrize("bad", [math.inf, math.nan])
def test_a_return_that_is_not_finite_is_never_the_best(run_dir, bad, caplog):
    evaluated = fit_scoring([[bad, 1], [6, 6]], run_dir, frames=288)
    assert_identical(best_weights(run_dir), evaluated[1])
    assert "cannot count as the best" in caplog.text


@pytest.mark.parametrize(
    "change",
    [
        {"eval.max_steps": 3},
        {"eval.episodes": 1},
        {"model.actor.evaluation": "sample"},
    ],
)
def test_a_best_that_was_scored_otherwise_plays_again(run_dir, change):
    stored, weights = files_in(run_dir / "best"), best_weights(run_dir)
    rival, _ = fit_scoring([[90], [80]], run_dir, frames=192, **change)  # Both are above 5.
    assert_identical(rival, weights)
    assert files_in(run_dir / "best") == stored
    _, later = fit_scoring([[1], [2]], run_dir, frames=288, **change)  # Both are below.
    assert_identical(best_weights(run_dir), later)
    assert files_in(run_dir / "superseded/1/best") == stored
    assert values(dreamer.Run(run_dir).metrics(), "eval/return") == [5, 80, 2]


def test_so_does_one_from_another_environment_and_it_stands_until_it_has_a_score(tmp_path):
    (weights,) = fit_scoring([[5]], tmp_path, lambda: Counter(length=3), recipe="v3")
    evaluations, longer = [[math.inf], [9], [1], [2]], lambda: Counter(length=4)
    evaluated = fit_scoring(evaluations, tmp_path, longer, recipe="v3", frames=288)
    assert_identical(evaluated[::2], [weights, weights])
    assert_identical(best_weights(tmp_path), evaluated[3])


def test_a_damaged_best_is_set_aside_by_the_next(run_dir):
    (load_newest(run_dir, "best").path / "manifest.json").write_text("{")
    damaged = files_in(run_dir / "best")
    (weights,) = fit_scoring([[1]], run_dir, frames=192)
    assert_identical(best_weights(run_dir), weights)
    assert files_in(run_dir / "superseded/1/best") == damaged


class Lottery(Counter):
    """Its return depends on the seed alone. With `spoilt`, that is the reward of evaluations."""

    def __init__(self, spoilt=None):
        super().__init__(length=200)
        self.spoilt, self.steps = spoilt, 0

    def step(self, action):
        observation, _, *ends, _ = super().step(action)
        self.steps += 1
        late = self.spoilt and self.steps == 150  # No instance of training gets that far.
        reward = float(self.spoilt) if late else self.np_random.random()
        return observation, reward, *ends, {"success": math.nan}


def test_the_best_is_evaluated_in_other_episodes_than_those_that_chose_it(tmp_path):
    run = dreamer.fit(Lottery, tmp_path, settings=QUICK | {"eval.max_steps": 3})

    def returns(*words):
        words = (f"run_dir={tmp_path}", "episodes=2", "video=false", *words)
        # The constant would be NaN, which is not JSON.
        return json.loads(run_main(evaluate, *words), parse_constant=pytest.fail)["returns"]

    choosing = returns()
    assert sum(choosing) / 2 == pytest.approx(values(run.metrics(), "eval/return")[-1])
    fresh = [*returns("checkpoint=best"), *returns("checkpoint=best", "seed=1")]
    assert len({*choosing, *fresh}) == 6


@pytest.mark.parametrize("reward", ["nan", "inf", "1e+300"])
def test_a_reward_that_is_not_finite_fails_an_evaluation_aloud(tmp_path, reward, caplog):
    dreamer.fit(Lottery, tmp_path, settings=QUICK | {"env.kwargs.spoilt": reward})
    assert f"Evaluation failed. Lottery gave a reward of {reward} at step 150" in caplog.text
    with pytest.raises(DreamerError, match=re.escape(f"reward of {reward} at step 150")):
        run_main(evaluate, f"run_dir={tmp_path}", "video=false")


def test_training_is_saved_before_the_last_evaluation(tmp_path, monkeypatch):
    def saved_frames(*_):
        return [Episode(load_newest(tmp_path).content["counters"]["frames"], 1, {})]

    monkeypatch.setattr(evaluation, "_evaluate", saved_frames)
    run = dreamer.fit(Counter, tmp_path, settings=QUICK)
    assert values(run.metrics(), "eval/return") == [run.metrics()[-1]["frames"]]
