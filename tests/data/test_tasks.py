"""Logged rewards that another task has paid."""

import re

import pytest
from logs import read
from own_envs import Reporting
from support import SMALL, resume, run_main, train_here

import dreamer
from dreamer import evaluate

REPORTING, BONUS = "env.factory=own_envs:Reporting", "env.kwargs.bonus=1"
SHORT = ("collector=inline", "env.instances=many", "frames=40", "train_ratio=0")


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    train_here(run := tmp_path_factory.mktemp("run"), REPORTING, BONUS, *SHORT)
    return run


def blamed(caplog):
    """The settings that the warnings since the last call have named."""
    found = re.findall(r"other values of (.*)\. They", caplog.text)
    caplog.clear()
    return found


@pytest.mark.parametrize(
    ("overrides", "keys"),
    [
        ([REPORTING, BONUS, "env.close_timeout=3"], []),
        ([REPORTING, "env.kwargs.bonus=2"], ["env.kwargs.bonus"]),
        ([REPORTING], ["env.kwargs.bonus"]),
        ([REPORTING, BONUS, "env.wrappers=[own_envs:Doubled]"], ["env.wrappers"]),
        (["env.factory=toy_envs:Counter"], ["env.factory, env.kwargs.bonus"]),
        (["frames=0", "data.updates=1"], []),
    ],
)
def test_each_setting_that_may_change_the_rewards_is_named(run, overrides, keys, caplog):
    read(run, *overrides)
    assert blamed(caplog) == keys


def test_saved_episodes_remember_the_task_that_they_were_played_in(run, tmp_path, caplog):
    played = (f"run_dir={run}", "episodes=1", "video=false", f"save_episodes={tmp_path}")
    run_main(evaluate, *played)
    read(tmp_path, REPORTING, BONUS)
    assert blamed(caplog) == []
    run_main(evaluate, *played, "env.kwargs.bonus=5")
    read(tmp_path, REPORTING, BONUS)
    assert blamed(caplog) == ["env.kwargs.bonus"]


def test_rewards_are_followed_through_an_offline_run(run, tmp_path, caplog):
    train_here(tmp_path, f"data.path={run}", "frames=0", "data.updates=1")
    read(tmp_path, REPORTING)
    assert blamed(caplog) == ["env.kwargs.bonus"]
    resume(tmp_path, REPORTING, *SHORT)
    assert blamed(caplog) == ["env.kwargs.bonus"]


def test_passed_objects_of_one_name_are_told_apart(tmp_path, caplog):
    def fit(name, make, **more):
        short = {"frames": 40, "train_ratio": 0, "env.instances": "many"}
        dreamer.fit(make, settings=SMALL | short | {"run_dir": str(tmp_path / name)} | more)
        return blamed(caplog)

    first, second = (lambda: Reporting(bonus=1)), (lambda: Reporting(bonus=2))
    logged = {"data.path": str(tmp_path / "first"), "data.updates": 1}
    fit("first", first)
    assert fit("same", first, **logged) == []
    assert fit("other", second, **logged) == ["env.factory"]
