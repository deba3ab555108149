"""The rows of the fault table in docs/runs.md that need a whole trainer process."""

import os
import signal
import subprocess
import sys
import time

import psutil
import pytest
from support import (
    PATIENCE,
    SMALL_RUN,
    TESTS,
    alive,
    assert_stored_rows_are_whole,
    child_environment,
    files_in,
    latest,
    toy,
    train,
    train_here,
    training,
    wait_for,
)

from dreamer.errors import DreamerError
from dreamer.runs.checkpoints import Checkpoints, load_newest
from dreamer.runs.directory import has_checkpoint
from dreamer.runs.metrics import read_metrics
from dreamer.system.signals import ECHO_SECONDS

ENDLESS = (*toy("Counter"), "frames=1e6")
INLINE = (*toy("Counter"), "collector=inline")


def sabotaged(run_dir, fault, *overrides):
    return training(
        run_dir, *overrides, entry=[TESTS / "sabotaged_train.py"], environment={"SABOTAGE": fault}
    )


def assert_stops_and_saves(process, run_dir, number, repeated=False):
    children = process.children(recursive=True)
    process.send_signal(number)
    # A repeat may come after the save, when the exiting interpreter has dropped its handlers.
    assert process.wait(PATIENCE) in (128 + number, *[-number] * repeated)
    assert "Traceback" not in process.log.read_text()
    wait_for(lambda: not any(map(alive, children)), seconds=10)
    assert assert_stored_rows_are_whole(run_dir) >= latest(run_dir, "steps") > 0


def test_a_signal_in_prefill_saves_though_it_comes_twice_and_a_second_trainer_is_refused(tmp_path):
    run_dir = tmp_path / "run"
    with training(run_dir, *ENDLESS, "prefill.steps=1e6") as process:
        wait_for(lambda: latest(run_dir, "frames") > 300)
        config = (run_dir / "config.yaml").read_text()
        with pytest.raises(DreamerError, match="Another trainer"):
            train_here(run_dir, *INLINE)
        assert (run_dir / "config.yaml").read_text() == config
        process.terminate()
        time.sleep(0.05)
        assert_stops_and_saves(process, run_dir, signal.SIGTERM, repeated=True)


def test_a_run_under_nohup_outlives_a_hangup_a_suspension_and_its_reader(tmp_path):
    run_dir = tmp_path / "run"
    settings = ("collector.rollout_timeout=2", "log.every_frames=50")
    with training(run_dir, *ENDLESS, *settings, wrapper=["nohup"], piped=True) as process:

        def assert_goes_on():
            frames = latest(run_dir, "frames")
            wait_for(lambda: process.poll() is not None or latest(run_dir, "frames") > frames + 300)
            assert process.poll() is None

        assert_goes_on()
        process.stdout.close()
        os.killpg(process.pid, signal.SIGHUP)
        process.send_signal(signal.SIGUSR1)  # Which also prints a line.
        wait_for(lambda: process.poll() is not None or has_checkpoint(run_dir))
        assert_goes_on()

        (worker,) = (child for child in process.children() if "_work" in str(child.cmdline()))
        worker.suspend()
        time.sleep(0.3)  # The trainer now waits for a rollout.
        process.suspend()
        time.sleep(2.2)
        process.resume()
        time.sleep(0.2)
        worker.resume()
        assert_goes_on()
        assert latest(run_dir, "collector/restarts") == 0
        assert_stops_and_saves(process, run_dir, signal.SIGINT)  # As for Ctrl-C on `| tee`.


def test_a_hangup_saves_and_exits_though_an_inline_environment_hangs(tmp_path):
    hanging = toy("Counter", length=100, fault="hang_in_native_code", at=50)
    with training(tmp_path / "run", *hanging, "collector=inline") as process:
        wait_for(lambda: "stalled" in process.log.read_text())
        assert_stops_and_saves(process, tmp_path / "run", signal.SIGHUP)


def test_a_signal_interrupts_compiling(tmp_path):
    with sabotaged(tmp_path / "run", "stall_in_compile", *INLINE) as process:
        wait_for(lambda: "stalled" in process.log.read_text())
        assert_stops_and_saves(process, tmp_path / "run", signal.SIGTERM)


def test_a_signal_lets_a_save_finish(tmp_path):
    with sabotaged(
        tmp_path / "run", "signal_in_save", *INLINE, "frames=1e6", "checkpoint.every_seconds=0.5"
    ) as process:
        assert process.wait(PATIENCE) == 128 + signal.SIGTERM
    assert len(list(tmp_path.glob("run/checkpoints/*/manifest.json"))) == 2
    assert_stored_rows_are_whole(tmp_path / "run")


def test_a_second_signal_exits_at_once(tmp_path):
    with sabotaged(tmp_path / "run", "stall_in_save", *INLINE) as process:
        wait_for(lambda: "stalled" in process.log.read_text())
        process.send_signal(signal.SIGINT)
        wait_for(lambda: "Stopping" in process.log.read_text())
        process.send_signal(signal.SIGINT)  # An echo of the first.
        time.sleep(ECHO_SECONDS + 0.2)
        assert process.poll() is None
        process.send_signal(signal.SIGINT)
        assert process.wait(PATIENCE) == 130


