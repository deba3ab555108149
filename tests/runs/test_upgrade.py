"""Runs and recipe files of earlier versions. stored/record.py says how they were made."""

import dataclasses
import json
import shutil
import sys
import tarfile

import numpy as np
import onnxruntime
import pytest
from runs.stored.record import next_update, observations, predicted_rewards, stored_rows
from support import CPU, TESTS, assert_stored_rows_are_whole, resume, run_main, values

import dreamer
from dreamer import evaluate, export
from dreamer.errors import DreamerError
from dreamer.learning.learner import Learner
from dreamer.maths.reward_scale import RewardScale
from dreamer.plots.curves import run_curves
from dreamer.runs.checkpoints import load_newest
from dreamer.runs.metrics import read_metrics
from dreamer.settings import upgrade
from dreamer.system.devices import Placement
from dreamer.training.run_settings import load_config

STORED = TESTS / "runs/stored"
RELEASED = [f"c3d9020-{name}" for name in ("fast_state", "fast_pixels", "v3", "v1")]
FORMAT_2 = [f"1771f37-{name}" for name in ("best", "fast_pixels", "v3", "v1", "logged", "passed")]
FORMAT_2 += ["1771f37-edges"]
EVERY = pytest.mark.parametrize(
    "stored", [*RELEASED, "6460e23-fast_state", *FORMAT_2], indirect=True
)


@pytest.fixture
def stored(request, tmp_path):
    with tarfile.open(STORED / f"{request.param}.tar.xz") as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)  # From Python 3.11.4.
        archive.extractall(tmp_path / "run")
    later = {"rewards": json.loads((STORED / "rewards.json").read_text()).get(request.param)}
    return tmp_path / "run", later | json.loads((tmp_path / "run/expected.json").read_text())


def with_the_old_reward_unit(monkeypatch):
    """Up to format 2, it was a running root mean square. Nothing else in an update has changed."""

    def updated(scale, reward, is_first, is_terminal, rate, centred, sparse):
        square = scale.spread.square().lerp(reward.square().mean(), 1 / (scale.batches + 1))
        return scale._replace(spread=square.sqrt())

    monkeypatch.setattr(RewardScale, "updated", updated)


def needs_its_environment(run_dir, expected):
    if (run_dir / "code").exists() and expected["python"] != list(sys.version_info[:2]):
        pytest.skip("its environment was pickled by another version of Python")


@EVERY
def test_a_stored_run_acts_predicts_evaluates_and_learns_as_it_did(stored, monkeypatch):
    run_dir, expected = stored
    saved, policy = load_newest(run_dir), dreamer.load_policy(run_dir)
    actions = [policy(seen) for seen in observations(saved.content["spaces"])]
    np.testing.assert_allclose(actions, expected["actions"], atol=1e-5)
    np.testing.assert_allclose(predicted_rewards(run_dir), expected["rewards"], 1e-3, 1e-5)
    assert bool(saved.config.replay.lone_reward) == saved.config.learner.scale_rewards
    with_the_old_reward_unit(monkeypatch)
    learner = Learner(saved.config.model, saved.config.learner, saved.spaces, Placement(CPU))
    learner.load_state_dict(saved.tensors())
    moved = next_update(learner, stored_rows(run_dir))
    # A young two-hot head multiplies rounding errors by bins of up to 5e8, and CPUs round apart.
    tolerance = 0.2 if saved.config.model.critic.output == "twohot" else 0.02
    assert moved == pytest.approx(expected["next_update"], rel=tolerance, abs=1e-6)
    assert sum(moved) == pytest.approx(sum(expected["next_update"]), rel=0.02)
    needs_its_environment(run_dir, expected)
    episodes = f"episodes={len(expected['returns'])}"
    played = run_main(evaluate, f"run_dir={run_dir}", episodes, "video=false", "trust=true")
    assert json.loads(played)["returns"] == pytest.approx(expected["returns"], rel=1e-4)


@pytest.mark.parametrize("stored", ["1771f37-best"], indirect=True)
def test_a_stored_best_checkpoint_acts_as_it_did(stored):
    run_dir, expected = stored
    policy = dreamer.load_policy(run_dir, "best")
    actions = [policy(seen) for seen in observations(load_newest(run_dir).content["spaces"])]
    np.testing.assert_allclose(actions, expected["best_actions"], atol=1e-5)
    assert expected["best_actions"] != expected["actions"]


