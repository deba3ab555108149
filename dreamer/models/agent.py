"""The networks put together: a controller that acts, and an agent that can also learn."""

import torch
from torch import Tensor, nn

from dreamer.models.actor import Actor
from dreamer.models.heads import ContinuationHead, make_head
from dreamer.models.observations import Decoder, Encoder, unit_moments
from dreamer.models.rssm import RSSM
from dreamer.settings.config import ModelConfig
from dreamer.spaces import Spaces


class Controller(nn.Module):
    """The parts that choose actions. Collectors and exported policies hold only these."""

    def __init__(self, config: ModelConfig, spaces: Spaces, device: torch.device) -> None:
        super().__init__()
        with device:
            self.encoder = Encoder(config, spaces)
            self.rssm = RSSM(
                config.layer, config.rssm, spaces.action_size, self.encoder.outputs, device
            )
            self.actor = Actor(config.layer, config.actor, self.rssm.feature_size, spaces)
        self._acting_keys = list(self.state_dict())

    def acting_tensors(self) -> list[Tensor]:
        """Live views of all that acting depends on, in a fixed order."""
        tensors = self.state_dict()
        return [tensors[key].view(-1) for key in self._acting_keys]

    def load_flat(self, weights: Tensor) -> None:
        """Take a concatenation of `acting_tensors`."""
        tensors = self.acting_tensors()
        torch._foreach_copy_(
            tensors, weights.to(tensors[0].device).split([len(t) for t in tensors])
        )


class Agent(Controller):
    reward_moments: Tensor  # [3, 1]
    return_range: Tensor  # [2]: moving 5th and 95th percentiles of imagined returns

    def __init__(self, config: ModelConfig, spaces: Spaces, device: torch.device) -> None:
        super().__init__(config, spaces, device)
        style, features = config.layer, self.rssm.feature_size
        with device:
            self.decoder = Decoder(config, spaces, self.rssm.sizes)
            self.reward = make_head(style, config.reward, features)
            self.continuation = None
            if config.continuation.enabled:
                self.continuation = ContinuationHead(style, config.continuation, features)
            self.critic = make_head(style, config.critic, features)
            self.slow_critic = make_head(style, config.critic, features).requires_grad_(False)
            self.slow_critic.load_state_dict(self.critic.state_dict())
            self.register_buffer("reward_moments", unit_moments(1))
            self.register_buffer("return_range", torch.zeros(2))

    def world_parameters(self) -> list[nn.Parameter]:
        parts = (self.encoder, self.rssm, self.decoder, self.reward, self.continuation)
        return [p for part in parts if part is not None for p in part.parameters()]
