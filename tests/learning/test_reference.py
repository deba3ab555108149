"""The product's own agent and learner against the authors' DreamerV3: see tests/reference."""

import numpy as np
import pytest
import torch
from support import CHOICE, CPU, IMAGE, STATE_SPACES, TESTS

from dreamer.learning.agent import Agent
from dreamer.learning.learner import Learner
from dreamer.learning.objective import Noise
from dreamer.spaces import Field, Spaces
from dreamer.system.devices import Placement
from dreamer.training.run_settings import load_config

SIZES = [
    *(
        f"model.{part}.width=8"
        for part in ("rssm", "vector", "reward", "continuation", "critic", "actor")
    ),
    *("model.rssm.recurrent=32", "model.rssm.variables=6", "model.image.channels=2"),
    *("learner.batch_size=2", "learner.length=6", "learner.horizon=4"),
    *("learner.optimiser.model_lr=1e-3", "learner.optimiser.warmup=0"),
]
CASES = {"v3_vector_continuous": STATE_SPACES, "v3_image_discrete": Spaces((IMAGE,), (CHOICE,))}
LOSSES = {
    "rew": "reward", "con": "continuation", "dyn": "dynamics", "rep": "representation",
    "policy": "actor", "value": "critic", "repval": "replay_value",
    "vector": "vector", "image": "image",
}  # fmt: skip


def module_names():
    """Their modules' names, and ours."""
    names = {
        "dyn/dynhid0": "rssm.cell.hidden", "dyn/dynhid0norm": "rssm.cell.activation.norm",
        "dyn/dyngru": "rssm.cell.gates", "dyn/obslogit": "rssm.posterior.1",
        "dyn/priorlogit": "rssm.prior.1", "con/head/logit": "continuation.1",
        "rew/head/logits": "reward.1", "val/head/logits": "critic.1",
        "slowval/head/logits": "slow_critic.1", "pol/head/action/mean": "actor.mean",
        "pol/head/action/stddev": "actor.deviation", "pol/head/action/logits": "actor.choices.0",
        "dec/vec/vector/pred": "decoder.vector.0", "dec/sp0": "decoder.image.from_h",
        "dec/sp2": "decoder.image.from_z.1", "dec/spnorm": "decoder.image.stages.0.norm",
        "dec/imgout": "decoder.image.stages.11",
    }  # fmt: skip

    def layer(theirs, ours, position=0, norm_after=1, norm=None):
        names[theirs] = f"{ours}.{position}"
        names[norm or f"{theirs}norm"] = f"{ours}.{position + norm_after}.norm"

    layer("dyn/obs0", "rssm.posterior.0")
    layer("dec/sp1", "decoder.image.from_z.0")
    trunks = {
        "rew": "reward.0",
        "con": "continuation.0",
        "val": "critic.0",
        "slowval": "slow_critic.0",
        "pol": "actor.trunk",
        "dec": "decoder.trunk",
    }
    for i in range(4):
        layer(f"enc/cnn{i}", "encoder.image", 3 * i, norm_after=2)
        layer(f"enc/mlp{i}", "encoder.vector", 2 * i)
        layer(f"dyn/prior{i}", "rssm.prior.0", 2 * i)
        layer(f"dec/conv{i}", "decoder.image.stages", 8 - 3 * i)
        for theirs, ours in trunks.items():
            layer(f"{theirs}/mlp/linear{i}", ours, 2 * i, norm=f"{theirs}/mlp/norm{i}")
    for i, source in enumerate(("h", "z", "action")):
        layer(f"dyn/dynin{i}", f"rssm.cell.from_{source}")
    return {theirs: in_agent(ours) for theirs, ours in names.items()}


def in_agent(name):
    part, _, rest = name.partition(".")
    if part in ("reward", "continuation"):
        return f"world.{part}_head.{rest}"
    return f"world.{name}" if part in ("encoder", "rssm", "decoder") else name


def translated(data, prefix):
    """The parameters under `prefix`, with our names and layouts."""
    names, tensors = module_names(), {}
    for key in (key for key in data if key.startswith(prefix)):
        module, _, kind = key.removeprefix(prefix).rpartition("/")
        value = torch.tensor(data[key])
        if kind == "kernel":
            if module == "dec/mlp/linear0":  # It reads (z, h); ours reads (h, z).
                value = value.roll(32, 0)
            value = value.permute({2: (1, 0), 3: (1, 0, 2), 4: (3, 0, 1, 2)}[value.ndim])
        tensors[
            f"{names[module]}.{ {'kernel': 'weight', 'scale': 'gain', 'bias': 'bias'}[kind] }"
        ] = value
    return tensors


