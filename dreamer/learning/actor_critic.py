"""The actor's and the critic's losses. Time is the first axis throughout.

`frozen` is a detached view of `agent`: gradients pass through it to its inputs and stop there.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from dreamer.learning.agent import Agent
from dreamer.learning.window import Window
from dreamer.maths.returns import lambda_returns, return_scale
from dreamer.models.actor import Actor
from dreamer.models.rssm import RSSM
from dreamer.settings.algorithm import LearnerConfig


class Predictions(NamedTuple):
    """What the heads say of imagined states."""

    reward: Tensor
    continuation: Tensor  # With the discount, once past `with_endings`.
    value: Tensor  # Its gradient goes to the features.
    critic_output: Tensor  # Its gradient goes to the critic.
    slow_value: Tensor
    disagreement: Tensor  # 0 unless it is rewarded, like the next.
    magnitude: Tensor


class Scores(NamedTuple):
    """Of the K imagined states per trajectory that enter the losses, [K, N]."""

    returns: Tensor
    value: Tensor
    weight: Tensor


def imagine_step(
    rssm: RSSM, actor: Actor, through_dynamics: bool, features: Tensor, noise: tuple[Tensor, ...]
) -> tuple[Tensor, tuple[Tensor, ...]]:
    """Features [N, F], and action and latent noise -> the next features and the decision taken."""
    action, *terms = actor(features.detach(), noise[0], through_dynamics)
    state = rssm.imagine(rssm.split(features), action, noise[1])
    return state.features(), (action.detach(), *terms)


def predict(agent: Agent, frozen: Agent, config: LearnerConfig, features: Tensor) -> Predictions:
    """[N, F] -> [N, ...]"""
    world = frozen.world
    state = world.rssm.split(features)
    continuation = world.continuation(state, 1)
    if config.least_risk:  # The head never quite reaches 0, and an ending may cost very much.
        continuation = (continuation + config.least_risk).clamp(max=1)
    output = agent.critic(features.detach())
    value = frozen.critic.mean(
        frozen.critic(features) if features.requires_grad else output.detach()
    )
    slow_value = _slow_value(agent, features) if config.slow_critic_rate else value.detach()
    reward = world.scaled_reward(state, continuation)
    disagreement, magnitude = torch.zeros_like(reward), torch.zeros_like(reward)
    if config.rewards.disagreement:
        disagreement = frozen.ensemble.disagreement(state.h)
    if config.rewards.magnitude:
        magnitude = frozen.magnitude(state.h)
    return Predictions(reward, continuation, value, output, slow_value, disagreement, magnitude)


def with_endings(
    agent: Agent, config: LearnerConfig, heads: Predictions, window: Window, ended: Tensor
) -> Predictions:
    """Discounts the continuation [K + 1, N], and adds what a termination is worth to the reward.

    `ended` [N] says which trajectories really start from a terminal row, which h cannot know.
    """
    reward, continuation, head = heads.reward, heads.continuation, agent.world.continuation_head
    if agent.world.outcomes_from_h and not config.value_includes_arrival:
        continuation = torch.cat([(~ended[None]).float(), continuation[1:]])
    if head is None or not head.includes_discount:
        continuation = window.discount * continuation
    if config.scale_rewards:
        reward = reward + (window.discount - continuation) * window.ending
    return heads._replace(reward=config.rewards.task * reward, continuation=continuation)


def score(agent: Agent, config: LearnerConfig, predictions: Predictions) -> Scores:
    """Score trajectories from the predictions [K + 1, N, ...] at their states."""
    reward, continuation, value, *_ = predictions
    if config.value_includes_arrival:
        steps = slice(None, -1)
        weight = (
            torch.cat([torch.ones_like(continuation[:1]), continuation[:-2]]).detach().cumprod(0)
        )
    else:
        steps = slice(1, None)
        weight = continuation[:-1].detach().cumprod(0)
    value = agent.baseline + critic_unit(agent, config) * value
    returns = lambda_returns(reward[steps], continuation[steps], value[1:], config.return_lambda)
    return Scores(returns, value[:-1].detach(), weight)


def critic_loss(
    agent: Agent, config: LearnerConfig, heads: Predictions, scores: Scores, centre: Tensor
) -> Tensor:
    """[N]. Its targets are relative to the scalar `centre`, as in relative value iteration.

    It resolves small differences best near 0, and the level of all values would settle last.
    """
    returns, value, weight = scores
    target = (returns - centre) / critic_unit(agent, config)
    fit = critic_fit(agent, config, heads.critic_output[:-1], target, heads.slow_value[:-1])
    if config.expectile != 0.5:
        fit = fit * torch.where(returns > value, 2 * config.expectile, 2 - 2 * config.expectile)
    return (weight * fit).mean(0)


def target_centre(agent: Agent, config: LearnerConfig, values: Tensor, error: Tensor) -> Tensor:
    """What to take from the returns, so that the critic's median stays near 0.

    `error` is their mean excess over the `values`. The median of those changes with each batch's
    draw, and would shake all targets alike, so it counts in full only when it is far off.
    """
    offset = values.median() - agent.baseline
    pull = (offset / critic_unit(agent, config)).square().clamp(config.centring, 1)
    return agent.baseline + error + pull * offset


def critic_unit(agent: Agent, config: LearnerConfig) -> Tensor | float:
    """With a baseline, the critic says how far a value is from it, in ranges of the returns."""
    return return_scale(agent.return_range) if config.baseline_rate else 1


def critic_fit(
    agent: Agent, config: LearnerConfig, output: Tensor, target: Tensor, slow_value: Tensor
) -> Tensor:
    """The loss of the critic's `output`, regularised towards the slow critic if there is one."""
    loss = agent.critic.loss(output, target)
    return loss + agent.critic.loss(output, slow_value) if config.slow_critic_rate else loss


