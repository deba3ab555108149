"""A run deletes or overwrites only what is its own, and only when it has something better."""

import json
import os
import shutil
import subprocess
import sys

import pytest
from support import SMALL, assert_stored_rows_are_whole, files_in, run_main, toy, train_here
from toy_envs import Counter

import dreamer
from dreamer import evaluate
from dreamer.errors import DreamerError
from dreamer.runs.checkpoints import load_newest
from dreamer.training.snapshots import Snapshots

QUICK = SMALL | {"frames": 96, "compile": False, "eval.episodes": 1, "env.instances": "many"}
COUNTER = "toy_envs:Counter-v0"
pytestmark = pytest.mark.usefixtures("probing_here")


def fit(run_dir, env=COUNTER, on_metrics=None, **changes):
    return dreamer.fit(env, run_dir, settings=QUICK | changes, on_metrics=on_metrics)


def once(action):
    """An `on_metrics` that acts at the first row."""
    pending = [action]
    return lambda _: pending and pending.pop()() and None


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    return fit(tmp_path_factory.mktemp("finished")).path


@pytest.fixture
def run_dir(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "run")


@pytest.mark.parametrize(
    "removed", ["checkpoints", "checkpoints/*", "checkpoints replay", "checkpoints best"]
)
def test_what_is_left_of_a_run_is_not_trained_over(run_dir, removed):
    for pattern in removed.split():
        for path in run_dir.glob(pattern):
            shutil.rmtree(path)
    before = files_in(run_dir)
    with pytest.raises(DreamerError, match="no checkpoint to resume from"):
        fit(run_dir)
    assert files_in(run_dir) == before


