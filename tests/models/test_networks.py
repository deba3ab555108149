import math

import pytest
import torch
from support import (
    CPU,
    IMAGE,
    RECIPES,
    STATE_SPACES,
    TORQUES,
    awaken,
    make_learner,
    random_batch,
    small_config,
)
from torch.testing import assert_close

from dreamer.collection.acting import Acting
from dreamer.learning.agent import Agent
from dreamer.models.images import DoublingConv
from dreamer.models.layers import BlockLinear, Conv, Linear, RMSNorm
from dreamer.models.rssm import State
from dreamer.spaces import Spaces
from dreamer.training.run_settings import load_config


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_reset_zeroes_state_and_action_of_its_own_row_only(recipe):
    agent = make_learner(f"recipe={recipe}").agent
    rssm, zero = agent.world.rssm, agent.world.rssm.initial(2)
    state, action = State(*(torch.randn_like(x) for x in zero)), torch.randn(2, 3)
    embedding, noise = torch.randn(2, agent.world.encoder.outputs), torch.randn_like(zero.z)
    neither = torch.tensor([False, False])
    mixed, _ = rssm.observe(state, action, embedding, torch.tensor([True, False]), noise)
    assert_close(
        mixed.features()[0],
        rssm.observe(zero, 0 * action, embedding, neither, noise)[0].features()[0],
    )
    assert_close(
        mixed.features()[1], rssm.observe(state, action, embedding, neither, noise)[0].features()[1]
    )


@pytest.mark.parametrize("recipe", RECIPES)
def test_acting_carries_the_state_that_the_learner_recomputes(recipe):
    """Catches acting without the observation, a dropped state, and an action fed a step early."""
    learner = awaken(make_learner(f"recipe={recipe}", "learner.context=state"))
    batch, acting, latent = (
        random_batch(learner),
        Acting(learner.agent, 4, 0),
        learner.agent.world.rssm.latent,
    )
    for t in range(learner.config.window):
        batch["action"][:, t] = acting(
            {"vector": batch["vector"][:, t]}, batch["is_first"][:, t], "mode"
        )
        batch["h"][:, t], batch["z"][:, t] = acting.belief.h, latent.pack(acting.belief.z)
        if "history" in batch:
            batch["history"][:, t] = acting.belief.history
    noise = learner.noise(0)
    latents = learner.objective(batch, noise._replace(posterior=0 * noise.posterior)).latents
    assert_close(latents, {"h": batch["h"][:, 1:], "z": batch["z"][:, 1:]})


def test_v3_initialisation():
    torch.manual_seed(0)
    whole = load_config(["recipe=v3", "size=1m"])
    config = whole.model
    agent = Agent(config, whole.learner, STATE_SPACES, CPU)
    features = torch.randn(500, 640)
    for head in (agent.world.reward_head, agent.critic, agent.slow_critic):
        assert (head.mean(head(features)) == 0).all()
    deviation = agent.actor.sample(features, torch.ones(500, 3)) - agent.actor.sample(
        features, torch.zeros(500, 3)
    )
    assert deviation.mean().item() == pytest.approx(0.893, abs=0.002)
    # A block-linear map's fan-in is its whole input.
    fan_ins = [
        (Linear(config.layer, 400, 200), 400),
        (BlockLinear(config.layer, 512, 512, 192), 512 + 8 * 192),
        (Conv(config.layer, 16, 64, 5), 400),
    ]
    for layer, fan_in in fan_ins:
        assert layer.weight.std().item() == pytest.approx(fan_in**-0.5, rel=0.02)
        assert layer.weight.abs().max() <= 2.0001 * 1.1368 / math.sqrt(fan_in)


def test_rms_norm_has_no_shift_and_does_not_centre():
    norm = RMSNorm(2)
    assert [name for name, _ in norm.named_parameters()] == ["gain"]
    assert norm(torch.tensor([3.0, 4.0])).tolist() == pytest.approx(
        [3 / 12.5001**0.5, 4 / 12.5001**0.5]
    )