def _slow_value(agent: Agent, features: Tensor) -> Tensor:
    return agent.slow_critic.mean(agent.slow_critic(features.detach()))


def actor_loss(
    config: LearnerConfig, scores: Scores, log_prob: Tensor, bonus: Tensor, scale: Tensor
) -> Tensor:
    """[N], from `log_prob` and the entropy `bonus` [H, N].

    Reparameterised actions get their gradient through the returns, all others through `log_prob`.
    """
    returns, value, weight = scores
    counted = slice(-len(returns), None)
    gain = log_prob[counted] * ((returns - value) / scale).detach() + bonus[counted]
    if config.actor_gradient == "dynamics":
        gain = gain + returns / scale
    return -(weight * gain).mean(0)


def sequel_return(agent: Agent, config: LearnerConfig, window: Window) -> tuple[Tensor, Tensor]:
    """The n-step return [B] from each window's last row, and the share of such returns in targets.

    The further the discount looks, the more imagined steps a value passes through, and the model's
    errors add up along them. Real returns have none of those, but they are of older policies.
    They pay where rewards are sparse (Bellemare et al., 2016), and hold back a run that has others.
    """
    zeros = torch.zeros_like(window.reward[-1])
    if (sequel := window.sequel) is None:
        return zeros, zeros.clone()  # A stage compiled for one tensor given twice expects that.
    value = agent.critic.mean(agent.critic(sequel.state.features()))
    value = agent.baseline + critic_unit(agent, config) * value
    value = torch.where(sequel.is_terminal, config.rewards.task * window.ending, value)
    ahead = torch.arange(len(sequel.reward), dtype=zeros.dtype, device=zeros.device)[:, None]
    earned = (window.discount**ahead * (ahead < sequel.steps) * sequel.reward).sum(0)
    beyond_least = (1 - config.foresight_min * (1 - window.discount) + zeros).relu()
    total = config.rewards.task * earned + window.discount**sequel.steps * value
    return total, config.real_share * agent.unrewarded * beyond_least


def replay_value_loss(
    agent: Agent,
    config: LearnerConfig,
    starts: slice,
    features: Tensor,
    imagined_returns: Tensor,
    centre: Tensor,
    window: Window,
    sequel: tuple[Tensor, Tensor],
) -> tuple[Tensor, Tensor]:
    """[T - 1, B] each: the critic's fit to returns along real rows [T, B, ...], and their excess.

    The rows `starts` bootstrap from their `imagined_returns` [S, B], and others from the critic.
    `sequel` is from `sequel_return`. The features keep their gradient, to train the world model.
    """
    reward, is_last, is_terminal = window.reward, window.is_last, window.is_terminal
    output, unit = agent.critic(features), critic_unit(agent, config)
    value = agent.baseline + unit * agent.critic.mean(output.detach())
    bootstrap = value.clone()
    bootstrap[starts] = imagined_returns
    mix = config.return_lambda if config.replay_lambda is None else config.replay_lambda
    earned = config.rewards.task * (reward[1:] + window.discount * window.ending * is_terminal[1:])
    continuation = window.discount * ~is_terminal[1:]
    returns = lambda_returns(earned, continuation, bootstrap[1:], mix * ~is_last[1:])
    if config.real_steps:
        beyond, share = sequel
        ends = torch.cat([bootstrap[1:-1], beyond[None]])
        real = lambda_returns(earned, continuation, ends, (~is_last[1:]).float())
        returns = torch.lerp(returns, real, share)
    if config.replay_regret is not None:  # An old or random action's disaster is not the actor's.
        returns = returns.maximum(bootstrap[:-1] - config.replay_regret * unit)
    slow_value = _slow_value(agent, features[:-1])
    fit = critic_fit(agent, config, output[:-1], (returns - centre) / unit, slow_value)
    return ~is_last[:-1] * fit, ~is_last[:-1] * (returns - value[:-1])
