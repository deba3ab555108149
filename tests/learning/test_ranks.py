import signal

import pytest
from logs import PENDULUM, play, save
from support import (
    LOOPBACK,
    PATIENCE,
    TESTS,
    alive,
    assert_stored_rows_are_whole,
    latest,
    python,
    torchrun,
    toy,
    train_here,
    training,
    values,
    wait_for,
)

from dreamer.errors import DreamerError
from dreamer.runs.checkpoints import load_newest
from dreamer.runs.metrics import read_metrics


def test_two_ranks_on_half_a_batch_each_equal_one_rank():
    result = python(*torchrun(), TESTS / "two_ranks.py", "cpu", environment=LOOPBACK)
    assert result.stdout.count("agreed") == 2, result.stderr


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


def test_ranks_share_both_phases_and_wait_for_evaluations_that_outlast_their_timeout(tmp_path):
    entry = [*torchrun(), TESTS / "sabotaged_train.py"]
    logs = save(tmp_path / "logs", [play("Pendulum-v1", 0, max_episode_steps=40)])
    settings = (*PENDULUM, "collector=inline", "compile=false", "env.instances=many")
    settings += (f"data.path={logs}", "data.updates=3")
    evaluations = ("eval.episodes=1", "eval.every_frames=200", "eval.max_steps=5")
    environment = LOOPBACK | {"SABOTAGE": "slow_evaluation"}
    with training(
        tmp_path / "run", *settings, *evaluations, entry=entry, environment=environment
    ) as job:
        assert job.wait(PATIENCE) == 0, job.log.read_text()
    assert len(values(read_metrics(tmp_path / "run"), "eval/return")) == 2
    assert load_newest(tmp_path / "run").content["counters"]["evaluated_at"] >= 400
