"""Environments that share a simulator, hold hardware, or behave like programs."""

import json
import os
import signal
import subprocess
import sys

import imageio_ffmpeg
import numpy as np
import pytest
from support import (
    CPU,
    PATIENCE,
    assert_stored_rows_are_whole,
    awkward,
    child_environment,
    latest,
    make_stepper,
    small_config,
    toy,
    train_here,
    training,
    values,
    wait_for,
)

from dreamer import evaluate
from dreamer.collection.sizing import affordable, size_collection
from dreamer.envs import lifetime
from dreamer.envs.opening import make_environment
from dreamer.envs.probe import probe_environment
from dreamer.errors import DreamerError

EVALUATED = ("eval.episodes=3", "eval.every_frames=100", "frames=200")


@pytest.mark.parametrize(
    ("shares", "instances"),
    [
        ("generators", "many"),
        ("handle", "isolated"),
        ("fragile_handle", "isolated"),
        ("screen", "isolated"),
        ("no_seed", "isolated"),
        ("unseen_clock", "isolated"),
        ("server", "one"),
    ],
)
def test_a_trial_finds_how_many_instances_can_be_open(shares, instances, tmp_path):
    overrides = (*awkward("Simulator", shares=shares, folder=tmp_path), "collector.workers=2")
    probe = probe_environment(small_config(*overrides).env, PATIENCE, 1)
    planned = size_collection(small_config(*overrides), probe, CPU)
    crowded = affordable(probe, small_config("collector.envs=17"))
    assert crowded.sharing.instances == ("many" if shares == "no_seed" else instances)
    for envs, begun in ((1, ["env.instances=one"]), (4, [])):  # A resumed run keeps its streams.
        resumed = affordable(probe, small_config(*overrides), small_config(*begun))
        assert size_collection(small_config(*overrides), resumed, CPU).collector.envs == envs
    assert planned.env.instances == instances
    assert (planned.collector.workers, planned.collector.envs) == (
        (1, 1) if instances == "one" else (2, 4)
    )


@pytest.mark.parametrize("shares", ["memory", "licence"])
def test_a_shared_simulator_gives_whole_episodes_in_training_and_evaluation(shares, tmp_path):
    simulator = awkward("Simulator", shares=shares, folder=tmp_path)
    rows = train_here(
        tmp_path / "run", *simulator, *EVALUATED, "collector=inline", "collector.envs=2"
    )
    assert set(values(rows, "episode/length")) == {10}
    assert values(rows, "eval/return") == [55, 55]
    # A row for each step, and one for each reset: none of evaluation's.
    extra = assert_stored_rows_are_whole(tmp_path / "run") - latest(tmp_path / "run", "steps")
    assert 0 <= extra - len(values(rows, "episode/length")) <= 2


def test_a_borrowed_instance_plays_each_episode_only_to_the_limit():
    stepper, slot = make_stepper(
        *awkward("Simulator", shares="nothing"), "eval.episodes=3", "eval.max_steps=4", envs=2
    )
    stepper.fill(slot[:3], "explore")
    assert stepper.fill(slot, "evaluate").episodes == [(10, 4, {})] * 3


def test_a_borrowed_evaluation_ends_when_no_episode_does(tmp_path, caplog):
    spoilt = toy("Counter", length=200, fault="inf_reward", at=150)
    one = ("env.instances=one", "collector=inline", "frames=20", "eval.episodes=1")
    assert not values(train_here(tmp_path, *spoilt, *one), "eval/return")
    assert "Evaluation failed. FloatingPointError: The reward is inf" in caplog.text


@pytest.mark.parametrize("closing", ["raises", "hangs"])
def test_every_instance_is_closed_whatever_the_others_do(closing, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(lifetime, "_has_hung", False)
    hardware = awkward("Hardware", log=tmp_path / "log", closing=closing)
    make_stepper(*hardware, "env.close_timeout=0.2", envs=3)[0].close()
    assert (tmp_path / "log").read_text().split().count("closing") == 3
    assert {"raises": "awkward_envs.py", "hangs": "env.close_timeout=0.2"}[closing] in caplog.text


def test_instances_are_closed_when_a_later_one_cannot_open(tmp_path, monkeypatch):
    monkeypatch.setattr("awkward_envs.Hardware.opened", -1)  # One is opened for its spaces.
    with pytest.raises(AssertionError):
        make_stepper(*awkward("Hardware", log=tmp_path / "log", most=2), envs=3)
    assert (tmp_path / "log").read_text().split().count("closed") == 2


def test_a_stop_waits_for_a_slow_close_even_of_a_worker_that_hangs(tmp_path):
    log = tmp_path / "log"
    hardware = awkward("Hardware", log=log, closing="slow", fault="hang", length=99, at=20)
    with training(tmp_path / "run", *hardware, "env.instances=many", "collector.envs=2") as process:
        # The probe's, then 19 of each instance, and the one that hangs.
        wait_for(lambda: log.exists() and log.read_text().count("command") == 40)
        process.send_signal(signal.SIGTERM)
        assert process.wait(PATIENCE) == 128 + signal.SIGTERM
    words = log.read_text().split()
    assert words.count("open") == words.count("closed") == 3


def test_an_environment_may_read_arguments_fork_and_wait_for_a_key():
    def check(keys):
        arguments = [sys.executable, "-m", "dreamer.check", *awkward("Script")]
        options = {"env": child_environment(), "text": True, "timeout": PATIENCE}
        return subprocess.run(arguments, input=keys, capture_output=True, **options)

    assert "waits for a person" in check("\n" * 10**5).stdout
    assert "standard input is closed" in check("").stderr


def test_every_seed_fits_an_int32(monkeypatch):
    monkeypatch.setattr("builtins.input", lambda: "")
    make_environment(small_config(*awkward("Script")).env, 2**32 - 1).reset()


@pytest.mark.parametrize("crashes", [False, True])
def test_scores_never_depend_on_the_video(crashes, tmp_path, monkeypatch, capsys):
    painter = awkward("Painter", crashes=crashes)
    train_here(tmp_path, *painter, "frames=10", "collector=inline", "env.instances=many")
    monkeypatch.setattr("sys.argv", ["evaluate", f"run_dir={tmp_path}", "episodes=2", "video=true"])
    monkeypatch.setattr(evaluate, "handle_signals", lambda _: None)  # Not in pytest's process.
    monkeypatch.setattr("os.environ", os.environ | {"MUJOCO_GL": "a", "DREAMER_RENDERER": "b"})
    if crashes:
        with pytest.raises(DreamerError, match="No video: It exited with status 3"):
            evaluate.main()
    else:
        evaluate.main()
    result = json.loads(capsys.readouterr().out.splitlines()[-1])
    assert (result["returns"], result["video"] is None) == ([55, 55], crashes)
    if not crashes:
        _, *frames = imageio_ffmpeg.read_frames(result["video"])
        pixels = np.frombuffer(b"".join(frames), np.uint8).reshape(-1, 3)
        assert len(frames) == 10
        assert abs(pixels - np.array([255, 0, 0])).max() < 8
