"""The whole objective: (batch, noise) -> losses, latents, statistics and metrics."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from dreamer.learning import behaviour, exploration
from dreamer.learning.cloning import clone, imitation_errors
from dreamer.learning.execution import Execution
from dreamer.learning.window import Window, read_window
from dreamer.maths.returns import return_scale, updated_return_range
from dreamer.maths.transforms import typical, updated_moments
from dreamer.models.agent import Agent
from dreamer.models.rssm import RSSM
from dreamer.models.terms import Steps, Term
from dreamer.models.views import detached
from dreamer.models.world import WorldModel, reward_unit
from dreamer.settings.config import LearnerConfig
from dreamer.system.profiling import span

MOMENTS_RATE = 0.002
SATURATED = 0.99
PICTURES = ("image", "thumbnail")

Named = dict[str, Tensor]


class Noise(NamedTuple):
    """For T rows of B windows, S of which rows start an imagined trajectory of H steps."""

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
        self.observe = execution.recurrence(observe_step, agent.world.rssm, carries_gradient=True)
        self.imagine = execution.recurrence(
            behaviour.imagine_step,
            *(frozen.world.rssm, agent.actor, self.through_dynamics),
            carries_gradient=self.through_dynamics,
        )
        # The kernels would copy each picture to float32, even where only its thumbnail is read.
        has_images = agent.world.decoder.image is not None
        self.embed = (execution.stage if has_images else execution.rowwise)(embed, agent.world)
        self.term_losses = execution.rowwise(term_losses, agent)
        self.other_losses = [
            execution.stage(other_loss, term, agent.world)
            for term in agent.terms.values()
            if not term.fusable
        ]
        self.predict = execution.rowwise(behaviour.predict, agent, frozen, config)
        self.imitation_errors = execution.rowwise(imitation_errors, frozen.world.rssm, agent.actor)
        self.score = execution.stage(behaviour.score, agent, config)
        self.replay_value_loss = execution.stage(
            behaviour.replay_value_loss, agent, config, self.starts
        )

    def noise(self, batch_size: int, generator: torch.Generator) -> Noise:
        config, latent = self.config, self.agent.world.rssm.latent
        imagined = (config.horizon, len(range(config.length)[self.starts]), batch_size)
        # Less noise sharpens a gradient through the dynamics, but hides the task's own chance.
        spread = config.imagination_noise if self.through_dynamics else 1
        return Noise(
            latent.noise((config.length, batch_size), generator),
            self.agent.actor.noise(imagined, generator),
            latent.noise(imagined, generator) * spread,
        )

    def __call__(self, batch: Mapping[str, Tensor], noise: Noise) -> Outcome:
        """`batch` holds rows [B, config.window, ...]."""
        rssm, cloning = self.agent.world.rssm, "cloning" in batch
        window, statistics = self._standardised(read_window(rssm, batch, self.config))
        with span("observe"):
            features, posterior, losses, metrics = self._observe(window, noise)
        with span("imagine"):
            losses |= self._imagine(window, features, noise, cloning, statistics, metrics)
            if cloning:
                states = (features, posterior)
                losses |= self._held_to_logs(batch, window, states, losses["actor"], metrics)
        means = {name: loss.mean() for name, loss in losses.items()}
        weights = self.agent.loss_weights
        total = torch.stack([weights[name] * mean for name, mean in means.items()]).sum()
        metrics |= {f"loss/{name}": x.detach() for name, x in (means | {"total": total}).items()}
        h, z = rssm.split(features.detach().transpose(0, 1))
        return Outcome(total, losses, {"h": h, "z": rssm.latent.pack(z)}, statistics, metrics)

    def _observe(self, window: Window, noise: Noise) -> tuple[Tensor, Tensor, Named, Named]:
        """Features [T, B, F], their posteriors, the world model's losses, and metrics."""
        agent, config, shape = self.agent, self.config, window.reward.shape
        embedding = self.embed(window.observation)
        features, posterior = self.observe(
            window.start.features(),
            (window.last_action, embedding.unflatten(0, shape), window.is_first, noise.posterior),
        )
        steps = Steps(
            *(features.flatten(0, 1), posterior.flatten(0, 1), embedding, window.observation),
            *(window.last_action.flatten(0, 1), window.reward.flatten()),
            *(window.is_first.flatten(), window.is_terminal.flatten()),
        )
        fusable = {key: x for key, x in window.observation.items() if key not in PICTURES}
        losses = self.term_losses(steps._replace(observation=fusable))
        for other in self.other_losses:
            losses |= other(steps)
        losses = {name: loss.view(shape) for name, loss in losses.items()}
        metrics = {}
        for name in losses.keys() & {"dynamics", "representation"}:
            kl, metrics["model/kl"] = losses[name], losses[name].detach().mean()
            kl = kl.mean().expand_as(kl) if config.floor_after_mean else kl
            losses[name] = kl.clamp(min=config.free_nats)
        if agent.user_terms:
            steps = tree_map(lambda rows: rows.unflatten(0, shape), steps)
            losses |= {name: term(agent.world, steps) for name, term in agent.user_terms.items()}
        return features, posterior, losses, metrics

    def _imagine(
        self,
        window: Window,
        features: Tensor,
        noise: Noise,
        cloning: bool,
        statistics: Named,
        metrics: Named,
    ) -> Named:
        """The actor's and the critic's losses. Adds to `statistics` and `metrics`.

        A tuned entropy and a fading bonus would pull against `cloning`, so they then rest.
        """
        agent, config, by_window = self.agent, self.config, (-1, features.shape[1])
        start = features[self.starts].detach().flatten(0, 1)
        imagined, action, log_prob, entropy = self.imagine(
            start, (noise.action.flatten(1, 2), noise.prior.flatten(1, 2))
        )
        scores = self._score(window, start, imagined, cloning, statistics)
        returns = scores.returns.detach()
        scale = torch.ones_like(returns[0, 0])
        if config.scale_returns:
            low_high = updated_return_range(agent.return_range, self.gather(returns))
            statistics["return_range"], scale = low_high, return_scale(low_high)
        bonus = config.entropy * entropy
        if config.entropy_target is not None and not cloning:
            statistics["entropy_gain"] = exploration.updated_entropy_gain(
                agent.entropy_gain,
                self.gather(entropy.detach()).mean(),
                agent.actor,
                config.entropy_target,
            )
            bonus = agent.entropy_gain.exp() * bonus
            metrics["actor/entropy_weight"] = agent.entropy_gain.exp() * config.entropy
        actor_loss = behaviour.actor_loss(config, scores, log_prob, bonus, scale)
        losses = {"actor": actor_loss.view(by_window), "critic": scores.critic_loss.view(by_window)}
        if config.weights.replay_value:
            losses["replay_value"] = self.replay_value_loss(
                *(features, returns[0].view(by_window)),
                *(window.reward, window.is_last, window.is_terminal),
            )
        metrics |= {
            "actor/entropy": entropy.detach().mean(),
            "actor/saturation": (action.abs() > SATURATED).float().mean(),
            "critic/imagined_return": returns.mean(),
            "critic/return_scale": scale,
        }
        return losses

    def _held_to_logs(
        self,
        batch: Mapping[str, Tensor],
        window: Window,
        states: tuple[Tensor, Tensor],
        actor_loss: Tensor,
        metrics: Named,
    ) -> Named:
        """The actor's losses, from features and posteriors [T, B, ...]. Adds to `metrics`."""
        action = batch["action"][:, -self.config.length :].transpose(0, 1)
        errors = self.imitation_errors(*(x.detach().flatten(0, 1) for x in (*states, action)))
        squared, surprise = (error.view_as(window.reward) for error in errors)
        actor = self.agent.actor
        loss, trust, worth, error = clone(
            squared, surprise, ~window.is_last, actor.continuous, actor.classes
        )
        weight, guarded = batch["cloning"][:, 0], batch["guarded"][:, 0]
        logged = weight > 0
        metrics["actor/cloning_error"] = (error * logged).sum() / logged.sum().clamp(min=1)
        # Logs of one skill have a narrow range of returns, and dividing by it magnifies the
        # model's errors. So the two losses are balanced by the returns' size, as in TD3+BC.
        balance = metrics["critic/imagined_return"].abs() / metrics["critic/return_scale"]
        return {
            "actor": actor_loss * torch.where(guarded, trust, 1),
            "cloning": balance.clamp(min=1) * weight * torch.where(guarded, worth, 1) * loss,
        }

    def _score(
        self, window: Window, start: Tensor, imagined: Tensor, cloning: bool, statistics: Named
    ) -> behaviour.Scores:
        """Score the features [H, N, F] that were imagined from `start` [N, F]."""
        # With `value_includes_arrival` the start enters no loss.
        if not self.config.value_includes_arrival:
            imagined = torch.cat([start[None], imagined])
        per_row = self.predict(imagined.flatten(0, 1))
        if (weights := self.config.rewards).disagreement:
            ensemble, gather = self.agent.ensemble, self.gather
            usual = exploration.updated_usual(
                ensemble.usual_disagreement, gather(per_row.disagreement.detach())
            )
            drought = exploration.updated_drought(
                ensemble.drought, gather(window.reward), gather(window.is_first)
            ) * (not cloning)
            statistics["terms.ensemble.usual_disagreement"] = usual
            statistics["terms.ensemble.drought"] = drought
            reward = exploration.paid(weights, per_row.reward, per_row.disagreement, usual, drought)
            per_row = per_row._replace(reward=reward)
        return self.score(per_row._make(x.unflatten(0, imagined.shape[:2]) for x in per_row))

    def _standardised(self, window: Window) -> tuple[Window, dict[str, Tensor]]:
        """The window with thumbnails and with rewards in the agent's unit, and new moments."""
        agent, statistics = self.agent, {}
        if self.standardise and "vector" in window.observation:
            vectors = self.gather(window.observation["vector"])
            statistics["world.encoder.moments"] = updated_moments(
                agent.world.encoder.moments, vectors, MOMENTS_RATE, typical(vectors)
            )
        if (thumbnails := agent.world.encoder.thumbnails) is not None:
            raw = thumbnails.raw(window.observation["image"])
            # A window's rows look alike, so its first stands for them.
            firsts = self.gather(raw[: window.reward.shape[1]])
            statistics["world.encoder.thumbnails.moments"] = updated_moments(
                thumbnails.moments, firsts, MOMENTS_RATE
            )
            observation = window.observation | {"thumbnail": thumbnails.standardised(raw)}
            window = window._replace(observation=observation)
        if self.config.scale_rewards:
            # Updated before use, so that the first reward after a long drought is not huge.
            rewards = self.gather(window.reward.view(-1, 1))
            moments = updated_moments(agent.world.reward_moments, rewards, MOMENTS_RATE)
            statistics["world.reward_moments"] = moments
            window = window._replace(reward=window.reward / reward_unit(moments))
        return window, statistics


def embed(world: WorldModel, observation: dict[str, Tensor]) -> Tensor:
    return world.encoder(observation)


def observe_step(
    rssm: RSSM, features: Tensor, inputs: tuple[Tensor, ...]
) -> tuple[Tensor, tuple[Tensor, ...]]:
    """Features [B, F] and the arguments of `RSSM.observe` -> new features, posterior stats."""
    state, stats = rssm.observe(rssm.split(features), *inputs)
    return state.features(), (stats,)


def term_losses(agent: Agent, steps: Steps) -> dict[str, Tensor]:
    """Unweighted losses [N] of rows [N, ...]."""
    losses: dict[str, Tensor] = {}
    for term in agent.terms.values():
        if term.fusable:
            losses |= term(agent.world, steps)
    if "mask" in steps.observation:
        losses["mask"] = agent.actor.mask_loss(steps.features, steps.observation["mask"])
    return losses


def other_loss(term: Term, world: WorldModel, steps: Steps) -> dict[str, Tensor]:
    return term(world, steps)
