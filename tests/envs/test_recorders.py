"""Gymnasium's RecordVideo, in `env.wrappers` or in a factory."""

import sys
from pathlib import Path
from unittest import mock

import pytest
from support import probed, run_main, small_config, toy, train_here, values

from dreamer import evaluate
from dreamer.envs.opening import make_environment
from dreamer.errors import DreamerError

RECORDED = "env.wrappers=[wrapped_envs:recorded]"


@pytest.fixture
def films(tmp_path, monkeypatch):
    """Their folder. In place of moviepy, each is an empty file, which must be new."""
    moviepy = mock.Mock()
    moviepy.ImageSequenceClip().write_videofile = lambda path, **_: Path(path).touch(exist_ok=False)
    for name in ("moviepy", "moviepy.video.io.ImageSequenceClip"):
        monkeypatch.setitem(sys.modules, name, moviepy)
    monkeypatch.setenv("FILMS", str(tmp_path / "films"))
    return tmp_path / "films"


def test_no_instance_evaluation_or_command_overwrites_a_film(films, tmp_path, monkeypatch):
    monkeypatch.setattr("dreamer.training.plan.probe_environment", lambda *_, **__: probe)
    task = ("env.factory=wrapped_envs:Lamp", RECORDED)
    probe = probed(*task)
    assert not list(films.iterdir())
    short = ("collector=inline", "collector.envs=2", "frames=12", "eval.episodes=1")
    rows = train_here(tmp_path / "run", *task, *short)
    played = len(values(rows, "episode/return") + values(rows, "eval/return"))
    assert len(list(films.iterdir())) == played > 4
    run_main(evaluate, f"run_dir={tmp_path / 'run'}", "episodes=2", "video=false")
    assert len(list(films.iterdir())) == played + 2


@pytest.mark.parametrize(
    ("overrides", "recorders"),
    [
        (["env.factory=wrapped_envs:recorded_lamp"], 1),
        (["env.factory=wrapped_envs:recorded_lamps", "env.kwargs.kind=SyncVectorEnv"], 2),
        (["env.factory=wrapped_envs:recorded_lamps", "env.kwargs.kind=AsyncVectorEnv"], 2),
        (["env.factory=wrapped_envs:recorded_lamps", "env.kwargs.kind=SyncVectorEnv", RECORDED], 3),
        (["env=atari", RECORDED], 1),
    ],
)
def test_a_recorder_at_any_depth_gets_pictures_and_files_of_its_own(overrides, recorders, films):
    for trial in (False, True, False):
        env = make_environment(small_config(*overrides).env, 0, trial=trial)
        env.reset()
        env.close()
    assert len(list(films.iterdir())) == 2 * recorders


def test_an_environment_that_cannot_be_recorded_is_refused_at_once(films):
    with pytest.raises(DreamerError, match=r"RecordVideo.*take the argument render_mode"):
        make_environment(small_config(*toy("Counter"), RECORDED).env, 0)
