"""The real client, against the stand-in of wandb_server.py."""

import json
import logging
import shlex
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest
from support import (
    PATIENCE,
    latest,
    python,
    small_config,
    toy,
    train,
    train_here,
    training,
    wait_for,
)
from wandb_server import ENTITY, KEY, WandbServer, wandb_variables

from dreamer.errors import DreamerError
from dreamer.learning.learner import Learner
from dreamer.loggers import sinks
from dreamer.loggers.wandb_sink import open_wandb
from dreamer.plots.video import write_dream_video
from dreamer.runs.checkpoints import load_newest
from dreamer.runs.metrics import read_metrics
from dreamer.system.signals import StopSignal
from dreamer.training import launch


@pytest.fixture
def server(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    with closing(WandbServer()) as server:
        for name, value in wandb_variables(server.url, tmp_path):
            monkeypatch.setenv(name, value)
        monkeypatch.setenv("WANDB_X_FILE_STREAM_TRANSMIT_INTERVAL", "1")
        monkeypatch.setenv("WANDB_X_FILE_STREAM_RETRY_WAIT_MIN_SECONDS", "1")
        yield server


def test_an_online_run_outlives_an_outage_and_resumes_as_one(server, tmp_path, monkeypatch, caplog):
    assert python("-m", "wandb", "login", KEY).returncode == 0
    for name, value in {"PROJECT": "theirs", "NAME": "named", "TAGS": "a,b", "NOTES": "x"}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    monkeypatch.setattr(sinks, "HURRIED_SECONDS", PATIENCE)
    caplog.set_level(logging.INFO, "dreamer")
    run_dir, stop = tmp_path / "run", StopSignal()
    settings = (*toy("Counter", delay=0.01), "collector=inline", "frames=1e5", "threads=1")
    settings += ("log.report_every_frames=200", "wandb.mode=auto", "wandb.notes=typed, so it wins")

    def outage_then_stop():
        try:
            (run,) = wait_for(lambda: list(server.runs.values()))
            wait_for(lambda: run.lines("history"))
            server.down, frames = True, latest(run_dir, "frames")
            wait_for(lambda: server.refused and latest(run_dir, "frames") > max(frames + 50, 250))
            return run
        finally:
            server.down, stop.number = False, signal.SIGTERM

    with ThreadPoolExecutor() as pool:
        outage = pool.submit(outage_then_stop)
        launch.train(small_config(*settings, f"run_dir={run_dir}"), stop, time.monotonic())
    run = outage.result()
    assert f"{server.url}/{ENTITY}/theirs/runs/" in caplog.text
    assert any(name.endswith(".png") for name in run.uploads)
    assert [run.fields[key] for key in ("project", "displayName", "tags", "notes")] == [
        *("theirs", "named", ["a", "b"], "typed, so it wins")
    ]
    memory = max(row.get("system.proc.memory.rssMB", 0) for row in run.lines("events"))
    assert memory > 0.8 * latest(run_dir, "process/memory_mb")  # The logger alone takes far less.

    monkeypatch.setattr(Learner, "update", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        train_here(run_dir, *settings, "log.every_frames=1")
    assert len(server.runs) == 1
    assert run.exit_codes == [255, 1]
    rows = read_metrics(run_dir)
    sent = zip(rows, run.lines("history"), strict=True)
    assert [{key: theirs[key] for key in ours} for ours, theirs in sent] == rows


def test_wandbs_own_ways_to_go_offline_are_obeyed_and_the_parts_sync_as_one_run(
    server, tmp_path, monkeypatch
):
    def log(frames):
        sink = open_wandb(config, tmp_path / "run", "abc")
        write_dream_video(video := tmp_path / f"{frames}.mp4", *np.zeros((2, 1, frames, 8, 8, 3)))
        sink.write({"frames": frames, "video": video})
        sink.close("finished", lambda: False)

    monkeypatch.setenv("MY_SECRET", "hunter2")
    config = small_config(*toy("Counter", key="${oc.env:MY_SECRET}"), "wandb.mode=auto")
    assert config.env.kwargs["key"] == "hunter2"
    (tmp_path / "run/wandb").mkdir(parents=True)  # As in a run that someone else made.
    (tmp_path / "run/wandb/settings").write_text("[default]\nproject = theirs\nentity = them\n")
    monkeypatch.setenv("WANDB_API_KEY", KEY)
    with monkeypatch.context() as patch:
        patch.setenv("WANDB_MODE", "dryrun")
        log(1)
    assert python("-m", "wandb", "offline").returncode == 0
    log(2)
    assert not server.runs
    result = python("-m", "wandb", "sync", *tmp_path.glob("run/wandb/offline-run-*"))
    assert result.returncode == 0, result.stderr
    rows = server.runs["abc"].lines("history")
    assert [(row["_step"], row["frames"]) for row in rows] == [(0, 1), (1, 2)]
    assert all(row["video"]["path"] in server.runs["abc"].uploads for row in rows)
    assert server.runs["abc"].fields["project"] == "dreamer"
    sent = json.loads(server.runs["abc"].fields["config"])
    assert sent["env"]["value"]["kwargs"] == {"key": "${oc.env:MY_SECRET}"}


def test_the_stop_button_saves_and_stops_the_run(server, tmp_path):
    server.runs["abc"].stopped = True
    settings = (*toy("Counter", delay=0.01), "collector=inline", "frames=1e9", "wandb.mode=auto")
    variables = {"WANDB_API_KEY": KEY, "WANDB_RUN_ID": "abc"}
    result = train(tmp_path / "run", *settings, environment=variables)
    assert result.returncode == 143, result.stderr
    assert "Stopping, as wandb asks" in result.stdout
    assert load_newest(tmp_path / "run").content["counters"]["frames"] >= latest(
        tmp_path / "run", "frames"
    )
    assert server.runs["abc"].exit_codes == [255]


def test_a_wandb_agent_counts_no_failure_for_a_run_that_it_stops_early(server, tmp_path):
    settings = (*toy("Counter", delay=0.01), "collector=inline", "frames=1e9")
    with training(tmp_path / "run", *settings, environment={"WANDB_SWEEP_ID": "s"}) as process:
        wait_for(lambda: latest(tmp_path / "run", "frames"))
        process.terminate()
        assert process.wait(PATIENCE) == 0  # Its `exited_with_error = poll_result > 0`.
    assert load_newest(tmp_path / "run").content["counters"]["frames"] > 0


@pytest.mark.parametrize(
    ("variable", "value", "cause"),
    [
        ("WANDB_BASE_URL", "http://127.0.0.1:9", "Failed to authenticate"),
        ("WANDB_ENTITY", "strangers", "permission denied"),
    ],
)
def test_a_run_that_cannot_go_online_is_kept_offline(
    variable, value, cause, server, tmp_path, monkeypatch, caplog
):
    caplog.set_level(logging.INFO, "dreamer")
    monkeypatch.setenv("WANDB_API_KEY", KEY)
    with monkeypatch.context() as patch:
        patch.setenv(variable, value)
        (run_dir := tmp_path / "a run").mkdir()
        sink = open_wandb(small_config("wandb.mode=auto", "wandb.project=mine"), run_dir, "abc")
        sink.write({"frames": 7})
        sink.close("finished", lambda: False)
    assert cause in caplog.text
    advice = shlex.split(caplog.messages[-1].partition("Upload later with: ")[2])
    assert python("-m", *advice, f"--entity={ENTITY}").returncode == 0
    assert [row["frames"] for row in server.runs["abc"].lines("history")] == [7]
    assert server.runs["abc"].fields["project"] == "mine"


def test_online_without_a_login_is_refused_before_anything_is_written(server, tmp_path):
    with pytest.raises(DreamerError, match="wandb login"):
        train_here(tmp_path / "run", *toy("Counter"), "wandb.mode=online")
    assert not (tmp_path / "run").exists()


def test_the_dashboard_is_one_view_however_often_it_is_saved(server):
    variables = {"WANDB_API_KEY": KEY, "WANDB_PROJECT": "theirs"}
    twice = "from dreamer.dashboard import main; main(); main()"
    result = python("-c", twice, environment=variables)
    assert result.returncode == 0, result.stderr
    (view,) = server.views.values()
    assert (view["entityName"], view["projectName"]) == (ENTITY, "theirs")
    assert result.stdout.split() == [f"{server.url}/{ENTITY}/theirs?nw=dreamer"] * 2
    sections = json.loads(view["spec"])["section"]["panelBankConfig"]["sections"]
    panels = [panel["config"] for section in sections for panel in section["panels"]]
    axes = [panel["xAxis"] for panel in panels if panel.get("metrics") == ["eval/return"]]
    assert axes == ["frames", "updates"]