def test_a_killed_trainer_leaves_no_process_or_shared_memory_and_resumes(tmp_path):
    run_dir = tmp_path / "run"
    forking = (*toy("Counter", fault="daemon", once_in=tmp_path), "frames=1e6")
    with training(
        run_dir, *forking, "checkpoint.every_seconds=0.3", "wandb.mode=offline"
    ) as process:
        wait_for(lambda: latest(run_dir, "frames") > 1000 and list(run_dir.glob("wandb/*/*.wandb")))
        children = [*process.children(), psutil.Process(int((tmp_path / "daemon").read_text()))]
        mapped = [region.path for member in (process, *children) for region in member.memory_maps()]
        # Conda's Python has no memfd, and gets a deleted temporary file.
        assert any("memfd:dreamer" in path for path in mapped) == hasattr(os, "memfd_create")
        assert not any(path.startswith("/dev/shm") for path in mapped)  # So its size cannot matter.
        process.kill()
        wait_for(lambda: not any(map(alive, children)), seconds=5)
    frames = [
        row["frames"]
        for row in train_here(
            run_dir, *forking, "collector=inline", f"frames={latest(run_dir, 'frames') + 200}"
        )
    ]
    assert frames == sorted(frames)
    assert_stored_rows_are_whole(run_dir)


def test_a_kill_at_any_stage_of_a_save_leaves_the_old_or_the_new_checkpoint(tmp_path):
    run_dir, stages = tmp_path / "run", tmp_path / "stages"
    stages.mkdir()
    for frames in (100, 200):
        old = train_here(run_dir, *INLINE, f"frames={frames}")[-1]["frames"]
    with sabotaged(run_dir, f"photograph_save:{stages}", *INLINE) as process:
        assert process.wait(PATIENCE) == -signal.SIGKILL
    found, previous = [], None
    for stage in sorted(stages.iterdir()):
        if previous == (previous := files_in(stage)):  # The operation changed no file.
            continue
        found.append(Checkpoints(stage).newest_intact().content["counters"]["frames"])
        assert train_here(stage, *INLINE, "frames=450", "train_ratio=0")[-1]["frames"] >= 450
        assert_stored_rows_are_whole(stage)
        assert not list(stage.rglob("*.partial"))
    assert len(found) > 10
    assert found == sorted(found)
    assert set(found) == {old, latest(run_dir, "frames")}


@pytest.mark.parametrize("at", [1, 3])  # At start-up, and in a worker.
def test_an_environment_that_always_fails_ends_the_run_with_its_traceback(tmp_path, at):
    result = train(tmp_path, *toy("Counter", fault="raise", at=at))
    assert result.returncode == 1
    for expected in ("5 times in a row", "toy_envs.py", "RuntimeError: the planted fault"):
        assert expected in result.stderr


def test_updates_that_are_not_finite_stop_the_run_and_nothing_bad_is_saved(tmp_path):
    result = train(tmp_path, *toy("Counter"), "learner.terms.own.factory=own_parts:Overflow")
    assert result.returncode == 1
    assert "not finite in 10 updates in a row" in result.stderr
    tensors = load_newest(tmp_path).tensors()
    assert all(value.isfinite().all() for value in tensors.values())
    assert (
        tensors["skips"],
        tensors["optimiser.model.steps"],
        tensors["agent.world.reward_scale"][2],
    ) == (10, 0, 0)


def test_on_a_full_disk_training_goes_on_and_the_last_checkpoint_survives(tmp_path):
    if subprocess.run(["unshare", "-rm", "true"], check=False).returncode:
        pytest.skip("needs a mount namespace for a small disk")
    slow = (*toy("Counter", delay=0.002), "collector=inline")
    saved = train_here(tmp_path / "run", *slow)[-1]["frames"]
    (tmp_path / "disk").mkdir()
    script = """
        mount -t tmpfs -o size=64m none /dev/shm
        mount -t tmpfs -o size=1m none disk && cp -r run disk/
        newer() { [[ $(wc -l <disk/run/metrics.jsonl) -gt $(wc -l <run/metrics.jsonl) ]]; }
        (until newer || [[ -e status ]]; do sleep 0.05; done; cat /dev/zero >disk/filler) &
        "$@" run_dir=disk/run >log 2>&1; echo $? >status; wait; cp -r disk/run after
    """
    arguments = [
        sys.executable,
        "-m",
        "dreamer.train",
        *SMALL_RUN,
        *slow,
        "frames=2000",
        "checkpoint.every_seconds=0.5",
    ]
    subprocess.run(
        ["unshare", "-rm", "bash", "-c", script, "-", *arguments],
        cwd=tmp_path,
        env=child_environment(),
        timeout=PATIENCE,
        check=True,
    )
    log = (tmp_path / "log").read_text()
    assert (tmp_path / "status").read_text() == "1\n"
    assert "Traceback" not in log
    assert "/2,000 frames" in log
    assert "final checkpoint was not saved: No space left" in log
    assert assert_stored_rows_are_whole(tmp_path / "after") >= saved
    assert read_metrics(tmp_path / "after")


@pytest.mark.parametrize(
    "body", ["raise RuntimeError('no service')", "import time; time.sleep(600)"]
)
def test_wandb_that_raises_or_hangs_costs_the_run_nothing(tmp_path, body, monkeypatch, caplog):
    (tmp_path / "wandb.py").write_text(body)
    monkeypatch.syspath_prepend(tmp_path)
    rows = train_here(
        tmp_path / "run",
        *toy("Counter", length=1),
        "collector=inline",
        "train_ratio=0",
        "frames=5000",
        "wandb.mode=offline",
        "wandb.timeout=2",
    )
    assert sum("episode/return" in row for row in rows) == rows[-1]["steps"] >= 5000
    assert "Leaving wandb behind" in caplog.text
    assert load_newest(tmp_path / "run").content["metrics_bytes"] == os.path.getsize(
        tmp_path / "run/metrics.jsonl"
    )
