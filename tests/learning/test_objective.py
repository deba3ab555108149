import pytest
import torch
import torch.distributions as D
import torch.nn.functional as F
from support import RECIPES, awaken, make_learner, random_batch
from torch.testing import assert_close

from dreamer.learning.actor_critic import predict, score, with_endings
from dreamer.learning.window import Window, read_window
from dreamer.models.rssm import State


def parts_reached(learner, loss):
    names, parameters = zip(
        *((n, p) for n, p in learner.agent.named_parameters() if p.requires_grad), strict=True
    )
    gradients = torch.autograd.grad(
        loss.mean(), parameters, retain_graph=True, materialize_grads=True
    )
    return {
        name.removeprefix("world.").partition(".")[0]
        for name, gradient in zip(names, gradients, strict=True)
        if gradient.any()
    }


@pytest.mark.parametrize("recipe", RECIPES)
def test_each_loss_moves_only_its_own_parts(recipe):
    learner = awaken(make_learner(f"recipe={recipe}", "learner.entropy=0"))
    losses = learner.objective(random_batch(learner), learner.noise(0)).losses
    assert parts_reached(learner, losses["actor"]) == {"actor"}
    assert parts_reached(learner, losses["critic"]) == {"critic"}
    heads = {"reward_head", *["final_reward_head"] * (recipe == "fast")}
    assert parts_reached(learner, losses["reward"]) == {*heads, "rssm", "encoder"}
    if recipe == "v3":
        assert parts_reached(learner, losses["replay_value"]) == {"critic", "rssm", "encoder"}


def test_v1_losses_and_gradients_match_a_plain_restatement():
    learner = awaken(make_learner("recipe=v1", "learner.free_nats=0.01", "learner.horizon=5"))
    agent, rssm, batch, noise = (
        learner.agent,
        learner.agent.world.rssm,
        random_batch(learner),
        learner.noise(0),
    )
    batch["is_first"][:] = False
    batch["action"].clamp_(-1, 1)

    def gaussian(stats):
        mean, raw = stats.chunk(2, -1)
        return D.Independent(D.Normal(mean, F.softplus(raw) + 0.1), 1)

    def draw(distribution, noise):
        return distribution.mean + distribution.stddev * noise

    (h, z), states, kls, errors = rssm.initial(4), [], [], []
    for t in range(1, 5):
        observation = {"vector": batch["vector"][:, t]}
        h = rssm.cell(h, z, batch["action"][:, t - 1])
        posterior = gaussian(rssm.posterior(torch.cat([h, agent.world.encoder(observation)], -1)))
        z = draw(posterior, noise.posterior[t - 1])
        states.append(torch.cat([h, z], -1))
        kls.append(D.kl_divergence(posterior, gaussian(rssm.prior(h))))
        error = (
            agent.world.decoder(State(h, z))["vector"]
            - agent.world.encoder.targets(observation)["vector"]
        )
        errors.append(
            error.square().sum(-1)
            + (agent.world.reward_head(states[-1])[:, 0] - batch["reward"][:, t]) ** 2
        )
    model_loss = 0.5 * torch.stack(errors).mean() + torch.stack(kls).mean()

    state, imagined = torch.cat(states).detach(), []
    for i in range(5):
        hidden = agent.actor.trunk(state.detach())
        std = F.softplus(agent.actor.deviation(hidden) + torch.tensor(5.0).expm1().log()) + 1e-4
        action = torch.tanh(
            5 * torch.tanh(agent.actor.mean(hidden) / 5) + std * noise.action[i].flatten(0, 1)
        )
        h = rssm.cell(*rssm.split(state), action)
        state = torch.cat([h, draw(gaussian(rssm.prior(h)), noise.prior[i].flatten(0, 1))], -1)
        imagined.append(state)
    value, actor_loss, critic_loss = [agent.critic(s)[:, 0] for s in imagined], 0, 0
    future = value[4]
    for i in (3, 2, 1, 0):
        future = agent.world.reward_head(imagined[i])[:, 0] + 0.99 * (
            0.05 * value[i + 1] + 0.95 * future
        )
        actor_loss -= 0.99**i * future.mean() / 4
        critic_loss += 0.99**i * 0.5 * (value[i] - future.detach()).square().mean() / 4

    outcome = learner.backward(batch, noise)
    assert_close(outcome.losses["actor"].mean(), actor_loss)
    for name, loss in (("model", model_loss), ("actor", actor_loss), ("critic", critic_loss)):
        optimiser = learner.optimisers[name]
        expected = torch.autograd.grad(loss, optimiser.parameters, retain_graph=True)
        assert_close(optimiser.gradients, list(expected), rtol=1e-3, atol=1e-6)


def test_v1_floors_the_mean_kl_and_v3_each_row():
    for recipe, floors_rows in (("v1", False), ("v3", True)):
        free = awaken(
            make_learner(
                f"recipe={recipe}", "learner.free_nats=0", "learner.floor_after_mean=false"
            )
        )
        kl = free.objective(random_batch(free), free.noise(0)).losses["dynamics"]
        floor = 0.99 * kl.mean().item()
        learner = awaken(make_learner(f"recipe={recipe}", f"learner.free_nats={floor:.9f}"))
        floored = learner.objective(random_batch(learner), learner.noise(0)).losses["dynamics"]
        assert kl.min() < floor
        assert_close(floored.mean(), kl.clamp(min=floor).mean() if floors_rows else kl.mean())


@pytest.mark.parametrize(
    ("recipe", "ended", "expected"),
    [
        ("v3", False, [0.9, 0.81]),
        ("v3", True, [0.9, 0.81]),
        ("fast", False, [0.5, 0.225]),  # It knows whether the replayed row was terminal.
        ("fast", True, [0, 0]),
    ],
)
def test_weights_start_with_the_first_continuation_and_discount_once(recipe, ended, expected):
    learner = make_learner(f"recipe={recipe}", "learner.discount=0.5", "learner.least_risk=0")
    agent, config, output = learner.agent, learner.config, learner.agent.world.continuation_head[1]
    output.weight.data.zero_()
    output.bias.data.fill_(torch.tensor(0.9).logit())
    heads = predict(agent, agent, config, torch.randn(3, 1, agent.world.rssm.feature_size))
    heads = with_endings(agent, config, heads, Window(*[None] * 7, 0.5), torch.tensor([ended]))
    assert score(agent, config, heads).weight.flatten().tolist() == pytest.approx(expected)


def test_a_row_before_a_reset_is_last_and_without_context_the_first_is_a_reset():
    learner = make_learner("learner.context=none")
    batch = random_batch(learner)
    batch["is_first"][1, 2] = True
    window = read_window(learner.agent.world.rssm, batch, learner.config)
    assert window.is_last[:, 1].tolist() == [False, True, False, False]
    assert window.is_first[:, 1].tolist() == [True, False, True, False]
    assert_close(window.last_action[1:, 1], batch["action"][1, :-1])
