"""The named terms whose weighted sum trains the world model."""

from typing import NamedTuple

from torch import Tensor, nn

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
    return nn.ModuleDict({name: term for name, term in terms.items() if term.names})
