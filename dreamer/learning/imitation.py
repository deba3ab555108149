"""Keeps the actor near logged actions: as near as the logs themselves are predictable.

Where logs show one action for each state, as an expert's do, the model cannot know what another
would do, and following it only exploits its errors. Where they show many, as random ones do, the
model can be trusted and the actions are not worth copying. The actor's own error tells which.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from dreamer.models.actor import Actor
from dreamer.models.rssm import RSSM

# Mean squared errors of an action's values, which lie in [-1, 1].
LEAST_ERROR = 1e-3  # Bounds the pull.
TRUSTED_ERROR = 0.1  # From here on, imagination counts in full, and cloning ever less.
RANDOM_ERROR = 1 / 3  # Of uniform actions. Uniform choices are scaled to the same.


class Imitation(NamedTuple):
    """[B] each, for B windows."""

    loss: Tensor
    imagination_weight: Tensor  # From 0 to 1, for what is imagined from the window.
    cloning_weight: Tensor  # From 0 to 1, for its actions.
    error: Tensor


def imitation_errors(
    rssm: RSSM, actor: Actor, features: Tensor, posterior: Tensor, action: Tensor
) -> tuple[Tensor, Tensor]:
    """At the likeliest z. With a sampled one, the actor learns to ignore the observation."""
    state = rssm.split(features)
    likeliest = state._replace(z=rssm.latent.sample(posterior, torch.zeros_like(state.z)))
    return actor.imitation_errors(likeliest.features(), action)


def behaviour_cloning(
    squared_error: Tensor, surprise: Tensor, acted: Tensor, continuous: int, classes: Sequence[int]
) -> Imitation:
    """From the errors [T, B] of `Actor.imitation_errors`, at the rows that `acted`.

    The logarithm of a mean square is a Gaussian likelihood whose variance is fitted to the window,
    so its pull is the inverse of the error.
    """
    count = acted.sum(0).clamp(min=1)
    mean_square = (acted * squared_error).sum(0) / (count * max(1, continuous))
    surprise = (acted * surprise).sum(0) / count
    loss = continuous / 2 * (mean_square / LEAST_ERROR).log1p() + surprise
    choice_error = RANDOM_ERROR * surprise / (sum(map(math.log, classes)) or 1)
    error = (continuous * mean_square + len(classes) * choice_error).detach() / (
        continuous + len(classes)
    )
    variety = error / TRUSTED_ERROR
    return Imitation(loss, variety.clamp(max=1), variety.clamp(min=1) ** -3, error)


def imitation_losses(
    imitation: Imitation, batch: Mapping[str, Tensor], actor_loss: Tensor, balance: Tensor
) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """The actor's two losses on a batch with logged rows, and metrics.

    Logs of one skill have a narrow range of returns, and dividing by it magnifies the model's
    errors. So, as in TD3+BC, cloning grows by `balance`: the returns' size over their range.
    """
    weight, guarded = batch["cloning"][:, 0], batch["guarded"][:, 0]
    cloning = balance.clamp(min=1) * weight * torch.where(guarded, imitation.cloning_weight, 1)
    losses = {
        "actor": actor_loss * torch.where(guarded, imitation.imagination_weight, 1),
        "cloning": cloning * imitation.loss,
    }
    logged = weight > 0
    error = (imitation.error * logged).sum() / logged.sum().clamp(min=1)
    return losses, {"actor/cloning_error": error}
