"""The whole objective: (batch, noise) -> losses, latents, statistics and metrics."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from dreamer.learning import behaviour, world
from dreamer.learning.execution import Execution
from dreamer.maths.returns import return_scale, updated_return_range
from dreamer.maths.transforms import typical, updated_moments
from dreamer.models.agent import Agent
from dreamer.models.views import detached
from dreamer.settings.config import LearnerConfig
from dreamer.system.profiling import span

MOMENTS_RATE = 0.002
SATURATED = 0.99


class Noise(NamedTuple):
    """For T rows of B windows, S of which rows start a rollout of H steps."""

    posterior: Tensor  # [T, B, Z]
    action: Tensor  # [H, S, B, A]
    prior: Tensor  # [H, S, B, Z]


class Outcome(NamedTuple):
    total: Tensor
    losses: dict[str, Tensor]  # Unweighted and per row: [T, B], or [S, B] in imagination.
    latents: dict[str, Tensor]  # [B, T, ...], as replay stores them.
    statistics: dict[str, Tensor]  # New values for the agent's buffers of these names.
    metrics: dict[str, Tensor]


class Objective:
    """Changes nothing: the learner decides whether an outcome is applied.

    `gather` joins a tensor's first axis over all learners.
    """

    def __init__(
        self,
        agent: Agent,
        config: LearnerConfig,
        standardise: bool,
        gather: Callable[[Tensor], Tensor],
        execution: Execution,
    ) -> None:
        self.agent, self.config, self.standardise, self.gather = agent, config, standardise, gather
        self.through_dynamics = config.actor_gradient == "dynamics" and agent.actor.continuous > 0
        last = config.length - (not config.imagine_from_last)
        self.starts = slice((last - 1) % config.imagine_every, last, config.imagine_every)

        frozen = detached(agent)
        self.observe = execution.recurrence(world.observe_step, agent.rssm, carries_gradient=True)
        self.imagine = execution.recurrence(
            behaviour.imagine_step,
            *(frozen.rssm, agent.actor, self.through_dynamics),
            carries_gradient=self.through_dynamics,
        )
        self.embed = execution.rowwise(world.embed, agent)
        self.world_losses = execution.rowwise(world.world_losses, agent, config)
        self.predict = execution.rowwise(behaviour.predict, agent, frozen, config)
        self.appraise = execution.stage(behaviour.appraise, agent, config)
        self.replay_value_loss = execution.stage(behaviour.replay_value_loss, agent, config)

    def noise(self, batch_size: int, generator: torch.Generator) -> Noise:
        config, latent = self.config, self.agent.rssm.latent
        imagined = (config.horizon, len(range(config.length)[self.starts]), batch_size)
        return Noise(
            latent.noise((config.length, batch_size), generator),
            self.agent.actor.noise(imagined, generator),
            latent.noise(imagined, generator),
        )

    def __call__(self, batch: Mapping[str, Tensor], noise: Noise) -> Outcome:
        """`batch` holds rows [B, config.window, ...]."""
        agent, config = self.agent, self.config
        window, statistics = self._standardised(world.read_window(agent.rssm, batch, config))
        with span("observe"):
            embedding = self.embed(window.observation).unflatten(0, window.reward.shape)
            features, posterior = self.observe(
                window.start.features(),
                (window.last_action, embedding, window.is_first, noise.posterior),
            )
            losses, kl = self._world_losses(window, features, posterior)
        with span("imagine"):
            start = features[self.starts].detach().flatten(0, 1)
            imagined, action, log_prob, entropy = self.imagine(
                start, (noise.action.flatten(1, 2), noise.prior.flatten(1, 2))
            )
            appraisal = self._appraise(start, imagined)

        returns, by_window = appraisal.returns.detach(), (-1, features.shape[1])
        scale = torch.ones_like(returns[0, 0])
        if config.scale_returns:
            low_high = updated_return_range(agent.return_range, self.gather(returns))
            statistics["return_range"], scale = low_high, return_scale(low_high)
        actor_loss = behaviour.actor_loss(config, appraisal, log_prob, entropy, scale)
        losses["actor"] = actor_loss.view(by_window)
        losses["critic"] = appraisal.critic_loss.view(by_window)
        if config.weights.replay_value:
            targets = behaviour.replay_returns(config, window, returns[0].view(by_window))
            losses["replay_value"] = self.replay_value_loss(features, targets, window.is_last)

        means = {name: loss.mean() for name, loss in losses.items()}
        total = torch.stack([getattr(config.weights, name) * means[name] for name in means]).sum()
        h, z = agent.rssm.split(features.detach().transpose(0, 1))
        metrics = {f"loss/{name}": mean.detach() for name, mean in means.items()} | {
            "loss/total": total.detach(),
            "model/kl": kl.mean(),
            "actor/entropy": entropy.detach().mean(),
            "actor/saturation": (action.abs() > SATURATED).float().mean(),
            "critic/imagined_return": returns.mean(),
            "critic/return_scale": scale,
        }
        return Outcome(total, losses, {"h": h, "z": agent.rssm.latent.pack(z)}, statistics, metrics)

    def _world_losses(
        self, window: world.Window, features: Tensor, posterior: Tensor
    ) -> tuple[dict[str, Tensor], Tensor]:
        """Losses [T, B], and the KL before its floor."""
        per_row = self.world_losses(
            *(features.flatten(0, 1), posterior.flatten(0, 1), window.observation),
            *(window.reward.flatten(), window.is_terminal.flatten()),
        )
        kl = per_row["dynamics"].detach()
        for name in ("dynamics", "representation"):
            per_row[name] = world.floored(self.config, per_row[name])
        return {name: loss.view_as(window.reward) for name, loss in per_row.items()}, kl

    def _appraise(self, start: Tensor, imagined: Tensor) -> behaviour.Appraisal:
        """Score the features [H, N, F] that were imagined from `start` [N, F]."""
        # With `value_includes_arrival` the start enters no loss.
        if not self.config.value_includes_arrival:
            imagined = torch.cat([start[None], imagined])
        per_row = self.predict(imagined.flatten(0, 1))
        return self.appraise(per_row._make(x.unflatten(0, imagined.shape[:2]) for x in per_row))

    def _standardised(self, window: world.Window) -> tuple[world.Window, dict[str, Tensor]]:
        """The window with rewards in the agent's unit, and the moments after seeing it."""
        agent, statistics = self.agent, {}
        if self.standardise and "vector" in window.observation:
            vectors = self.gather(window.observation["vector"])
            statistics["encoder.moments"] = updated_moments(
                agent.encoder.moments, vectors, MOMENTS_RATE, typical(vectors)
            )
        if self.config.scale_rewards:
            # Updated before use, so that the first reward after a long drought is not huge.
            rewards = self.gather(window.reward.view(-1, 1))
            moments = updated_moments(agent.reward_moments, rewards, MOMENTS_RATE)
            statistics["reward_moments"] = moments
            window = window._replace(reward=window.reward / reward_unit(moments))
        return window, statistics


def reward_unit(moments: Tensor) -> Tensor:
    """The root mean square of rewards; 1 if they are not scaled."""
    return (moments[1, 0] + moments[0, 0] ** 2).sqrt().clamp(min=1e-8)
