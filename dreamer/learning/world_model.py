"""The world model's losses. Each is unweighted and per row, and is named as its weight is.

To add one, return it from `row_losses`, and declare its weight in `LossWeights`.
"""

import dataclasses
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from dreamer.learning.window import Gather, Window
from dreamer.maths.transforms import in_float32
from dreamer.models.heads import ScalarHead
from dreamer.models.rssm import State
from dreamer.models.world import WorldModel
from dreamer.settings.algorithm import LearnerConfig, ModelConfig
from dreamer.spaces import Spaces

VIDEO_WEIGHT = 0.01  # Of a decoder that only makes videos, as the model shares its clip.
LEAST_GAP = 0.1  # Of values, squared. Smaller ones are the critic's noise, and are not magnified.


class Steps(NamedTuple):
    """Replayed steps, and what the world model made of them. All share their leading axes."""

    features: Tensor  # [..., F]: the state after the observation
    posterior: Tensor  # [..., stats]: of that state's z
    embedding: Tensor  # [..., E]: the encoder's output
    observation: dict[str, Tensor]
    last_action: Tensor  # [..., A]: what led to the observation, unless `is_first`
    reward: Tensor  # for arriving, in the reward head's unit
    is_first: Tensor
    is_terminal: Tensor


def row_losses(
    world: WorldModel, critic: ScalarHead | None, config: LearnerConfig, steps: Steps
) -> dict[str, Tensor]:
    """[N] each, from rows [N, ...]. No row may read another, as the kernels run them apart.

    `value_gap` needs a frozen `critic`.
    """
    rssm = world.rssm
    kinds = [kind for kind in world.decoder.kinds if kind != "image"]
    targets = world.encoder.targets({kind: steps.observation[kind] for kind in kinds})
    if world.encoder.history is not None:  # So that the state holds a cue before any reward asks.
        targets["history"] = world.encoder.history(steps.observation["history"]).flatten(-2)
    state = rssm.split(steps.features)
    losses, cause = world.decoder.losses(state, targets), world.cause(state)
    read = cause
    if (observed := world.observed_reward_head) is not None:
        # Asked for what only luck decides, h would learn each replayed row's luck by heart.
        read = torch.lerp(cause.detach(), cause, config.reward_gradient)
        losses["observed_reward"] = observed.loss(observed(steps.features), steps.reward)
    losses["reward"] = world.reward_head.loss(world.reward_head(read), steps.reward)
    if (final := world.final_reward_head) is not None:
        ending = final.loss(final(cause), steps.reward)
        losses["reward"] = torch.lerp(losses["reward"], ending, steps.is_terminal.float())
    if (head := world.continuation_head) is not None:
        losses["continuation"] = head.loss(head(cause), steps.is_terminal, config.discount or 0)
    # The recurrence used only the posterior, so the prior takes all steps at once.
    prior = rssm.prior(state.h)
    losses["dynamics"] = rssm.latent.kl(steps.posterior.detach(), prior)
    losses["representation"] = rssm.latent.kl(steps.posterior, prior.detach())
    if critic is not None:
        guessed, seen = (
            critic.mean(critic(State(state.h.detach(), rssm.latent.mean(stats)).features()))
            for stats in (prior, steps.posterior.detach())
        )
        losses["value_gap"] = (guessed - seen).square().masked_fill(steps.is_first, 0)
    return losses


def in_nats(value_gap: Tensor, kl: Tensor, gather: Gather) -> Tensor:
    """Scales the squared gaps [N], so that their mean is that of `kl` [N].

    The KL weighs all directions of z alike, but the actor seeks out the one in which the prior
    errs in its favour. This is value-aware model learning (Farahmand et al., 2017).
    """
    size, nats = (gather(x.detach()).mean() for x in (value_gap, kl))
    return value_gap * (nats / (size + LEAST_GAP))


def with_free_nats(config: LearnerConfig, kl: Tensor) -> Tensor:
    return (kl.mean().expand_as(kl) if config.floor_after_mean else kl).clamp(min=config.free_nats)


def lagged_correlations(values: Tensor, window: Window, gather: Gather) -> Tensor:
    """[1 + A, D]: of `values` [T, B, D] with those a step before, then with each action's entry."""
    goes_on, size = gather(~window.is_first[1:].reshape(-1, 1)), values.shape[-1]
    rows = torch.cat([values[1:], values[:-1], window.last_action[1:]], -1).flatten(0, 1)
    rows = gather(rows) * goes_on
    rows = F.normalize(rows - goes_on * (rows.sum(0) / goes_on.sum().clamp(min=1)), dim=0)
    now, before, action = rows[:, :size], rows[:, size : 2 * size], rows[:, 2 * size :]
    own = 1 + (now * (before - now)).sum(0)  # 1 for a value that keeps still, which is no noise.
    with in_float32(now):
        return torch.cat([own[None], action.T @ now])


def emphasis(correlations: Tensor, limit: float, white_below: float) -> Tensor:
    """[D]. Values that nothing foretells would fill z, so together they weigh as `limit` do.

    Those that matter still reach z, through the reward or through what they lead to.
    """
    white = 1 - (correlations.abs().amax(0) / white_below).clamp(max=1) ** 4
    return 1 - white * (1 - limit / white.sum().clamp(min=limit))


def apart_from_terms(config: LearnerConfig, name: str) -> str:
    """What a built-in loss is called, given the names of the user's."""
    return f"builtin.{name}" if name in config.terms else name


def loss_weights(model: ModelConfig, config: LearnerConfig, spaces: Spaces) -> dict[str, float]:
    """Of every loss of the objective, by name."""
    weights = dataclasses.asdict(config.weights)
    weights["mask"] = weights["category"]  # Legal choices are one more discrete observation.
    weights["cloning"] = 1.0  # Its weight comes with each window.
    kept = min(1, config.vector_limit / max(1, spaces.vector_size)) if config.vector_limit else 1
    weights["vector"] *= kept
    weights["value_gap"] *= 1 - kept  # A model that can hold every detail is only distracted by it.
    if 0 < spaces.vector_size < config.vector_floor:
        weights["vector"] *= config.vector_floor / spaces.vector_size
    if spaces.image_channels:
        weights["representation"] *= config.image_compression
    if model.image.objective != "reconstruction":
        weights["image"] *= VIDEO_WEIGHT
    weights = {apart_from_terms(config, name): weight for name, weight in weights.items()}
    return weights | {name: term.weight for name, term in config.terms.items()}
