"""Adam, LaProp and Muon with flat state, and a step that a tensor can veto.

`torch.optim` has no LaProp, and cannot skip a step without asking the device first. With flat
state a step is a dozen kernels, however many parameters there are.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from dreamer.maths.orthogonal import orthogonalised
from dreamer.settings.algorithm import OptimiserConfig

BETA1, BETA2 = 0.9, 0.999
MIN_WEIGHT_NORM = 1e-3
MUON_MIN_SIDE = 16
MUON_STEP_RMS = 0.3  # Near that of Adam's steps, so that one learning rate serves both.


class Optimiser:
    """Fill `gradients`, then call `clip` and `step`.

    Adam clips the norm of the whole gradient to `config.clip`. LaProp clips each tensor's to
    `config.clip` times the norm of its weights. Muon is Adam, except that weight matrices follow
    their orthogonalised Nesterov momentum.
    """

    def __init__(
        self, parameters: Iterable[nn.Parameter], config: OptimiserConfig, lr: float
    ) -> None:
        self.parameters, self.config, self.lr = list(parameters), config, lr
        size = sum(parameter.numel() for parameter in self.parameters)
        self.gradient, self.momentum, self.square, self._change = (
            self.parameters[0].new_zeros(size) for _ in range(4)
        )
        self.steps = self.gradient.new_zeros(())
        self.lr_scale = self.gradient.new_ones(())  # A tensor, for captured updates.
        self.gradients, self._changes = self._views(self.gradient), self._views(self._change)
        self._matrices = [each.flatten(1) for each in self._changes if self.orthogonalises(each)]

    def orthogonalises(self, parameter: Tensor) -> bool:
        side = min(len(parameter), parameter[0].numel()) if parameter.ndim > 1 else 1
        return self.config.rule == "muon" and side >= MUON_MIN_SIDE

    @torch.no_grad()
    def clip(self, limit: Tensor | None = None) -> Tensor:
        """Clip the gradient in place, also to any `limit`, and return its norm beforehand."""
        norm = torch.linalg.vector_norm(self.gradient)
        if self.config.rule != "laprop":
            most = self.config.clip if limit is None else limit.clamp(max=self.config.clip)
            self.gradient *= (most / norm).clamp(max=1)
        else:
            limits = self.config.clip * _norms(self.parameters).clamp(min=MIN_WEIGHT_NORM)
            factors = (limits / _norms(self.gradients)).clamp(max=1)
            torch._foreach_mul_(self.gradients, factors.unbind())
        return norm

    @torch.no_grad()
    def step(self, apply: Tensor, compiler: Callable[[Any], Any] = lambda plain: plain) -> None:
        """Take a step if the boolean scalar `apply` is true; otherwise change nothing."""
        gradient, rate = compiler(Optimiser._advance)(self, apply)
        if self._matrices:
            self._follow_momentum(gradient, -rate * MUON_STEP_RMS)
        torch._foreach_add_(list(self.parameters), self._changes)

    def state_dict(self) -> dict[str, Tensor]:
        """Live tensors: copy into them to restore."""
        return {"momentum": self.momentum, "square": self.square, "steps": self.steps}

    def _advance(self, apply: Tensor) -> tuple[Tensor | None, Tensor]:
        """Update the moments and the change. Returns the gradient, for Muon, and the rate."""
        config, taken = self.config, apply.float()
        gradient = self.gradient.nan_to_num(0, 0, 0)
        rate = self.lr * self.lr_scale * taken
        if config.warmup:
            rate = rate * (self.steps / config.warmup).clamp(max=1)
        step = self.steps + 1
        self.steps += taken
        self.square.lerp_((gradient * taken).square(), (1 - BETA2) * taken)
        root = (self.square / _debias(BETA2, step)).sqrt_().add_(config.epsilon)
        if config.rule == "laprop":
            self.momentum.lerp_(gradient * taken / root, (1 - BETA1) * taken)
            direction = self.momentum
        else:
            self.momentum.lerp_(gradient, (1 - BETA1) * taken)
            direction = self.momentum / root
        torch.mul(direction, -rate / _debias(BETA1, step), out=self._change)
        return gradient * taken if config.rule == "muon" else None, rate

    def _follow_momentum(self, gradient: Tensor, rate: Tensor) -> None:
        """Replace the matrices' part of the change."""
        ahead = gradient.lerp_(self.momentum, BETA1)
        for change in self._matrices:
            matrix = ahead.as_strided(change.shape, change.stride(), change.storage_offset())
            torch.mul(orthogonalised(matrix, self.config.epsilon), rate, out=change)

    def _views(self, flat: Tensor) -> list[Tensor]:
        parts = flat.split([parameter.numel() for parameter in self.parameters])
        return [part.view_as(p) for part, p in zip(parts, self.parameters, strict=True)]


def _debias(beta: float, step: Tensor) -> Tensor:
    """1 - beta^step, without the cancellation of that form."""
    return -torch.expm1(step * torch.full_like(step, beta - 1).log1p())


def _norms(tensors: Sequence[Tensor]) -> Tensor:
    return torch.stack(torch._foreach_norm(list(tensors)))
