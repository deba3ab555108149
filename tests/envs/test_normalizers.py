"""Gymnasium's NormalizeObservation and NormalizeReward, whose statistics live in one instance."""

import json

import numpy as np
import pytest
import wrapped_envs
from logs import columns
from support import resume, run_main, small_config, train_here, values

import dreamer
from dreamer import evaluate, export
from dreamer.envs.opening import make_environment
from dreamer.errors import DreamerError

FAR, BATCH = "env.factory=wrapped_envs:far", "env.factory=wrapped_envs:far_batch"
WITHIN = "env.factory=wrapped_envs:far_normalised"
SHORT = ("collector=inline", "frames=40")
STEPS = np.arange(1, 4)


def wrapped(*names):
    return f"env.wrappers=[{','.join(f'wrapped_envs:{name}' for name in names)}]"


def play(*overrides):
    """The observations and the rewards of three steps."""
    env = make_environment(small_config(*overrides).env, 0)
    env.reset()
    steps = [env.step(np.zeros(1, np.float32)) for _ in STEPS]
    env.close()
    return np.array([[step.observation[0], step.reward] for step in steps]).T


@pytest.mark.parametrize(
    ("overrides", "factor"),
    [
        ([FAR, wrapped("normalised")], 1),
        ([WITHIN], 1),
        ([WITHIN, wrapped("halved", "normalised")], 0.5),
        (["env.factory=wrapped_envs:Holder"], 1),
        ([BATCH, wrapped("normalised")], 1),
        ([BATCH, "env.kwargs.each=true"], 1),
    ],
)
def test_values_keep_their_own_units_wherever_the_wrappers_sit(overrides, factor):
    expected = factor * np.array([5000 + 1000 * STEPS, 100 * STEPS])
    np.testing.assert_equal(play(*overrides), expected)


def test_frozen_statistics_are_the_users_own():
    np.testing.assert_allclose(play(FAR, wrapped("frozen"))[0], STEPS)


def test_a_picture_keeps_its_bounds():
    pytest.importorskip("ale_py")
    config = small_config("env=atari", "env.wrappers=[gymnasium.wrappers:NormalizeObservation]")
    (field,) = make_environment(config.env, 0).spaces.observations
    assert (field.dtype, field.scale) == ("uint8", ((0,), (255,)))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ([WITHIN, wrapped("squashed")], "TransformObservation squashes.*Remove both"),
        ([BATCH, "env.kwargs.each=true", "env.kwargs.kind=AsyncVectorEnv"], "Remove them"),
    ],
)
def test_what_cannot_be_switched_off_is_refused(overrides, message):
    with pytest.raises(DreamerError, match=message):
        play(*overrides)


def test_a_run_that_began_with_them_keeps_them(tmp_path, caplog):
    theirs = wrapped_envs.far_normalised()
    theirs.reset()
    steps = [theirs.step(np.zeros(1, np.float32)) for _ in STEPS]
    expected = np.array([[observation[0], reward] for observation, reward, *_ in steps]).T
    np.testing.assert_equal(play(WITHIN, "env.keep_normalizers=true"), expected)
    assert "statistics of its own" in caplog.text
    train_here(tmp_path, WITHIN, *SHORT, "env.keep_normalizers=true", "env.instances=many")
    with pytest.raises(DreamerError, match="NormalizeObservation and NormalizeReward left on"):
        columns(tmp_path, WITHIN)


def test_training_resume_evaluation_and_the_policy_see_the_same(tmp_path, caplog):
    train_here(tmp_path, WITHIN, *SHORT, "eval.episodes=1")
    assert "NormalizeObservation is switched off" in caplog.text
    rows = resume(tmp_path, "frames=120")
    assert set(values(rows, "episode/return") + values(rows, "eval/return")) == {1000}
    assert set(columns(tmp_path, WITHIN)["vector"].ravel()) == {5000, 6000, 7000, 8000, 9000}
    printed = run_main(evaluate, f"run_dir={tmp_path}", "episodes=1", "video=false")
    assert json.loads(printed)["returns"] == [1000]

    policy = dreamer.load_policy(tmp_path)
    assert caplog.text.count(".adapt(env)") == 1
    observation = policy.adapt(wrapped_envs.far_normalised()).reset()[0]
    assert observation == 5000

    runtime = pytest.importorskip("onnxruntime")
    run_main(export, f"run_dir={tmp_path}")
    assert caplog.text.count(".adapt(env)") == 2
    session = runtime.InferenceSession(tmp_path / "policy.onnx")
    assert "NormalizeObservation switched off" in session.get_modelmeta().description
    state = np.zeros((1, session.get_inputs()[-1].shape[1]), np.float32)
    action, _ = session.run(None, {"observation": np.float32([observation]), "state": state})
    np.testing.assert_allclose(action[0], policy(observation), atol=1e-5)
