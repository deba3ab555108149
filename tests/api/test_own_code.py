"""The user's encoder and term from end to end, and runs that name a stranger's code."""

import shutil
import sys

import numpy as np
import onnxruntime
import own_parts
import pytest
import torch
from own_envs import Reporting
from support import SMALL, TESTS, assert_identical, files_in, resume, run_main, values

import dreamer
from dreamer import diagnose, evaluate, export
from dreamer.errors import DreamerError
from dreamer.runs.checkpoints import load_newest
from dreamer.settings.trust import admit_code
from dreamer.training.run_settings import load_config

STEPS = np.float32([[5, 1, 0.5], [5, 2, -0.5], [5, 3, 0]])


def fit_own(run_dir, encoder, **more):
    class Term(own_parts.InverseDynamics):
        pass

    own = {"model.encoders.observation": encoder, "learner.terms.inverse.factory": Term}
    return dreamer.fit(Reporting, run_dir, settings=SMALL | own | more)


@pytest.fixture(scope="module")
def own(tmp_path_factory):
    """With workers and an evaluation in other processes, and a backbone that the caller holds."""
    pretrained = own_parts.awkward_encoder((3,))
    more = {"collector": "process", "eval.episodes": 1, "frames": 200}
    return fit_own(tmp_path_factory.mktemp("own"), lambda shape: pretrained, **more), pretrained


def encoder_of(run_dir):
    tensors = load_newest(run_dir).tensors().items()
    return {
        key.partition(".module.")[2]: t
        for key, t in tensors
        if ".encoder." in key and ".module." in key
    }


def test_own_parts_train_save_and_resume_from_the_run_alone(own, tmp_path):
    run, pretrained = own
    first, start = encoder_of(run.path), pretrained.state_dict()
    assert start["2.num_batches_tracked"] == 0, "the caller's module was trained"
    assert values(run.metrics(), "eval/return") == [10]
    copy = shutil.copytree(run.path, tmp_path / "run")
    rows = resume(copy, "frames=400", "collector=inline")
    assert values(rows, "loss/inverse")[-1] > 0
    second = encoder_of(copy)
    assert second["2.num_batches_tracked"] > first["2.num_batches_tracked"] > 0
    assert_identical([first["1.weight"], second["1.weight"]], [start["1.weight"]] * 2)
    for key in ("5.factor", "2.running_mean", "4.weight"):
        assert not torch.equal(start[key], first[key])
        assert not torch.equal(first[key], second[key])


def test_own_parts_act_without_dropout_and_export(own, tmp_path):
    run, _ = own
    policies = run.policy(), dreamer.load_policy(run.path)
    first, second = ([policy(step).item() for step in STEPS] for policy in policies)
    assert first == second
    run_main(export, f"run_dir={run.path}", f"out={tmp_path / 'own.onnx'}")
    session = onnxruntime.InferenceSession(tmp_path / "own.onnx")
    state = np.zeros((1, session.get_inputs()[-1].shape[1]), np.float32)
    for step, expected in zip(STEPS, first, strict=True):
        action, state = session.run(None, {"observation": step[None], "state": state})
        assert action.item() == pytest.approx(expected, rel=1e-3)
    model = run.world_model()
    assert model.imagine(model.observe(STEPS, STEPS[1:, 2:]), [[0]]).observations.shape == (1, 3)


def test_code_that_no_longer_fits_the_weights_is_refused_and_replaces_nothing(own, tmp_path):
    copy = shutil.copytree(own[0].path, tmp_path / "run")
    before = files_in(copy)
    with pytest.raises(DreamerError, match="Put your encoder or term back"):
        fit_own(copy, lambda shape: torch.nn.Linear(3, 18))
    assert files_in(copy) == before


OPENERS = {
    "policy": lambda path, trust: dreamer.load_policy(path, trust=trust),
    "best": lambda path, trust: dreamer.Run(path, trust=trust).policy("best"),
    "world": lambda path, trust: dreamer.load_world_model(path, trust=trust),
    "diagnose": lambda path, trust: run_main(
        diagnose, f"run_dir={path}", f"trust={trust}", "steps=20"
    ),
    "resume": lambda path, trust: load_config([f"run_dir={path}", f"trust={trust}"]),
    "evaluate": lambda path, trust: run_main(
        evaluate, f"run_dir={path}", f"trust={trust}", "video=false", "episodes=1"
    ),
}


@pytest.mark.parametrize("opener", OPENERS)
def test_another_users_run_is_opened_only_with_trust(own, opener, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    with monkeypatch.context() as patch:
        patch.setattr("pickle.loads", lambda _: pytest.fail("it was unpickled"))
        with pytest.raises(DreamerError, match=r"observation=passed:lambda.*trust=true"):
            OPENERS[opener](own[0].path, False)
    assert OPENERS[opener](own[0].path, True)


def test_a_run_cannot_vouch_for_itself_or_swap_its_code(own, tmp_path):
    copy = shutil.copytree(own[0].path, tmp_path / "run")
    config = (copy / "config.yaml").read_text().replace("trust: false", "trust: true")
    (copy / "config.yaml").write_text(config.replace("own_envs:Reporting", "own_envs:Corridor"))
    with pytest.raises(DreamerError, match=r"machine: env\.factory=own_envs:Corridor\. "):
        load_config([f"run_dir={copy}"])
    assert load_config([f"run_dir={copy}", "env.factory=own_envs:Corridor"])  # The user names it.
    (pickled,) = copy.glob("code/model*")
    pickled.write_bytes(pickled.read_bytes() + b".")
    with pytest.raises(DreamerError, match="trust=true"):
        run_main(export, f"run_dir={copy}")
    pickled.unlink()
    with pytest.raises(DreamerError, match="pass the object again"):
        dreamer.load_policy(copy)


def test_an_ids_module_is_code_like_any_other(tmp_path, monkeypatch):
    shutil.copy(TESTS / "toy_envs.py", tmp_path / "theirs.py")
    monkeypatch.syspath_prepend(tmp_path)
    settings = {"env": {"id": "theirs:Counter-v0", "kwargs": {}}}
    with pytest.raises(DreamerError, match=r"env\.id=theirs:Counter-v0.*trust=true"):
        admit_code(settings, tmp_path / "run", trust=False)
    assert "theirs" not in sys.modules
