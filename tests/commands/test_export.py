import sys

import numpy as np
import onnx
import pytest
import torch
from support import ROOT, awaken, make_learner, python, small_config, toy

import dreamer
from dreamer.api.policy import Policy
from dreamer.envs.codec import leaf
from dreamer.envs.opening import make_environment
from dreamer.errors import DreamerError, import_extra
from dreamer.export import export_onnx

REPLAY = """
import sys, numpy as np, onnxruntime
session = onnxruntime.InferenceSession(sys.argv[1] + "/policy.onnx")
data = dict(np.load(sys.argv[1] + "/steps.npz"))
*inputs, state = session.get_inputs()
state = np.zeros((1, state.shape[1]), np.float32)
for t in range(100):
    observation = {port.name: data[port.name][t : t + 1] for port in inputs}
    *actions, state = session.run(None, observation | {"state": state})
    for port, action in zip(session.get_outputs(), actions):
        expected = data[port.name]
        assert action.dtype == expected.dtype
        np.testing.assert_allclose(action[0], expected[t], rtol=1e-5, atol=1e-3 * np.ptp(expected))
assert not {"torch", "dreamer"} & sys.modules.keys()
"""


def make_policy(*overrides):
    env = make_environment(small_config(*overrides).env, 0)
    agent = awaken(make_learner(*overrides, spaces=env.spaces)).agent.requires_grad_(False)
    agent.world.encoder.moments[:2] += 0.5
    return env, agent, Policy(agent, env.spaces, 1)


@pytest.mark.parametrize(
    "overrides",
    [toy("Zoo"), (*toy("Zoo"), "recipe=v3", "env.image_size=[16,32]"), ("env=walker", "recipe=v1")],
)
def test_onnx_alone_gives_the_same_actions_for_100_steps(overrides, tmp_path):
    env, agent, policy = make_policy(*overrides)
    observation, steps = env.reset(), {}
    for _ in range(100):
        action = policy(observation)
        for prefix, value, fields in (
            ("observation", observation, env.spaces.observations),
            ("action", action, env.spaces.actions),
        ):
            for field in fields:
                steps.setdefault(".".join([prefix, *map(str, field.path)]), []).append(
                    leaf(value, field).astype(field.dtype)
                )
        observation = env.step(action).observation
    np.savez(tmp_path / "steps.npz", **steps)
    (tmp_path / "policy.onnx").write_bytes(model := export_onnx(agent, env.spaces, 1)[0])
    result = python("-c", REPLAY, tmp_path)
    assert result.returncode == 0, result.stderr
    assert str(ROOT).encode() not in model
    onnx.checker.check_model(proto := onnx.load_from_string(model))
    # The limits of onnxruntime 1.17.
    assert (proto.ir_version, [opset.version for opset in proto.opset_import]) == (9, [20])


def test_a_policy_is_recurrent_and_batches():
    *_, policy = make_policy(*toy("Counter"))
    steps = np.random.default_rng(0).normal(size=(2, 3)).astype(np.float32)
    first, second = policy(steps[0]), policy(steps[1])
    with pytest.raises(DreamerError, match="reset"):
        policy(steps)
    policy.reset()
    fresh = policy(steps[1])
    assert fresh.shape == (1,)
    assert fresh != pytest.approx(second, abs=1e-4)
    policy.reset()
    assert policy(steps[[0, 0]]) == pytest.approx(np.stack([first, first]), abs=1e-6)
    policy.reset([False, True])
    assert policy(steps[[1, 1]]) == pytest.approx(np.stack([second, fresh]), abs=1e-6)


def test_a_loaded_policy_takes_dm_control_observations_and_spares_the_seed(walker_run):
    before = torch.get_rng_state()
    policy = dreamer.load_policy(walker_run[0])
    assert torch.equal(torch.get_rng_state(), before)
    action = policy(make_environment(small_config("env=walker").env, 0).reset())
    assert (action.shape, action.dtype, policy.action_repeat) == ((6,), np.float64, 2)


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(DreamerError, match=r"onnxruntime is not installed.*\[export\]"):
        import_extra("onnxruntime", "export")
