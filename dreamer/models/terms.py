"""The named terms whose weighted sum trains the world model."""

import math
from functools import reduce
from operator import add
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dreamer.models.layers import MLP, Linear, initial_weight
from dreamer.models.rssm import RSSM
from dreamer.models.thumbnails import Shrink
from dreamer.models.world import WorldModel
from dreamer.settings.config import LearnerConfig, ModelConfig

ILLUSTRATED_SHARE = 16  # One row in this many.
REDUNDANCY_WEIGHT = 0.5  # Of the mean square correlation of an entry with the others.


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


class Term(nn.Module):
    """Gives one unweighted loss [N] for each name with a weight, from rows [N, ...].

    Those that are `fusable` treat each row on its own, and share one call of the kernels.
    """

    fusable = True

    def __init__(self, **weights: float) -> None:
        super().__init__()
        self.names = tuple(name for name, weight in weights.items() if weight)

    def forward(self, world: WorldModel, steps: Steps) -> dict[str, Tensor]:
        raise NotImplementedError


class Reconstruction(Term):
    """The decoder's error, for each kind of observation but images."""

    def forward(self, world: WorldModel, steps: Steps) -> dict[str, Tensor]:
        targets = world.encoder.targets({key: steps.observation[key] for key in self.names})
        return world.decoder.losses(world.rssm.split(steps.features), targets)


class ImageReconstruction(Term):
    fusable = False

    def forward(self, world: WorldModel, steps: Steps) -> dict[str, Tensor]:
        assert world.decoder.image is not None
        state = world.rssm.split(steps.features)
        return {"image": world.decoder.image.loss(state, steps.observation["image"])}


