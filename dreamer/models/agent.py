"""The networks put together: a controller that acts, and an agent that can also learn."""

import dataclasses
from typing import cast

import torch
from torch import Tensor, nn

from dreamer.models.actor import Actor
from dreamer.models.heads import make_head
from dreamer.models.terms import Ensemble, build_terms
from dreamer.models.user_parts import build_user_terms
from dreamer.models.world import StateEstimator, WorldModel
from dreamer.settings.config import LearnerConfig, ModelConfig
from dreamer.spaces import Spaces

# The optimiser does not mind the scale of a decoder's own gradient, but the model shares its clip.
ILLUSTRATION_WEIGHT = 0.01


class Controller(nn.Module):
    """The parts that choose actions. Collectors and exported policies hold only these."""

    def __init__(self, config: ModelConfig, spaces: Spaces, device: torch.device) -> None:
        super().__init__()
        with device:
            self.world = StateEstimator(config, spaces)
            self.actor = Actor(config.layer, config.actor, self.world.rssm.feature_size, spaces)
        self.eval()

    def acting_tensors(self) -> list[Tensor]:
        """Live views of all that acting depends on, in a fixed order."""
        return _acting_tensors(self.world, self.actor)

    def load_flat(self, weights: Tensor) -> None:
        """Take a concatenation of `acting_tensors`."""
        tensors = self.acting_tensors()
        torch._foreach_copy_(
            tensors, weights.to(tensors[0].device).split([len(t) for t in tensors])
        )


class Agent(nn.Module):
    """A world model with the terms that train it, and an actor and a critic that learn in it."""

    return_range: Tensor  # [2]: moving 5th and 95th percentiles of imagined returns
    entropy_gain: Tensor  # The logarithm of the tuned entropy weight over the configured one.

    def __init__(
        self, config: ModelConfig, learner: LearnerConfig, spaces: Spaces, device: torch.device
    ) -> None:
        super().__init__()
        with device:
            self.world = WorldModel(config, spaces)
            style, features = config.layer, self.world.rssm.feature_size
            self.actor = Actor(style, config.actor, features, spaces)
            self.critic = make_head(style, config.critic, features)
            self.slow_critic = make_head(style, config.critic, features).requires_grad_(False)
            self.slow_critic.load_state_dict(self.critic.state_dict())
            self.terms = build_terms(config, learner, self.world)
            self.user_terms = build_user_terms(learner.terms, self.world, spaces)
            self.register_buffer("return_range", torch.zeros(2))
            self.register_buffer("entropy_gain", torch.zeros(()))
        # Which choices are legal is predicted like any other discrete observation.
        self.loss_weights = dataclasses.asdict(learner.weights) | {"mask": learner.weights.category}
        if learner.vector_limit and spaces.vector_size > learner.vector_limit:
            self.loss_weights["vector"] *= learner.vector_limit / spaces.vector_size
        if spaces.image_channels:
            self.loss_weights["representation"] *= learner.image_compression
        if config.image.objective != "reconstruction":
            self.loss_weights["image"] *= ILLUSTRATION_WEIGHT
        self.loss_weights["cloning"] = 1.0  # Its weight comes with each window.
        self.loss_weights |= {name: term.weight for name, term in learner.terms.items()}

    @property
    def ensemble(self) -> Ensemble:
        return cast(Ensemble, self.terms["ensemble"])

    def acting_tensors(self) -> list[Tensor]:
        """What `Controller.load_flat` takes, once concatenated."""
        return _acting_tensors(self.world, self.actor)

    def world_parameters(self) -> list[nn.Parameter]:
        parts = nn.ModuleList([self.world, self.terms, self.user_terms])
        return [parameter for parameter in parts.parameters() if parameter.requires_grad]


def _acting_tensors(world: StateEstimator, actor: Actor) -> list[Tensor]:
    parts = (world.encoder, world.rssm, actor)
    return [tensor.view(-1) for part in parts for tensor in part.state_dict().values()]