def test_v1_has_the_published_layers():
    torch.manual_seed(0)
    config = load_config(["recipe=v1"])
    agent = Agent(config.model, config.learner, Spaces((IMAGE,), (TORQUES,)), CPU)

    def dense(*widths):
        return sum((a + 1) * b for a, b in zip(widths, widths[1:], strict=False))  # noqa: RUF007

    def conv(*layers):
        return sum((k * k * a + 1) * b for k, a, b in layers)

    parts = dict(agent.world.named_children(), actor=agent.actor, critic=agent.critic)
    counts = {name: sum(p.numel() for p in part.parameters()) for name, part in parts.items()}
    assert counts == {
        "encoder": conv((4, 3, 32), (4, 32, 64), (4, 64, 128), (4, 128, 256)),
        "decoder": dense(230, 1024) + conv((5, 1024, 128), (5, 128, 64), (6, 64, 32), (6, 32, 3)),
        "rssm": dense(33, 200) + 2 * dense(200, 600) + dense(200, 200, 60) + dense(1224, 200, 60),
        "reward_head": dense(230, 400, 400, 1),
        "critic": dense(230, 400, 400, 400, 1),
        "actor": dense(230, 400, 400, 400, 400, 6),
    }
    recurrent = agent.world.rssm.cell.from_h.weight
    assert_close(recurrent.T @ recurrent, torch.eye(200), atol=1e-5, rtol=0)
    assert agent.world.reward_head[0][2].weight.abs().max().item() == pytest.approx(
        math.sqrt(6 / 800), rel=1e-3
    )
    # With zero features the deviation is 5 + 1e-4.
    assert agent.actor.sample(torch.zeros(230), torch.full((3,), 0.1))[0].item() == pytest.approx(
        math.tanh(0.50001)
    )
    explored = agent.actor.explore(
        torch.tensor([0.0, 0, 1]).expand(10_000, 3), torch.Generator().manual_seed(0)
    )
    assert explored[:, 0].std().item() == pytest.approx(0.3, rel=0.03)
    assert explored.max() == 1


def test_v1_cell_is_a_standard_gru():
    cell = awaken(make_learner("recipe=v1")).agent.world.rssm.cell
    gru = torch.nn.GRUCell(16, 16)
    gru.weight_ih, gru.bias_ih, gru.weight_hh, gru.bias_hh = (
        *cell.from_input.parameters(),
        *cell.from_h.parameters(),
    )
    h, z, action = torch.randn(2, 16), torch.randn(2, 4), torch.randn(2, 3)
    assert_close(cell(h, z, action), gru(cell.input(torch.cat([z, action], -1)), h))


def test_the_likeliest_of_many_samples_is_near_the_mode():
    agent, observation = make_learner("recipe=v3").agent, {"vector": torch.randn(200, 5)}
    spread = {
        how: Acting(agent, 200, 0)(observation, torch.ones(200, dtype=torch.bool), how).std()
        for how in ("sample", "likeliest")
    }
    assert spread["likeliest"] < 0.3 * spread["sample"]


def test_latent_noise_scales_the_draw_of_z_only_while_collecting():
    observation, first = {"vector": torch.randn(6, 5)}, torch.ones(6, dtype=torch.bool)

    def z(share, behaviour):
        acting = Acting(make_learner(f"model.actor.latent_noise={share}").agent, 6, 0)
        acting(observation, first, behaviour)
        return acting.belief.z

    mean, drawn = z(1, "mode"), z(0, "sample")
    assert (drawn - mean).abs().mean() > 0.1
    assert_close(z(0, "explore"), mean)
    assert_close(z(0.25, "explore"), mean.lerp(drawn, 0.25))


@pytest.mark.parametrize("transposed", [False, True])
def test_convolutions_keep_channels_last_without_copying(transposed):
    conv, x = (
        Conv(small_config().model.layer, 8, 16, 4, 2, 1, transposed),
        torch.randn(2, 16, 16, 8),
    )
    assert conv.weight.permute(0, 3, 1, 2).is_contiguous(memory_format=torch.channels_last)
    assert conv(x).is_contiguous()


def test_a_doubling_convolution_is_doubling_then_convolving():
    layer, x = DoublingConv(small_config().model.layer, 3, 2), torch.randn(2, 4, 5, 3)
    layer.bias.data.normal_()
    doubled = x.repeat_interleave(2, 1).repeat_interleave(2, 2).movedim(3, 1)
    expected = torch.conv2d(doubled, layer.weight.movedim(3, 1), layer.bias, padding=2)
    torch.testing.assert_close(layer(x), expected.movedim(1, 3))
