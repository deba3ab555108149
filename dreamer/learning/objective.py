"""One update's objective, from top to bottom. docs/algorithm.md has its equations."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from dreamer.learning import actor_critic, exploration, image_terms, imitation, world_model
from dreamer.learning.agent import Agent
from dreamer.learning.constraint import ConstraintTerms
from dreamer.learning.execution import Execution
from dreamer.learning.magnitude import Magnitude, need
from dreamer.learning.normalisation import (
    with_observation_statistics,
    with_scaled_rewards,
    with_values_kept,
)
from dreamer.learning.window import Gather, Window, read_window
from dreamer.learning.world_model import Steps
from dreamer.maths.returns import return_scale, updated_return_range
from dreamer.maths.reward_scale import RewardScale
from dreamer.models.rssm import RSSM
from dreamer.models.views import detached
from dreamer.models.world import WorldModel
from dreamer.settings.algorithm import LearnerConfig
from dreamer.settings.config import ConstraintConfig
from dreamer.system.profiling import span

SATURATED = 0.99  # An action beyond this is reported as at its bound.
PICTURES = ("image", "thumbnail")
EXPLORING = ("ensemble", "magnitude")  # The agent's other terms are of images.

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
    """Changes nothing: the learner decides whether an outcome is applied."""

    def __init__(
        self,
        agent: Agent,
        config: LearnerConfig,
        gather: Gather,
        execution: Execution,
        constraint: ConstraintConfig | None = None,
    ) -> None:
        self.agent, self.config, self.gather = agent, config, gather
        self.through_dynamics = config.actor_gradient == "dynamics" and agent.actor.continuous > 0
        last = config.length - (not config.imagine_from_last)
        self.starts = slice((last - 1) % config.imagine_every, last, config.imagine_every)

        # Each stage is a plain function, which `execution` binds to its parts and may speed up.
        world, frozen = agent.world, detached(agent)
        stage, rowwise, recurrence = execution.stage, execution.rowwise, execution.recurrence
        # The kernels would copy each picture to float32, even where only its thumbnail is read.
        has_images = world.decoder.image is not None
        self.embed = (stage if has_images else rowwise)(embed, world)
        self.observe = recurrence(observe_step, world.rssm, carries_gradient=True)
        self.row_losses = rowwise(row_losses, agent, frozen, config)
        if "magnitude" in agent.terms:
            self.magnitude_loss = rowwise(Magnitude.loss, agent.magnitude)
        self.image_losses = [
            stage(call, x) for name, x in agent.terms.items() if name not in EXPLORING
        ]
        if has_images and config.weights.image:
            self.image_losses.insert(
                0, stage(image_terms.image_loss, world, agent.reconstructs_images)
            )
        self.imagine = recurrence(
            actor_critic.imagine_step,
            frozen.world.rssm,
            agent.actor,
            self.through_dynamics,
            carries_gradient=self.through_dynamics,
        )
        self.predict = rowwise(actor_critic.predict, agent, frozen, config)
        self.score = stage(actor_critic.score, agent, config)
        self.critic_loss = stage(actor_critic.critic_loss, agent, config)
        self.replay_value_loss = stage(actor_critic.replay_value_loss, agent, config, self.starts)
        self.cloning_loss = rowwise(imitation.cloning_loss, frozen.world.rssm, agent.actor)
        self.costs = None
        if constraint and agent.constraint is not None:
            self.costs = ConstraintTerms(agent.constraint, world, constraint, config, execution)

    def __call__(self, batch: Mapping[str, Tensor], noise: Noise) -> Outcome:
        """`batch` holds rows [B, config.window, ...]."""
        agent, config, rssm = self.agent, self.config, self.agent.world.rssm
        window = read_window(rssm, batch, config)
        window, statistics = with_observation_statistics(agent.world, config, window, self.gather)
        window, of_rewards = with_scaled_rewards(agent, config, window, self.gather)
        statistics |= of_rewards
        by_window = (-1, window.reward.shape[1])
        logged = "cloning" in batch
        # Exploring would pull away from the logs.
        cloning = (batch["offline"] | (batch["cloning"] > 0)).any() if logged else False

        with span("observe"):  # The world model learns from the replayed rows.
            embedding = self.embed(window.observation)
            inputs = (window.last_action, embedding.unflatten(0, by_window), window.is_first)
            features, posterior = self.observe(window.start.features(), (*inputs, noise.posterior))
            losses, metrics = self._world_losses(window, embedding, features, posterior)
            if self.costs:
                losses["constraint.cost"], window, of_costs = self.costs.replayed(
                    batch, window, features, self.gather
                )
                statistics |= of_costs

        with span("imagine"):  # The actor and the critic learn from trajectories that start there.
            start = features[self.starts].detach().flatten(0, 1)
            imagined, action, log_prob, entropy, barrier = self.imagine(
                start, (noise.action.flatten(1, 2), noise.prior.flatten(1, 2))
            )
            if not config.value_includes_arrival:  # With it, the start enters no loss.
                imagined = torch.cat([start[None], imagined])
            heads = self.predict(imagined.flatten(0, 1))
            heads = heads._make(x.unflatten(0, imagined.shape[:2]) for x in heads)
            if self.costs:
                costs, penalty = self.costs.imagined(imagined)
                heads = heads._replace(reward=heads.reward - penalty)
            ended = window.is_terminal[self.starts].flatten()
            heads = actor_critic.with_endings(agent, config, heads, window, ended)
            rewarded_updates = RewardScale(*agent.world.reward_scale).batches
            if config.rewards.magnitude:
                metrics["actor/magnitude_weight"] = weight = exploration.magnitude_weight(
                    config, agent.magnitude.faint, rewarded_updates, cloning
                )
                heads = heads._replace(reward=heads.reward + weight * heads.magnitude)
            if config.rewards.disagreement:
                mean = exploration.updated_mean_disagreement(
                    agent.ensemble.mean_disagreement,
                    self.gather(heads.disagreement.detach()),
                    config.rewards.rate,
                )
                statistics["terms.ensemble.mean_disagreement"] = mean
                intrinsic = exploration.intrinsic_reward(
                    config,
                    heads.disagreement,
                    mean,
                    unrewarded=statistics["unrewarded"],
                    rewarded_updates=rewarded_updates,
                    cloning=cloning,
                )
                if logged:
                    excess = imitation.excess_disagreement(
                        heads.disagreement, window.is_first[self.starts].flatten(), self.gather
                    )
                    metrics["data/excess_disagreement"] = excess.detach().mean()
                    intrinsic = intrinsic - config.rewards.caution * batch["offline"][0, 0] * excess
                heads = heads._replace(reward=heads.reward + intrinsic)
            scores = self.score(heads)
            returns = scores.returns.detach()
            if self.costs:
                statistics |= self.costs.tuned(costs, scores.weight, self.gather)

            scale, centre = torch.ones_like(returns[0, 0]), agent.baseline
            if config.scale_returns:
                low_high = updated_return_range(agent.return_range, self.gather(returns))
                statistics["return_range"], scale = low_high, return_scale(low_high)
            if config.baseline_rate:
                error = self.gather(scores.weight * (returns - scores.value)).mean()
                centre = actor_critic.target_centre(agent, config, self.gather(scores.value), error)
                statistics["baseline"] = agent.baseline + config.baseline_rate * error
            bonus = config.entropy * (entropy + config.barrier * barrier)
            if config.entropy_target is not None:
                statistics["log_alpha"] = exploration.updated_log_alpha(
                    config, agent.log_alpha, self.gather(entropy.detach()).mean(), agent.actor
                )
                bonus = agent.log_alpha.exp() * bonus
                metrics["actor/entropy_weight"] = agent.log_alpha.exp() * config.entropy
            if agent.actor.config.longest_hold:
                value, alive = self.gather(scores.value[0]), self.gather(scores.weight[0])
                statistics["value_spread"] = spread = exploration.updated_value_spread(
                    agent.value_spread, value, alive, config.rewards.rate
                )
                living = (agent.baseline - window.ending).relu() * (agent.terminal_share > 0)
                stakes = spread + (1 - window.discount) * living
                held = exploration.held_share(config, stakes, agent.unrewarded, agent.batches)
                held = held * (1 - 1 * cloning)
                statistics["actor.held_share"] = metrics["actor/held_share"] = held
            actor_loss = actor_critic.actor_loss(config, scores, log_prob, bonus, scale)
            losses["actor"] = actor_loss.view(by_window)
            losses["critic"] = self.critic_loss(heads, scores, centre).view(by_window)
            if config.weights.replay_value:
                with torch.no_grad():
                    sequel = actor_critic.sequel_return(agent, config, window)
                window = window._replace(sequel=None)  # Compiled stages always get one structure.
                losses["replay_value"], excess = self.replay_value_loss(
                    features, returns[0].view(by_window), centre, window, sequel
                )
                if config.baseline_rate:
                    # Real returns hold down only real states, from which dreams then seem to gain.
                    # Following that gain alone, the baseline would widen the gap without end.
                    pull = config.baseline_rate * config.weights.replay_value * sequel[1]
                    step = self.gather(pull * excess.detach()).mean()
                    statistics["baseline"] = statistics["baseline"] + step
            metrics |= {
                "actor/entropy": entropy.detach().mean(),
                "actor/saturation": (action.abs() > SATURATED).float().mean(),
                "critic/imagined_return": returns.mean(),
                "critic/return_scale": scale,
            }
            if isinstance(window.discount, Tensor):
                metrics["critic/discount"] = window.discount

        if logged:  # The actor also imitates the logged rows.
            taken = batch["action"][:, -config.length :].transpose(0, 1)
            rows = (x.detach().flatten(0, 1) for x in (features, posterior, taken))
            weight = batch["cloning"][:, 0] * ~window.is_last
            losses["cloning"] = weight * self.cloning_loss(*rows).view(by_window)

        statistics = with_values_kept(agent, config, statistics, window.discount)
        means = {name: loss.mean() for name, loss in losses.items()}
        total = torch.stack([agent.loss_weights[name] * x for name, x in means.items()]).sum()
        metrics |= {f"loss/{name}": x.detach() for name, x in (means | {"total": total}).items()}
        h, z = rssm.split(features.detach().transpose(0, 1))
        return Outcome(total, losses, {"h": h, "z": rssm.latent.pack(z)}, statistics, metrics)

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

    def _world_losses(
        self, window: Window, embedding: Tensor, features: Tensor, posterior: Tensor
    ) -> tuple[Named, Named]:
        """Those [T, B] that have a weight, and metrics."""
        agent, shape = self.agent, window.reward.shape
        steps = Steps(
            features=features.flatten(0, 1),
            posterior=posterior.flatten(0, 1),
            embedding=embedding,
            observation=window.observation,
            last_action=window.last_action.flatten(0, 1),
            reward=window.reward.flatten(),
            is_first=window.is_first.flatten(),
            is_terminal=window.is_terminal.flatten(),
        )
        numbers = {key: x for key, x in window.observation.items() if key not in PICTURES}
        losses = self.row_losses(steps._replace(observation=numbers))
        for stage in self.image_losses:
            losses |= stage(steps)
        if window.magnitude is not None:
            h = agent.world.rssm.split(steps.features.detach()).h
            errors = self.magnitude_loss(h, window.magnitude.flatten())
            needed = need(self.config.rewards, agent.magnitude.faint)
            losses["magnitude"] = errors * ~steps.is_first * needed
        if agent.world.encoder.gated:
            losses["gates"] = agent.world.encoder.gates().sum().expand_as(steps.reward)
        metrics = {"model/kl": losses["dynamics"].detach().mean()}
        if (gap := losses.get("value_gap")) is not None:
            gap = gap * actor_critic.critic_unit(agent, self.config) ** 2
            losses["value_gap"] = world_model.in_nats(gap, losses["dynamics"], self.gather)
        for name in ("dynamics", "representation"):
            losses[name] = world_model.with_free_nats(self.config, losses[name])
        losses = {world_model.apart_from_terms(self.config, k): x for k, x in losses.items()}
        losses = {name: x.view(shape) for name, x in losses.items() if agent.loss_weights[name]}
        if agent.user_terms:
            steps = tree_map(lambda rows: rows.unflatten(0, shape), steps)
            losses |= {name: term(agent.world, steps) for name, term in agent.user_terms.items()}
        return losses, metrics


def embed(world: WorldModel, observation: dict[str, Tensor]) -> Tensor:
    return world.encoder(observation)


def observe_step(
    rssm: RSSM, features: Tensor, inputs: tuple[Tensor, ...]
) -> tuple[Tensor, tuple[Tensor, ...]]:
    """Features [B, F] and the arguments of `RSSM.observe` -> new features, posterior stats."""
    state, stats = rssm.observe(rssm.split(features), *inputs)
    return state.features(), (stats,)


def row_losses(agent: Agent, frozen: Agent, config: LearnerConfig, steps: Steps) -> Named:
    """All losses [N] that treat each replayed row on its own, as one call of the kernels."""
    gap_counts = agent.loss_weights[world_model.apart_from_terms(config, "value_gap")]
    critic = frozen.critic if gap_counts else None
    losses = world_model.row_losses(agent.world, critic, config, steps)
    if "ensemble" in agent.terms:
        losses["ensemble"] = agent.ensemble.loss(agent.world.rssm, steps)
    if "mask" in steps.observation:
        losses["mask"] = agent.actor.mask_loss(steps.features, steps.observation["mask"])
    return losses


def call(term: nn.Module, steps: Steps) -> Named:
    return term(steps)