def test_a_start_that_never_saved_can_be_repeated_and_its_best_is_set_aside(tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(DreamerError, match="not saved"):
        patch.setattr(Snapshots, "_commit", lambda *_: "The disk is full.")
        fit(tmp_path)
    best = files_in(tmp_path / "best")
    fit(tmp_path, recipe="v1")
    assert files_in(tmp_path / "superseded/1/best") == best != {}
    assert load_newest(tmp_path / "superseded/1", "best").config.recipe == "fast"
    assert load_newest(tmp_path, "best").config.recipe == "v1"


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere the saves fail until it is back")
def test_a_run_follows_its_folder_and_leaves_the_next_one_of_that_name_alone(run_dir, tmp_path):
    old, new, others = tmp_path / "old", tmp_path / "new", files_in(run_dir)
    move = once(lambda: old.rename(new) and run_dir.rename(old))
    reports = {"log.report_every_frames": 400, "checkpoint.every_seconds": 0.01}
    run = fit(old, on_metrics=move, frames=400, **reports, **{"env.kwargs.length": 30})
    assert files_in(old) == others
    assert run.path == new
    assert load_newest(new, "best").content["counters"]["frames"] >= 400
    assert assert_stored_rows_are_whole(new) > 400


def test_an_emptied_folder_is_still_locked(tmp_path):
    def start_another():
        subprocess.run("rm -r ./*", shell=True, cwd=tmp_path, check=True)
        with pytest.raises(DreamerError, match="Another trainer"):
            train_here(tmp_path, *toy("Counter"), "collector=inline")

    assert load_newest(fit(tmp_path, on_metrics=once(start_another)).path)


@pytest.mark.parametrize(
    "name",
    [
        "replay",
        "checkpoints",
        "best",
        "superseded",
        "code",
        "videos",
        "profile",
        "run.lock",
        "metrics.jsonl",
        "metrics.abandoned.jsonl",
    ],
)
def test_a_link_that_training_would_follow_is_refused(run_dir, tmp_path, name):
    if (run_dir / name).exists():
        (run_dir / name).rename(tmp_path / "shared")
    (run_dir / name).symlink_to(tmp_path / "shared")
    before = files_in(tmp_path)
    with pytest.raises(DreamerError, match=f"{name} is a link"):
        fit(run_dir, frames=200)
    assert files_in(tmp_path) == before


def test_a_link_that_appears_in_training_is_not_followed(run_dir, tmp_path):
    def link():
        (run_dir / "replay").rename(tmp_path / "shared")
        (run_dir / "replay").symlink_to(tmp_path / "shared")

    before = files_in(run_dir / "replay")
    with pytest.raises(DreamerError, match=f"through a link: {run_dir}/replay"):
        fit(run_dir, on_metrics=once(link), frames=200)
    assert files_in(tmp_path / "shared") == before


@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_a_link_in_the_place_of_a_file_is_replaced(run_dir, tmp_path, link):
    (theirs := tmp_path / "theirs").write_text("precious")
    (run_dir / "profile").mkdir()
    pictures = [f"videos/open_loop_{frames:09d}.png" for frames in range(384, 420)]
    partials = [f"{name}.partial.png" for name in pictures]
    for name in ("config.yaml.partial", "profile/learner.json", *pictures, *partials):
        link(theirs, run_dir / name)
    profile = {"profile.enabled": True, "profile.warmup": 0, "profile.steps": 1}
    fit(run_dir, frames=384, **profile, **{"log.report_every_frames": 1000})
    assert theirs.read_text() == "precious"
    assert any((run_dir / name).read_bytes().startswith(b"\x89PNG") for name in pictures)
    assert json.loads((run_dir / "profile/learner.json").read_text())


def test_a_copy_made_of_hard_links_leaves_the_original_alone(run_dir, tmp_path):
    before = files_in(run_dir)
    fit(shutil.copytree(run_dir, tmp_path / "twin", copy_function=os.link), frames=200)
    assert files_in(run_dir) == before


def test_the_users_files_in_a_runs_folders_stay(run_dir, tmp_path):
    (archive := tmp_path / "archive").mkdir()
    oldest = min(run_dir.glob("checkpoints/*"))
    oldest.symlink_to(oldest.rename(archive / oldest.name))
    archived = files_in(archive)
    places = ["replay/my_model.safetensors", "checkpoints/2024/a", "checkpoints/mine.partial/a"]
    places += [load_newest(run_dir, each).path / "policy.onnx" for each in ("latest", "best")]
    for place in places:
        (run_dir / place).parent.mkdir(exist_ok=True)
        (run_dir / place).write_text("precious")
    fit(run_dir, frames=200)
    assert not os.path.lexists(oldest)
    assert list(files_in(run_dir).values()).count(b"precious") == len(places)
    assert files_in(archive) == archived


def paying(reward, steps_that_work=None):
    """A class that has to be pickled, whose episodes return ten times `reward`."""

    class Paying(Counter):
        steps = 0

        def step(self, action):
            self.steps += 1
            if steps_that_work and self.steps > steps_that_work:
                raise ZeroDivisionError("the planted fault")
            observation, _, *rest = super().step(action)
            return observation, reward, *rest

    return lambda: Paying(length=10)


def score(run_dir, checkpoint="latest"):
    words = (f"run_dir={run_dir}", f"checkpoint={checkpoint}", "episodes=3", "video=false")
    return json.loads(run_main(evaluate, *words))["return_mean"]


def test_each_checkpoint_keeps_the_environment_that_it_was_trained_in(tmp_path):
    fit(tmp_path, paying(2.0))
    fit(tmp_path, paying(1.0))  # With nothing left to train.
    assert (score(tmp_path), score(tmp_path, "best")) == (20, 20)
    with pytest.raises(DreamerError, match="planted"):
        fit(tmp_path, paying(1.0, steps_that_work=15), frames=1000)
    assert load_newest(tmp_path).content["counters"]["frames"] > 96
    assert score(tmp_path) == 20
    fit(tmp_path, paying(1.0), frames=1000, train_ratio=0, **{"eval.episodes": 0})
    assert (score(tmp_path), score(tmp_path, "best")) == (10, 20)
    shutil.rmtree(load_newest(tmp_path).path)
    assert score(tmp_path) == 20