@pytest.fixture(params=CASES)
def case(request):
    data, spaces = np.load(TESTS / "reference" / f"{request.param}.npz"), CASES[request.param]
    config = load_config(["recipe=v3", *SIZES])
    learner = Learner(config.model, config.learner, spaces, Placement(CPU))
    weights = translated(data, "weights/")
    assert weights.keys() == dict(learner.agent.named_parameters()).keys()
    learner.agent.load_state_dict(
        weights | {"return_range": torch.tensor(data["return_scale/before"])}, strict=False
    )

    batch = {key[6:]: torch.tensor(data[key]) for key in data if key.startswith("batch/")}
    batch["h"], batch["z"] = (
        batch.pop("context_h")[:, None],
        batch.pop("context_z").argmax(-1)[:, None],
    )
    noise = Noise(*map(torch.zeros_like, learner.noise(0)))
    if spaces.action_classes:
        batch["action"] = torch.eye(3)[batch["action"]]
    else:
        noise.action[:] = torch.tensor([0.5, -1.5, 1.0])
    return data, learner, batch, noise


def assert_matches(actual, expected, name):
    expected = torch.as_tensor(expected, dtype=torch.float32)
    tolerance = 1e-4 * expected.abs().max().item()
    torch.testing.assert_close(
        actual, expected, rtol=0, atol=tolerance, msg=lambda m: f"{name}: {m}"
    )


def test_every_loss_and_output(case):
    data, learner, batch, noise = case
    outcome = learner.backward(batch, noise)
    expected = {LOSSES[k[5:]]: data[k] for k in data if k.startswith("loss/") and k != "loss/total"}
    assert outcome.losses.keys() == expected.keys()
    for name, loss in outcome.losses.items():
        assert_matches(loss.T, expected[name], name)
    assert_matches(outcome.total, data["loss/total"], "total")
    assert_matches(outcome.latents["h"], data["out/h"], "h")
    assert outcome.latents["z"].tolist() == data["out/z"].argmax(-1).tolist()
    assert_matches(outcome.statistics["return_range"], data["return_scale/after"], "return range")
    assert_matches(outcome.metrics["critic/imagined_return"], data["out/mean_return"], "return")


def test_every_gradient(case):
    data, learner, batch, noise = case
    learner.backward(batch, noise)
    names = {parameter: name for name, parameter in learner.agent.named_parameters()}
    expected = translated(data, "grad/")
    for optimiser in learner.optimisers.values():
        for parameter, gradient in zip(optimiser.parameters, optimiser.gradients, strict=True):
            assert_matches(gradient, expected.pop(names[parameter]), names[parameter])
    assert not expected


def test_weights_after_three_updates(case):
    data, learner, batch, noise = case
    for _ in range(3):
        learner.update(batch, noise)
    gradients, ours = translated(data, "grad/"), learner.agent.state_dict()
    for name, expected in translated(data, "after_3_updates/").items():
        comparable = gradients[name.removeprefix("slow_")].abs() > 1e-6
        torch.testing.assert_close(ours[name][comparable], expected[comparable], rtol=0, atol=1e-5)


def test_parameter_counts_at_size_1m():
    spaces = Spaces(
        (Field((), "vector", (24,), "float32"),), (Field((), "vector", (6,), "float32"),)
    )
    config = load_config(["recipe=v3", "size=1m"])
    agent = Agent(config.model, config.learner, spaces, CPU)
    parts = dict(agent.world.named_children(), actor=agent.actor, critic=agent.critic)
    counts = {
        name.removesuffix("_head"): sum(p.numel() for p in part.parameters())
        for name, part in parts.items()
    }
    assert counts == {
        "rssm": 364_416, "critic": 66_111, "reward": 57_663, "decoder": 51_096, "actor": 50_316,
        "continuation": 41_153, "encoder": 10_112,
    }  # fmt: skip
    assert sum(p.numel() for p in agent.parameters() if p.requires_grad) == 640_867
