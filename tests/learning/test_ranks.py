import signal
import socket
from types import SimpleNamespace

import pytest
from support import (
    PATIENCE,
    TESTS,
    alive,
    assert_stored_rows_are_whole,
    latest,
    python,
    toy,
    train_here,
    training,
    wait_for,
)

from dreamer.errors import DreamerError
from dreamer.learning.ranks import Ranks
from dreamer.runs.checkpoints import load_newest
from dreamer.runs.metrics import read_metrics

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo"}


def torchrun():
    with socket.socket() as spare:
        spare.bind(("127.0.0.1", 0))
        port = spare.getsockname()[1]
    return [
        TESTS / "loopback_torchrun.py",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
    ]


def test_two_ranks_on_half_a_batch_each_equal_one_rank():
    result = python(*torchrun(), TESTS / "two_ranks.py", environment=LOOPBACK)
    assert result.stdout.count("agreed") == 2, result.stderr


def test_several_ranks_refuse_to_unroll_before_they_write(tmp_path, monkeypatch):
    pair = SimpleNamespace(count=2, leads=True, share=lambda value: [value] * 2, close=lambda: None)
    monkeypatch.setattr(Ranks, "join", lambda *_: pair)
    with pytest.raises(DreamerError, match="between ranks; use loop"):
        train_here(tmp_path / "run", *toy("Counter"), "learner.rollout=unroll")
    assert not list(tmp_path.iterdir())


def test_a_dead_rank_ends_the_job_and_it_resumes_with_as_many_ranks(tmp_path):
    run_dir, settings = (
        tmp_path / "run",
        (*toy("Counter"), "collector=inline", "checkpoint.every_seconds=0.3"),
    )

    def two_ranks():
        entry = [*torchrun(), "-m", "dreamer.train"]
        return training(run_dir, *settings, "frames=1e6", entry=entry, environment=LOOPBACK)

    with two_ranks() as job:
        wait_for(
            lambda: latest(run_dir, "updates") > 10 and list(run_dir.glob("checkpoints/*[0-9]"))
        )
        members = job.children()
        next(member for member in members if member.environ().get("RANK") == "1").send_signal(
            signal.SIGKILL
        )
        assert job.wait(PATIENCE) != 0
        assert not any(map(alive, members))
    with pytest.raises(DreamerError, match=r"ranks 2 -> 1 \(each rank has its own replay\)"):
        train_here(run_dir, *settings)

    with two_ranks() as job:
        before = latest(run_dir, "frames")
        wait_for(lambda: latest(run_dir, "frames") > before + 500)
        # One rank is told, and both stop and save.
        next(member for member in job.children() if member.environ().get("RANK") == "1").terminate()
        job.wait(PATIENCE)
        assert job.log.read_text().count("Resuming at") == 1
    counters, frames = (
        load_newest(run_dir).content["counters"],
        [row["frames"] for row in read_metrics(run_dir)],
    )
    assert frames == sorted(frames)
    assert assert_stored_rows_are_whole(run_dir) > counters["steps"] >= frames[-1]
    assert counters["updates"] == pytest.approx(counters["steps"] / 32, abs=4)
