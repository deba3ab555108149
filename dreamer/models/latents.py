"""Families for the sampled part z of the state. `stats` are a network's raw outputs."""

from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from dreamer.maths.distributions import (
    IndependentNormal,
    OneHot,
    gumbel_noise,
    normal_noise,
    one_hot,
)
from dreamer.settings.algorithm import RSSMConfig

UNIFORM_MIX = 0.01


class Latent(Protocol):
    size: int  # Of z and of its noise.
    stats_size: int

    def noise(self, shape: tuple[int, ...], generator: torch.Generator) -> Tensor: ...

    def sample(self, stats: Tensor, noise: Tensor) -> Tensor:
        """[..., stats_size], [..., size] -> [..., size]. Zero noise gives the mode."""

    def mean(self, stats: Tensor) -> Tensor:
        """[..., stats_size] -> [..., size]"""

    def kl(self, stats: Tensor, other_stats: Tensor) -> Tensor:
        """Summed over the variables."""

    def pack(self, z: Tensor) -> Tensor:
        """The form that replay stores."""

    def unpack(self, stored: Tensor) -> Tensor: ...


class GaussianLatent:
    def __init__(self, config: RSSMConfig) -> None:
        self.size, self.stats_size = config.variables, 2 * config.variables
        self._config = config

    def noise(self, shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
        return normal_noise((*shape, self.size), generator)

    def sample(self, stats: Tensor, noise: Tensor) -> Tensor:
        return self._distribution(stats).sample(noise)

    def mean(self, stats: Tensor) -> Tensor:
        return stats.float()[..., : self.size]

    def kl(self, stats: Tensor, other_stats: Tensor) -> Tensor:
        return self._distribution(stats).kl(self._distribution(other_stats))

    def pack(self, z: Tensor) -> Tensor:
        return z

    def unpack(self, stored: Tensor) -> Tensor:
        return stored

    def _distribution(self, stats: Tensor) -> IndependentNormal:
        mean, raw = stats.float().chunk(2, -1)
        std = 2 * torch.sigmoid(raw / 2) if self._config.deviation == "sigmoid" else F.softplus(raw)
        return IndependentNormal(mean, std + self._config.min_std)


class CategoricalLatent:
    def __init__(self, config: RSSMConfig) -> None:
        self.size = self.stats_size = config.variables * config.classes
        self._shape = (config.variables, config.classes)

    def noise(self, shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
        return gumbel_noise((*shape, self.size), generator)

    def sample(self, stats: Tensor, noise: Tensor) -> Tensor:
        return self._distribution(stats).sample(noise.unflatten(-1, self._shape)).flatten(-2)

    def mean(self, stats: Tensor) -> Tensor:
        return self._distribution(stats).probs.flatten(-2)

    def kl(self, stats: Tensor, other_stats: Tensor) -> Tensor:
        return self._distribution(stats).kl(self._distribution(other_stats))

    def pack(self, z: Tensor) -> Tensor:
        return z.unflatten(-1, self._shape).argmax(-1).to(torch.uint8)

    def unpack(self, stored: Tensor) -> Tensor:
        return one_hot(stored, self._shape[1]).flatten(-2)

    def _distribution(self, stats: Tensor) -> OneHot:
        return OneHot(stats.unflatten(-1, self._shape), UNIFORM_MIX)


def make_latent(config: RSSMConfig) -> Latent:
    return GaussianLatent(config) if config.latent == "gaussian" else CategoricalLatent(config)
