"""All that is learnt: the networks, the losses' own modules, and the running statistics."""

from typing import cast

import torch
from torch import Tensor, nn

from dreamer.learning.constraint import Constraint
from dreamer.learning.exploration import Ensemble
from dreamer.learning.image_terms import BarlowTwins, Relevance, ThumbnailPrediction
from dreamer.learning.magnitude import Magnitude
from dreamer.learning.user_terms import build_user_terms
from dreamer.learning.world_model import loss_weights
from dreamer.models.actor import Actor
from dreamer.models.controller import acting_tensors
from dreamer.models.heads import make_head
from dreamer.models.world import WorldModel
from dreamer.settings.algorithm import LearnerConfig, ModelConfig
from dreamer.spaces import Spaces

SCALARS = (
    "log_alpha",
    "baseline",
    "value_spread",
    "batches",
    "start_share",
    "terminal_share",
    "actor_gradient_norm",
)


class Agent(nn.Module):
    """A world model with the terms that train it, and an actor and a critic that learn in it."""

    return_range: Tensor  # [2]: moving 5th and 95th percentiles of imagined returns
    log_alpha: Tensor  # The logarithm of the tuned entropy weight over the configured one.
    baseline: Tensor  # The level of all values. The critic predicts how far a state is from it.
    value_spread: Tensor  # The running mean absolute deviation of replayed states' values.
    actor_gradient_norm: Tensor  # Its running mean; 0 before the first update.
    batches: Tensor  # Trained on so far.
    # Running shares of replayed rows: those that start an episode, those that terminate one, and
    # those that tie for the lowest reward.
    start_share: Tensor
    terminal_share: Tensor
    unrewarded: Tensor

    def __init__(
        self, config: ModelConfig, learner: LearnerConfig, spaces: Spaces, device: torch.device
    ) -> None:
        super().__init__()
        with device:
            self.world = WorldModel(config, spaces)
            style, features = config.layer, self.world.rssm.feature_size
            self.actor = Actor(style, config.actor, features, spaces)
            if config.actor.longest_hold:
                self.actor.held_share.fill_(learner.held_share)
            self.critic = make_head(style, config.critic, features)
            self.slow_critic = make_head(style, config.critic, features).requires_grad_(False)
            self.slow_critic.load_state_dict(self.critic.state_dict())
            # They are there at any loss weight, since a resume may change that.
            self.terms = nn.ModuleDict()
            if spaces.image_channels and config.image.objective == "thumbnail":
                self.terms["thumbnail"] = ThumbnailPrediction(learner, config, self.world)
            if spaces.image_channels and config.image.objective == "agreement":
                self.terms["agreement"] = BarlowTwins(config, self.world)
            if self.world.encoder.keypoints is not None:
                self.terms["relevance"] = Relevance(learner, config, self.world, spaces)
            if config.ensemble.members:
                self.terms["ensemble"] = Ensemble(config, self.world.rssm)
            if config.magnitude_width:
                self.terms["magnitude"] = Magnitude(config)
            self.user_terms = build_user_terms(learner.terms, self.world, spaces)
            self.constraint = Constraint(config, self.world) if spaces.cost_key else None
            self.register_buffer("return_range", torch.zeros(2))
            for name in SCALARS:
                self.register_buffer(name, torch.zeros(()))
            self.register_buffer("unrewarded", torch.ones(()))
        self.loss_weights = loss_weights(config, learner, spaces)
        if self.constraint is not None:
            self.loss_weights["constraint.cost"] = learner.weights.reward
        self.reconstructs_images = config.image.objective == "reconstruction"

    @property
    def ensemble(self) -> Ensemble:
        return cast(Ensemble, self.terms["ensemble"])

    @property
    def magnitude(self) -> Magnitude:
        return cast(Magnitude, self.terms["magnitude"])

    def acting_tensors(self) -> list[Tensor]:
        """What `Controller.load_flat` takes, once concatenated."""
        return acting_tensors(self.world, self.actor)

    def world_parameters(self) -> list[nn.Parameter]:
        parts = nn.ModuleList([self.world, self.terms, self.user_terms])
        return [parameter for parameter in parts.parameters() if parameter.requires_grad]
