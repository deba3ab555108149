"""The user's own losses, built from the factories that the config names."""

from collections.abc import Mapping
from typing import NamedTuple

from torch import Tensor, nn

from dreamer.errors import DreamerError
from dreamer.learning.world_model import Steps
from dreamer.models.user_parts import UserPart, read_fields, unpack, user_shape
from dreamer.models.world import WorldModel
from dreamer.settings.algorithm import TermConfig
from dreamer.spaces import Spaces

# The world model's losses give way to the user's names, so a new one breaks no program.
RESERVED = ("actor", "critic", "replay_value", "cloning", "total")


class Sizes(NamedTuple):
    """What a term's factory is given."""

    features: int
    embedding: int
    action: int
    observation: dict[str, tuple[int, ...]]


class UserTerm(UserPart):
    """A loss on whole windows, from the module that `factory(sizes)` returns."""

    def __init__(self, name: str, config: TermConfig, world: WorldModel, spaces: Spaces) -> None:
        fields = read_fields(spaces)
        shapes = {key: user_shape(field) for key, field in fields.items()}
        sizes = Sizes(world.rssm.feature_size, world.encoder.outputs, spaces.action_size, shapes)
        super().__init__(f"learner.terms.{name}.factory", config.factory, sizes)
        self._fields = {key: (field, spaces.columns(field)) for key, field in fields.items()}
        self.settle()

    def forward(self, world: WorldModel, steps: Steps) -> Tensor:
        """`steps` are [T, B, ...]. The loss may have any shape; its mean counts."""
        by_key = {key: unpack(steps.observation, *at) for key, at in self._fields.items()}
        loss = self.module(world, steps._replace(observation=by_key))
        if not (isinstance(loss, Tensor) and loss.is_floating_point()):
            found = loss.dtype if isinstance(loss, Tensor) else type(loss).__name__
            raise DreamerError(f"{self.setting} must give a tensor of floats, not {found}.")
        return loss.float()


def build_user_terms(
    configs: Mapping[str, TermConfig], world: WorldModel, spaces: Spaces
) -> nn.ModuleDict:
    """Those that have a weight above 0."""
    terms = nn.ModuleDict()
    for name in sorted(configs):  # The optimiser's state is stored in this order.
        if name in RESERVED:
            raise DreamerError(f"learner.terms.{name} is the name of a built-in loss. Rename it.")
        if configs[name].weight:
            # Past `add_module`, which refuses such names as `values` and `train`.
            terms._modules[name] = UserTerm(name, configs[name], world, spaces)
    return terms
