"""The named terms whose weighted sum trains the world model."""

from functools import reduce
from operator import add
from typing import NamedTuple

import torch
from torch import Tensor, nn

from dreamer.models.layers import MLP, Linear
from dreamer.models.rssm import RSSM
from dreamer.models.world import WorldModel
from dreamer.settings.config import LearnerConfig, ModelConfig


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

    It treats each row on its own, so that all terms fuse into one call of the kernels.
    """

    def __init__(self, **weights: float) -> None:
        super().__init__()
        self.names = tuple(name for name, weight in weights.items() if weight)

    def forward(self, world: WorldModel, steps: Steps) -> dict[str, Tensor]:
        raise NotImplementedError


class Reconstruction(Term):
    """The decoder's error, for each kind of observation."""

    def forward(self, world: WorldModel, steps: Steps) -> dict[str, Tensor]:
        targets = world.encoder.targets({key: steps.observation[key] for key in self.names})
        return world.decoder.losses(world.rssm.split(steps.features), targets)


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
    weights = learner.weights
    terms = {
        "reconstruction": Reconstruction(
            **{kind: getattr(weights, kind) for kind in world.decoder.kinds}
        ),
        "reward": Reward(reward=weights.reward),
        "continuation": Continuation(
            weights.continuation * model.continuation.enabled, learner.discount
        ),
        "divergence": Divergence(dynamics=weights.dynamics, representation=weights.representation),
    }
    built = {name: term for name, term in terms.items() if term.names}
    if model.ensemble.members:  # At any weight, since a resume may change that.
        built["ensemble"] = Ensemble(weights.ensemble, model, world.rssm)
    return nn.ModuleDict(built)
