"""The recurrent state-space model, one step at a time."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from dreamer.models.cells import CELLS
from dreamer.models.latents import make_latent
from dreamer.models.layers import MLP, Linear
from dreamer.settings.algorithm import LayerConfig, RSSMConfig


class State(NamedTuple):
    h: Tensor  # [..., D], recurrent
    z: Tensor  # [..., Z], sampled

    def features(self) -> Tensor:
        """[..., D + Z], which every head reads."""
        return torch.cat([self.h, self.z], -1)


class RSSM(nn.Module):
    """The recurrent state-space model of PlaNet (Hafner et al., 2019)."""

    def __init__(
        self, style: LayerConfig, config: RSSMConfig, action_size: int, embedding_size: int
    ) -> None:
        super().__init__()
        self.latent = make_latent(config)
        self.sizes = (config.recurrent, self.latent.size)
        self.feature_size = sum(self.sizes)
        self.cell = CELLS[config.cell](style, config, self.latent.size, action_size)
        self.prior = nn.Sequential(
            MLP(style, config.recurrent, config.width, config.prior_layers),
            Linear(style, config.width, self.latent.stats_size),
        )
        self.posterior = nn.Sequential(
            MLP(style, config.recurrent + embedding_size, config.width),
            Linear(style, config.width, self.latent.stats_size),
        )

    def initial(self, batch_size: int) -> State:
        weight = next(self.parameters())
        return State(*(weight.new_zeros(batch_size, size) for size in self.sizes))

    def split(self, features: Tensor) -> State:
        """The inverse of `State.features`."""
        return State(*features.split(self.sizes, -1))

    def observe(
        self, state: State, last_action: Tensor, embedding: Tensor, is_first: Tensor, noise: Tensor
    ) -> tuple[State, Tensor]:
        """The posterior state and its stats, after seeing `embedding` [N, E].

        `last_action` [N, A] led to it. Rows where `is_first` [N] start from zeros. Noise is [N, Z].
        """
        h, z, last_action = (x.masked_fill(is_first[:, None], 0) for x in (*state, last_action))
        h = self._advance(State(h, z), last_action)
        stats = self.posterior(torch.cat([h.to(embedding.dtype), embedding], -1))
        return State(h, self.latent.sample(stats, noise)), stats

    def imagine(self, state: State, action: Tensor, noise: Tensor) -> State:
        """The prior state after `action` [N, A]. Noise is [N, Z]."""
        h = self._advance(state, action)
        return State(h, self.latent.sample(self.prior(h), noise))

    def _advance(self, state: State, action: Tensor) -> Tensor:
        return self.cell(state.h, state.z, action / action.detach().abs().clamp(min=1))