class Illustration(ImageReconstruction):
    """Trains only the decoder, on a few of the rows, so that people can see what a state holds."""

    def forward(self, world: WorldModel, steps: Steps) -> dict[str, Tensor]:
        rows = slice(-(len(steps.features) // ILLUSTRATED_SHARE or 1), None)
        few = steps._replace(
            features=steps.features[rows].detach(),
            observation={"image": steps.observation["image"][rows]},
        )
        return {"image": super().forward(world, few)["image"].mean().expand_as(steps.reward)}


class Agreement(Term):
    """In place of a decoder: Barlow Twins (Zbontar et al., 2021), as R2-Dreamer uses it.

    Over the batch, each output of a linear map of the state should follow one entry of the
    embedding, and no other.
    """

    fusable = False

    def __init__(self, weight: float, config: ModelConfig, world: WorldModel) -> None:
        super().__init__(agreement=weight)
        inputs, outputs = world.rssm.feature_size, world.encoder.outputs
        self.projection = initial_weight(config.layer, (outputs, inputs), inputs, outputs)

    def forward(self, world: WorldModel, steps: Steps) -> dict[str, Tensor]:
        guess, seen = (
            F.normalize(x.float() - x.float().mean(0), dim=0, eps=1e-4)
            for x in (F.linear(steps.features, self.projection), steps.embedding.detach())
        )
        matched = (guess * seen).sum(0)
        crossed = (guess.T @ seen).float().square().sum() - matched.square().sum()
        loss = (1 - matched).square().sum() + REDUNDANCY_WEIGHT * crossed / len(matched)
        return {"agreement": loss.expand_as(steps.reward)}


class ThumbnailPrediction(Term):
    """In place of a decoder: a state should tell its thumbnail, halved, and how that just changed.

    The change is too faint to matter in the thumbnail's own error, but it holds the velocities.
    Each error is a share of its target's mean square, so neither grows with the image.
    """

    fusable = False

    def __init__(self, learner: LearnerConfig, config: ModelConfig, world: WorldModel) -> None:
        super().__init__(thumbnail=learner.weights.thumbnail, motion=learner.weights.motion)
        assert world.encoder.thumbnails is not None
        style, width = config.layer, config.rssm.width
        self.length, self.halve = learner.length, Shrink(world.encoder.thumbnails.shape, 2)
        self.head = nn.Sequential(
            MLP(style, world.rssm.feature_size, width),
            Linear(style, width, 2 * math.prod(self.halve.shape), scale=0.1),
        )

    def forward(self, world: WorldModel, steps: Steps) -> dict[str, Tensor]:
        seen = self.halve(steps.observation["thumbnail"]).flatten(1)
        windows = len(seen) // self.length  # Rows are [T * B], so this many back is a step back.
        known = F.pad(~steps.is_first[windows:], (windows, 0))
        change = (seen - seen.roll(windows, 0)) * known[:, None]
        guesses = self.head(steps.features).float().chunk(2, -1)
        return {
            "thumbnail": _relative_error(guesses[0], seen, torch.ones_like(known)),
            "motion": _relative_error(guesses[1], change, known),
        }


def _relative_error(guess: Tensor, target: Tensor, known: Tensor) -> Tensor:
    """[N]: of `guess` [N, D] from `target` over its root mean square. Both are 0 unless `known`."""
    size = (target.square().mean(-1).sum() / known.sum().clamp(min=1)).sqrt()
    return (guess - target / (size + 1e-4)).square().mean(-1) * known


class Reward(Term):
    def forward(self, world: WorldModel, steps: Steps) -> dict[str, Tensor]:
        return {"reward": world.reward_head.loss(world.reward_head(steps.features), steps.reward)}


class Continuation(Term):
    def __init__(self, weight: float, discount: float) -> None:
        super().__init__(continuation=weight)
        self.discount = discount

    def forward(self, world: WorldModel, steps: Steps) -> dict[str, Tensor]:
        head = world.continuation_head
        assert head is not None
        return {"continuation": head.loss(head(steps.features), steps.is_terminal, self.discount)}


class Divergence(Term):
    """The KL of the posterior from the prior, once to train each, before the free nats."""

    def forward(self, world: WorldModel, steps: Steps) -> dict[str, Tensor]:
        # The recurrence used only the posterior, so the prior takes all steps at once.
        rssm, posterior = world.rssm, steps.posterior
        prior = rssm.prior(rssm.split(steps.features).h)
        sides = {
            "dynamics": (posterior.detach(), prior),
            "representation": (posterior, prior.detach()),
        }
        return {name: rssm.latent.kl(*sides[name]) for name in self.names}


class Ensemble(Term):
    """Plan2Explore (Sekar et al., 2020): predictors of z from h disagree where data is scarce.

    h has seen the last state and action, but not the observation. No gradient reaches the model.
    """

    usual_disagreement: Tensor  # Its running mean in imagination; 0 before the first update.
    drought: Tensor  # The running share of replayed steps for which the task paid nothing.

    def __init__(self, weight: float, config: ModelConfig, rssm: RSSM) -> None:
        super().__init__(ensemble=weight)
        style, width, (h_size, z_size) = config.layer, config.ensemble.width, rssm.sizes
        self.members = nn.ModuleList(
            nn.Sequential(MLP(style, h_size, width), Linear(style, width, z_size))
            for _ in range(config.ensemble.members)
        )
        self.register_buffer("usual_disagreement", torch.zeros(()))
        self.register_buffer("drought", torch.ones(()))

    def forward(self, world: WorldModel, steps: Steps) -> dict[str, Tensor]:
        h = world.rssm.split(steps.features.detach()).h
        target = world.rssm.latent.mean(steps.posterior.detach())
        errors = torch.cat([member(h).float() - target for member in self.members], -1)
        # An episode's start is chance, not something left to learn.
        return {"ensemble": errors.square().sum(-1).masked_fill(steps.is_first, 0)}

    def disagreement(self, h: Tensor) -> Tensor:
        """[N, D] -> [N]: the root of the members' variance, summed over z."""
        guesses = [member(h).float() for member in self.members]
        centre = reduce(add, guesses) / len(guesses)
        squares = torch.cat([guess - centre for guess in guesses], -1).square()
        return (squares.sum(-1) / len(guesses) + 1e-8).sqrt()


def build_terms(model: ModelConfig, learner: LearnerConfig, world: WorldModel) -> nn.ModuleDict:
    """Those that have a weight above 0."""
    weights, has_images = learner.weights, world.decoder.image is not None
    objective = model.image.objective if has_images else None
    terms = {
        "reconstruction": Reconstruction(
            **{kind: getattr(weights, kind) for kind in world.decoder.kinds if kind != "image"}
        ),
        "image": (ImageReconstruction if objective == "reconstruction" else Illustration)(
            image=weights.image * has_images
        ),
        "reward": Reward(reward=weights.reward),
        "continuation": Continuation(
            weights.continuation * model.continuation.enabled, learner.discount
        ),
        "divergence": Divergence(dynamics=weights.dynamics, representation=weights.representation),
    }
    built = {name: term for name, term in terms.items() if term.names}
    # Those with weights of their own are there at any loss weight, since a resume may change that.
    if objective == "thumbnail":
        built["thumbnail"] = ThumbnailPrediction(learner, model, world)
    if objective == "agreement":
        built["agreement"] = Agreement(weights.agreement, model, world)
    if model.ensemble.members:
        built["ensemble"] = Ensemble(weights.ensemble, model, world.rssm)
    return nn.ModuleDict(built)
