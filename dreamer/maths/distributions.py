"""Distributions over the last axis, in float32, that take their noise as an argument.

Those of `torch.distributions` validate their arguments, which forces a device sync, and draw
their own noise.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

Scale = Tensor | float | Callable[[Tensor], Tensor]

HALF_LOG_TWO_PI = 0.5 * math.log(2 * math.pi)


def fixed_scale(value: float) -> Callable[[Tensor], Tensor]:
    """A scale that is made where `loc` lives, so that nothing is copied from the host."""
    return lambda loc: torch.full_like(loc, value)


def normal_noise(shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
    return torch.randn(shape, generator=generator, device=generator.device)


def gumbel_noise(shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
    uniform = torch.rand(shape, generator=generator, device=generator.device)
    return uniform.clamp_(min=1e-20).log_().neg_().log_().neg_()


class IndependentNormal:
    """A diagonal Gaussian. `scale` is a tensor, a number or a callable of `loc` [..., D]."""

    def __init__(self, loc: Tensor, scale: Scale) -> None:
        self.loc = loc.float()
        if isinstance(scale, int | float):
            scale = fixed_scale(scale)
        resolved = scale if isinstance(scale, Tensor) else scale(self.loc)
        self.scale = resolved.float().expand_as(self.loc)

    def sample(self, noise: Tensor) -> Tensor:
        """Reparameterised, from standard normal noise. Zero noise gives the mode."""
        return self.loc + self.scale * noise

    def squared_distance(self, value: Tensor) -> Tensor:
        """The squared error in units of the scale, summed over the last axis."""
        return ((value - self.loc) / self.scale).square().sum(-1)

    def log_prob(self, value: Tensor) -> Tensor:
        return -0.5 * self.squared_distance(value) - (self.scale.log() + HALF_LOG_TWO_PI).sum(-1)

    def entropy(self) -> Tensor:
        return (self.scale.log() + HALF_LOG_TWO_PI + 0.5).sum(-1)

    def kl(self, other: IndependentNormal) -> Tensor:
        ratio = self.scale / other.scale
        return 0.5 * other.squared_distance(self.loc) + (0.5 * (ratio**2 - 1) - ratio.log()).sum(-1)


class TanhNormal:
    """The tanh of an `IndependentNormal`."""

    def __init__(self, loc: Tensor, scale: Scale) -> None:
        self.normal = IndependentNormal(loc, scale)

    def sample(self, noise: Tensor) -> Tensor:
        return self.normal.sample(noise).tanh()

    def log_prob(self, value: Tensor) -> Tensor:
        """Finite at ±1, which count as the nearest float32 inside the bounds."""
        inside = 1 - torch.finfo(torch.float32).eps
        return self._log_prob_before_tanh(value.float().clamp(-inside, inside).atanh())

    def log_prob_of_sample(self, noise: Tensor) -> Tensor:
        """`log_prob(sample(noise))`, exact and with a gradient even where tanh rounds to ±1."""
        return self._log_prob_before_tanh(self.normal.sample(noise))

    def _log_prob_before_tanh(self, x: Tensor) -> Tensor:
        log_slope = 2 * (math.log(2) - x - F.softplus(-2 * x))  # ln(1 - tanh² x)
        return self.normal.log_prob(x) - log_slope.sum(-1)


class OneHot:
    """Independent categorical variables with logits [..., V, C], mixed with a uniform."""

    def __init__(self, logits: Tensor, uniform_mix: float = 0.0) -> None:
        logits = logits.float()
        if uniform_mix:
            self.probs = (1 - uniform_mix) * logits.softmax(-1) + uniform_mix / logits.shape[-1]
            self.log_probs = self.probs.log()
        else:
            self.log_probs = logits.log_softmax(-1)
            self.probs = self.log_probs.exp()

    def sample(self, noise: Tensor) -> Tensor:
        """One-hot in value, with the gradient of the probabilities. Noise is Gumbel."""
        chosen = one_hot((self.log_probs + noise).argmax(-1), self.probs.shape[-1])
        return chosen + (self.probs - self.probs.detach()) if self.probs.requires_grad else chosen

    def log_prob(self, value: Tensor) -> Tensor:
        return (self.log_probs * value).sum((-2, -1))

    def entropy(self) -> Tensor:
        return -self.log_prob(self.probs)

    def kl(self, other: OneHot) -> Tensor:
        return (self.probs * (self.log_probs - other.log_probs)).sum((-2, -1))


def one_hot(index: Tensor, classes: int) -> Tensor:
    """Float32 [..., classes]. `F.one_hot` checks its input's range, which forces a sync."""
    return (index[..., None] == torch.arange(classes, device=index.device)).float()
