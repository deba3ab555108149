"""The actor's and critic's part of the objective. Time is the first axis throughout.

`frozen` is a detached view of `agent`: gradients pass through it to its inputs and stop there.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from dreamer.config import LearnerConfig
from dreamer.learning.world import Window
from dreamer.maths.returns import lambda_returns
from dreamer.models.actor import Actor
from dreamer.models.agent import Agent
from dreamer.models.rssm import RSSM


class Appraisal(NamedTuple):
    """Of the K imagined states per rollout that enter the losses, [K, N]."""

    returns: Tensor
    value: Tensor
    weight: Tensor
    critic_loss: Tensor


def imagine_step(
    rssm: RSSM, actor: Actor, through_dynamics: bool, features: Tensor, noise: tuple[Tensor, ...]
) -> tuple[Tensor, tuple[Tensor, ...]]:
    """Features [N, F], and action and latent noise -> the next features and the decision taken."""
    action, log_prob, entropy = actor(features.detach(), noise[0], through_dynamics)
    state = rssm.imagine(rssm.split(features), action, noise[1])
    return state.features(), (action.detach(), log_prob, entropy)


def appraise(
    agent: Agent, frozen: Agent, config: LearnerConfig, start: Tensor, imagined: Tensor
) -> Appraisal:
    """Score the features [H, N, F] that were imagined from `start` [N, F]."""
    # With `value_includes_arrival` the start enters no loss.
    features = imagined if config.value_includes_arrival else torch.cat([start[None], imagined])
    if frozen.continuation is None:
        continuation = torch.full_like(features[..., 0], config.discount)
    else:
        continuation = frozen.continuation.discounted(
            frozen.continuation(features), config.discount
        )
    if config.value_includes_arrival:
        paid = slice(None, -1)
        weight = (
            torch.cat([torch.ones_like(continuation[:1]), continuation[:-2]]).detach().cumprod(0)
        )
    else:
        paid = slice(1, None)
        weight = continuation[:-1].detach().cumprod(0)
    reward = frozen.reward.mean(frozen.reward(features[paid]))

    output = agent.critic(features.detach())
    value = agent.critic.mean(output.detach())
    if features.requires_grad:
        next_value = frozen.critic.mean(frozen.critic(features[1:]))
    else:
        next_value = value[1:]
    returns = lambda_returns(reward, continuation[paid], next_value, config.return_lambda)
    fit = critic_fit(agent, config, features[:-1], output[:-1], returns)
    return Appraisal(returns, value[:-1], weight, (weight * fit).mean(0))


def critic_fit(
    agent: Agent, config: LearnerConfig, features: Tensor, output: Tensor, target: Tensor
) -> Tensor:
    """The loss of the critic's `output` at `features`, regularised towards the slow critic."""
    loss = agent.critic.loss(output, target)
    if config.slow_critic_rate:
        slow = agent.slow_critic.mean(agent.slow_critic(features.detach()))
        loss = loss + agent.critic.loss(output, slow)
    return loss


def actor_loss(
    config: LearnerConfig, appraisal: Appraisal, log_prob: Tensor, entropy: Tensor, scale: Tensor
) -> Tensor:
    """[N], from `log_prob` and `entropy` [H, N].

    Reparameterised actions get their gradient through the returns, all others through `log_prob`.
    """
    returns, value, weight, _ = appraisal
    counted = slice(-len(returns), None)
    gain = (
        log_prob[counted] * ((returns - value) / scale).detach() + config.entropy * entropy[counted]
    )
    if config.actor_gradient == "dynamics":
        gain = gain + returns / scale
    return -(weight * gain).mean(0)


def replay_returns(config: LearnerConfig, window: Window, bootstrap: Tensor) -> Tensor:
    """Returns [T - 1, B] along real rows, bootstrapped from imagined returns [T, B]."""
    continuation = config.discount * ~window.is_terminal[1:]
    next_lambda = config.return_lambda * ~window.is_last[1:]
    return lambda_returns(window.reward[1:], continuation, bootstrap[1:].detach(), next_lambda)


def replay_value_loss(
    agent: Agent, config: LearnerConfig, features: Tensor, returns: Tensor, is_last: Tensor
) -> Tensor:
    """[T - 1, B]. The features keep their gradient, so this trains the world model too."""
    fit = critic_fit(agent, config, features[:-1], agent.critic(features[:-1]), returns)
    return ~is_last[:-1] * fit