@pytest.mark.parametrize("stored", ["1771f37-passed"], indirect=True)
def test_a_stored_pickle_needs_trust(stored, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    with pytest.raises(DreamerError, match="trust=true"):
        run_main(evaluate, f"run_dir={stored[0]}")


@EVERY
def test_a_stored_run_resumes_under_the_command_that_began_it(stored, caplog):
    caplog.set_level("INFO")
    run_dir, expected = stored
    needs_its_environment(run_dir, expected)
    before, frames = read_metrics(run_dir), load_newest(run_dir).config.frames
    longer = (f"frames={2 * frames}", "data.clone_updates=5", "trust=true")
    kept = [x for x in expected["overrides"] if x.split("=")[0] not in upgrade.REMOVED_SETTINGS]
    rows = resume(run_dir, *kept, *longer)
    assert rows[: len(before)] == before
    assert rows[-1]["updates"] > before[-1]["updates"]
    assert values(rows, "replay/rows")[-1] > values(before, "replay/rows")[-1] + frames / 4
    said = caplog.text.count("corrected rules")
    assert said == (load_newest(run_dir).config.recipe == "fast")


@pytest.mark.parametrize("stored", RELEASED, indirect=True)
def test_a_stored_run_exports_the_actions_it_had(stored):
    run_dir, expected = stored
    run_main(export, f"run_dir={run_dir}")
    session, actions = onnxruntime.InferenceSession(run_dir / "policy.onnx"), []
    state = np.zeros((1, session.get_inputs()[-1].shape[1]), np.float32)
    for seen in observations(load_newest(run_dir).content["spaces"]):
        ports = {f"observation.{k}": v for k, v in seen.items()} if isinstance(seen, dict) else None
        inputs = {port: value[None] for port, value in (ports or {"observation": seen}).items()}
        action, state = session.run(None, inputs | {"state": state})
        actions.append(action[0])
    np.testing.assert_allclose(actions, expected["actions"], atol=1e-4)


@pytest.mark.parametrize("stored", RELEASED, indirect=True)
def test_a_copy_of_a_released_recipe_file_keeps_its_values_and_gains_todays_defaults(stored):
    run_dir, expected = stored
    then, now = load_newest(run_dir).config, load_config(expected["overrides"], [str(STORED)])
    assert now.model.rssm.history == load_config().model.rssm.history != then.model.rssm.history
    assert now.model.rssm == dataclasses.replace(then.model.rssm, history=now.model.rssm.history)
    assert now.train_ratio == then.train_ratio
    assert run_curves([run_dir], "frames", "loss/total")


def test_a_copy_of_v3_takes_the_sizes_that_the_default_recipe_lacks():
    assert load_config(["recipe=v3", "size=200m"], [str(STORED)]).model.rssm.recurrent == 8192


@pytest.mark.parametrize("stored", RELEASED[:1], indirect=True)
def test_a_later_key_gets_the_old_behaviour_and_not_its_default(stored):
    assert load_config().env.action_mask == "auto"
    assert load_newest(stored[0]).config.env.action_mask is None
    assert load_config([f"run_dir={stored[0]}", "trust=true"]).env.action_mask is None


def test_upgrading_renames_tensors_and_leaves_the_present_alone(monkeypatch):
    monkeypatch.setattr(upgrade, "RENAMED_TENSORS", {"a.b.": "a.c.b."})
    monkeypatch.setattr(upgrade, "ADDED_TENSORS", {"new": 3, "a.bb.w": 0})
    config = dataclasses.asdict(load_config())
    today = upgrade.upgrade({"config": config, "tensors": {"a.b.w": 1, "a.bb.w": 2}})
    assert today == {"config": config, "tensors": {"a.c.b.w": 1, "a.bb.w": 2, "new": 3}}
    assert upgrade.upgrade(today) == today


def test_the_oldest_stored_run_keeps_every_row_and_is_told_of_the_new_rules_once(tmp_path, caplog):
    caplog.set_level("INFO")
    run_dir = shutil.copytree(STORED / "format_1", tmp_path / "run")
    expected = json.loads((STORED / "format_1_actions.json").read_text())
    policy = dreamer.load_policy(run_dir)
    actions = [policy(np.float32([5, step, 0.5])).item() for step in range(3)]
    assert actions == pytest.approx(expected, abs=1e-5)
    held = assert_stored_rows_are_whole(run_dir)
    resume(run_dir, "frames=300", "trust=true")
    assert assert_stored_rows_are_whole(run_dir) > held
    resume(run_dir, "frames=320", "trust=true")
    assert [caplog.text.count(words) for words in ("Resuming at", "corrected rules")] == [2, 1]
