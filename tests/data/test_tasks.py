"""Logged rewards that another task has paid."""

import json
import re

import pytest
from logs import read
from own_envs import Reporting
from support import SMALL, resume, run_main, small_config, train_here

import dreamer
from dreamer import DreamerError, evaluate
from dreamer.data.loading import open_source
from dreamer.data.tasks import task_of

REPORTING, BONUS = "env.factory=own_envs:Reporting", "env.kwargs.bonus=1"
SAME = "data.same_rewards=true"
SHORT = ("collector=inline", "env.instances=many", "frames=40", "train_ratio=0")


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    train_here(run := tmp_path_factory.mktemp("run"), REPORTING, BONUS, *SHORT)
    return run


def blamed(call, *arguments, **options):
    """The settings for which the call is refused."""
    try:
        call(*arguments, **options)
    except DreamerError as error:
        return [re.search(rf"other values of (.*), so .* add {SAME}", str(error))[1]]
    return []


@pytest.mark.parametrize(
    ("overrides", "keys"),
    [
        ([REPORTING, BONUS, "env.close_timeout=3"], []),
        ([REPORTING, "env.kwargs.bonus=2"], ["env.kwargs.bonus"]),
        ([REPORTING], ["env.kwargs.bonus"]),
        ([REPORTING, BONUS, "env.wrappers=[own_envs:Doubled]"], ["env.wrappers"]),
        (["env.factory=toy_envs:Counter"], ["env.factory, env.kwargs.bonus"]),
        ([REPORTING, "env.kwargs.bonus=2", SAME], []),
        (["frames=0", "data.updates=1"], []),
    ],
)
def test_each_setting_that_may_change_the_rewards_is_named(run, overrides, keys):
    assert blamed(read, run, *overrides) == keys


def test_saved_episodes_remember_the_task_that_they_were_played_in(run, tmp_path):
    played = (f"run_dir={run}", "episodes=1", "video=false", f"save_episodes={tmp_path}")
    run_main(evaluate, *played)
    assert blamed(read, tmp_path, REPORTING, BONUS) == []
    run_main(evaluate, *played, "env.kwargs.bonus=5")
    assert blamed(read, tmp_path, REPORTING, BONUS) == ["env.kwargs.bonus"]


def test_saved_episodes_hold_nothing_of_a_typed_secret(run, tmp_path, monkeypatch):
    secret = "env.kwargs.bonus=${oc.decode:${oc.env:BONUS}}"
    for value in ("100", "200"):
        monkeypatch.setenv("BONUS", value)
        played = (f"run_dir={run}", "episodes=1", "video=false", f"save_episodes={tmp_path}")
        assert json.loads(run_main(evaluate, *played, secret))["return_mean"] >= 4 * int(value)
    config = small_config(REPORTING, secret, f"data.path={tmp_path}")
    assert open_source(config).tasks == [task_of(config)] * 2


def test_rewards_are_followed_through_an_offline_run(run, tmp_path):
    train_here(tmp_path, f"data.path={run}", "frames=0", "data.updates=1")
    assert blamed(read, tmp_path, REPORTING) == ["env.kwargs.bonus"]
    assert blamed(resume, tmp_path, REPORTING, *SHORT) == ["env.kwargs.bonus"]

    # Once they are said to be the same, they count as this run's own.
    assert blamed(resume, tmp_path, REPORTING, *SHORT, SAME) == []
    assert blamed(read, tmp_path, REPORTING) == []
    assert blamed(read, tmp_path, REPORTING, BONUS) == ["env.kwargs.bonus"]
    # As a run from before the setting does, it resumes with the rows that it holds.
    assert resume(tmp_path, "data.same_rewards=false", "frames=80")[-1]["frames"] >= 80


def test_passed_objects_of_one_name_are_told_apart(tmp_path):
    def fit(name, make, **more):
        short = {"frames": 40, "train_ratio": 0, "env.instances": "many"}
        return blamed(dreamer.fit, make, tmp_path / name, settings=SMALL | short | more)

    first, second = (lambda: Reporting(bonus=1)), (lambda: Reporting(bonus=2))
    logged = {"data.path": str(tmp_path / "first"), "data.updates": 1}
    fit("first", first)
    assert fit("same", first, **logged) == []
    assert fit("other", second, **logged) == ["env.factory"]
    assert not (tmp_path / "other").exists()
