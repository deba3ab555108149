import json
import shutil
import time

import numpy as np
import pytest
from support import TESTS, assert_identical, assert_stored_rows_are_whole, files_in, toy, train_here

import dreamer
from dreamer import launch
from dreamer.cli.training import load_config
from dreamer.errors import DreamerError
from dreamer.runs import checkpoints
from dreamer.runs.metrics import read_metrics
from dreamer.signals import StopSignal

INLINE = (*toy("Counter"), "collector=inline")


def resume(run_dir, *overrides):
    launch.train(
        load_config([f"run_dir={run_dir}", "threads=1", *overrides]), StopSignal(), time.monotonic()
    )
    return read_metrics(run_dir)


@pytest.fixture(scope="module")
def twice_saved(tmp_path_factory):
    """Checkpoints 1 and 2, at about 200 and 400 frames."""
    run_dir = tmp_path_factory.mktemp("twice_saved")
    train_here(run_dir, *INLINE, "frames=200")
    resume(run_dir, "frames=400")
    return run_dir


@pytest.fixture
def run_dir(twice_saved, tmp_path):
    return shutil.copytree(twice_saved, tmp_path / "run")


def test_raising_frames_continues_one_run_with_its_stored_settings(run_dir):
    before, identity = read_metrics(run_dir), (run_dir / "run.json").read_text()
    rows = resume(run_dir, "frames=800", "replay.storage=disk")
    assert rows[: len(before)] == before
    for key in ("frames", "updates", "seconds"):
        assert [row[key] for row in rows] == sorted(row[key] for row in rows)
    assert rows[-1]["frames"] >= 800
    assert rows[-1]["updates"] == rows[-1]["steps"] // 16
    assert rows[-1]["replay/rows"] == assert_stored_rows_are_whole(run_dir) > 800
    assert [path.name for path in sorted(run_dir.glob("checkpoints/*"))] == ["00000002", "00000003"]
    assert (run_dir / "run.json").read_text() == identity


def test_resuming_a_finished_run_restores_and_saves_the_same_state(run_dir):
    before = checkpoints.load_newest(run_dir)
    resume(run_dir)
    after = checkpoints.load_newest(run_dir)
    assert_identical(after.tensors(), before.tensors())
    for content in (after.content, before.content):
        del content["counters"]["seconds"], content["config"]["run_dir"]  # The fixture is a copy.
    assert after.content == before.content


@pytest.mark.parametrize(
    ("change", "difference"),
    [
        ("model.rssm.recurrent=24", "model.rssm.recurrent 16 -> 24"),
        ("env=walker", "env.suite gym -> dmc"),
        ("recipe=v3", "recipe fast -> v3"),
        ("collector.envs=2", "collector.envs 4 -> 2"),
        ("replay.capacity=100", "the stored rows need"),
    ],
)
def test_a_change_that_cannot_fit_is_refused_with_the_difference(run_dir, change, difference):
    before = files_in(run_dir)
    with pytest.raises(DreamerError, match=difference):
        resume(run_dir, change)
    assert files_in(run_dir) == before


def truncate(data):
    return data[: len(data) // 2]


def flip_a_bit(data):
    return data[:-9] + bytes([data[-9] ^ 1]) + data[-8:]


@pytest.mark.parametrize("damage", [truncate, flip_a_bit])
@pytest.mark.parametrize("part", ["manifest.json", "learner.safetensors", "rows", "latents"])
def test_a_damaged_checkpoint_falls_back_loudly(run_dir, part, damage, caplog):
    newest = checkpoints.load_newest(run_dir)
    entry = newest.content["replay"][0]
    path = run_dir / "replay" / entry[part][-1]["file"] if part in entry else newest.path / part
    path.write_bytes(damage(path.read_bytes()))
    frames = [row["frames"] for row in resume(run_dir)]
    assert "Falling back to checkpoint 00000001" in caplog.text
    assert frames == sorted(frames)
    assert (
        json.loads((run_dir / "metrics.abandoned.jsonl").read_text().splitlines()[-1])["frames"]
        >= 400
    )
    assert [path.name for path in sorted(run_dir.glob("checkpoints/*"))] == [
        "00000001",
        "00000002.damaged",
        "00000003",
    ]
    assert_stored_rows_are_whole(run_dir)


def test_with_no_sound_checkpoint_the_run_is_refused_untouched(run_dir):
    for path in run_dir.glob("checkpoints/*/learner.safetensors"):
        path.write_bytes(flip_a_bit(path.read_bytes()))
    before = files_in(run_dir)
    with pytest.raises(DreamerError, match="No sound checkpoint"):
        resume(run_dir, "frames=900")
    assert files_in(run_dir) == before


def test_before_its_first_checkpoint_a_run_can_become_another(run_dir):
    shutil.rmtree(run_dir / "checkpoints")
    assert load_config([f"run_dir={run_dir}"]).env.suite == "gym"
    assert load_config([f"run_dir={run_dir}", "recipe=v3"]).model.rssm.cell == "block"


def test_a_later_format_is_refused(run_dir, monkeypatch):
    monkeypatch.setattr(checkpoints, "FORMAT", 0)
    with pytest.raises(DreamerError, match="Upgrade"):
        resume(run_dir)


def test_a_directory_that_is_not_a_run_is_refused_untouched(tmp_path):
    (tmp_path / "config.yaml").write_text("mine: 1")
    with pytest.raises(DreamerError, match="not a dreamer run"):
        train_here(tmp_path, *INLINE)
    assert files_in(tmp_path) == {"config.yaml": b"mine: 1"}


def test_a_run_stored_in_format_1_opens_whole(tmp_path):
    """Never regenerate this fixture: add another when the format changes."""
    run_dir = shutil.copytree(TESTS / "runs/format_1", tmp_path / "run")
    expected = json.loads((TESTS / "runs/format_1_actions.json").read_text())
    policy = dreamer.load_policy(run_dir)
    assert [policy(np.float32([5, step, 0.5])).item() for step in range(3)] == pytest.approx(
        expected, abs=1e-5
    )
    stored, before = assert_stored_rows_are_whole(run_dir), read_metrics(run_dir)
    rows = resume(run_dir, "frames=300")
    assert rows[: len(before)] == before
    assert rows[-1]["updates"] > before[-1]["updates"]
    assert assert_stored_rows_are_whole(run_dir) > stored
