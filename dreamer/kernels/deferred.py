"""Layers for a recurrence on a GPU, whose parameters get their gradient once for all steps.

Plain autograd casts each weight, and adds up a gradient of its size, at every step. With 16 rows a
step, that traffic costs more than the products. Here a step sees a constant weight, and a `tap`
in place of the bias. The taps' gradients are the outputs', from which the weight's follows.
"""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dreamer.kernels.fused import is_hooked
from dreamer.models import layers
from dreamer.models.layers import BlockLinear, Linear, RMSNorm
from dreamer.models.views import M, class_of, overriding, view_of
from dreamer.settings.algorithm import GROUPS


class Deferred(nn.Module):
    """Call `begin`, then for each step the layer, exactly once, and `advance`."""

    tap: Tensor  # [N, outputs]

    def begin(self, steps: int, rows: int) -> None:
        self._taps = list(self._all_taps(steps, rows).unbind())
        self.tap = self._taps.pop(0)

    def advance(self) -> None:
        # The last tap would keep its autograd graph, and with it a CUDA stream, alive.
        self.tap = self._taps.pop(0) if self._taps else self.tap.detach()

    def _all_taps(self, steps: int, rows: int) -> Tensor:
        raise NotImplementedError


class DeferredNorm(Deferred):
    def __init__(self, layer: RMSNorm, _: torch.dtype) -> None:
        super().__init__()
        self.gain = layer.gain

    def forward(self, x: Tensor) -> Tensor:
        normalised = F.rms_norm(x.float(), x.shape[-1:], None, layers.NORM_EPSILON)
        return (normalised * self.tap).to(x.dtype)

    def _all_taps(self, steps: int, rows: int) -> Tensor:
        return self.gain.expand(steps, rows, -1)


class DeferredLinear(Deferred):
    def __init__(self, layer: Linear | BlockLinear, dtype: torch.dtype) -> None:
        super().__init__()
        self.weight, self.bias, self.dtype = layer.weight, layer.bias, dtype
        self._latest: tuple[Tensor, ...] = ()

    def forward(self, *inputs: Tensor) -> Tensor:
        inputs = tuple(x.to(self.dtype) for x in inputs)
        if self.weight.requires_grad:
            self._latest = tuple(x.detach() for x in inputs)
        return self._product(*inputs) + self.tap

    def advance(self) -> None:
        super().advance()
        self._inputs.append(self._latest)
        self._latest = ()

    def weight_gradient(self, gradient: Tensor, *inputs: Tensor) -> Tensor:
        """From the outputs' gradient and the inputs, over all steps' rows."""
        return gradient.T @ inputs[0]

    def _product(self, *inputs: Tensor) -> Tensor:
        return F.linear(inputs[0], self._constant)

    def _all_taps(self, steps: int, rows: int) -> Tensor:
        self._constant = self.weight.detach().to(self.dtype)
        self._inputs: list[tuple[Tensor, ...]] = []
        return _Taps.apply(self.weight, self.bias, self, self._inputs, (steps, rows))


class DeferredBlockLinear(DeferredLinear):
    def weight_gradient(self, gradient: Tensor, *inputs: Tensor) -> Tensor:
        own, *shared = inputs
        parts = [torch.bmm(_by_group(own).mT, _by_group(gradient)).transpose(0, 1)]
        return torch.cat(parts + [(x.T @ gradient).unflatten(1, (GROUPS, -1)) for x in shared])

    def _product(self, *inputs: Tensor) -> Tensor:
        return BlockLinear.product(self._constant, *inputs)


class _Taps(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        weight: Tensor,
        bias: Tensor,
        layer: DeferredLinear,
        inputs: list[tuple[Tensor, ...]],
        shape: tuple[int, int],
    ) -> Tensor:
        ctx.layer, ctx.inputs = layer, inputs  # The steps have yet to fill the list.
        return bias.to(layer.dtype, copy=True).expand(*shape, -1)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        gradient, inputs = gradient.flatten(0, 1), map(torch.cat, zip(*ctx.inputs, strict=True))
        weight = ctx.layer.weight_gradient(gradient, *inputs)
        return weight, gradient.sum(0, dtype=torch.float32), None, None, None


def _by_group(x: Tensor) -> Tensor:
    """[N, GROUPS * W] -> [GROUPS, N, W]"""
    return x.unflatten(1, (GROUPS, -1)).transpose(0, 1)


DEFERRED: dict[type, Any] = {
    RMSNorm: DeferredNorm,
    Linear: DeferredLinear,
    BlockLinear: DeferredBlockLinear,
}


@torch.no_grad()
@torch.autocast("cpu", enabled=False)
def _computes_alike(view: nn.Module) -> bool:
    """Deferred layers restate `forward`, which may have been edited. Tried small, on the CPU."""
    is_bare = {name for name, _ in view.named_parameters()} <= {"weight", "bias", "gain"}
    if not is_bare or view._buffers or "forward" in vars(view) or is_hooked(view):
        return False
    randn = partial(torch.randn, generator=torch.Generator().manual_seed(0))
    shapes = {1: (GROUPS,), 2: (GROUPS, GROUPS), 3: (1, GROUPS, 1)}
    parameters = {name: randn(shapes[p.ndim]) for name, p in view.named_parameters()}
    small, x = overriding(view, _parameters=parameters), 10 * randn(4, GROUPS)
    deferred = DEFERRED[class_of(view)](small, torch.float32)
    deferred.begin(1, len(x))
    return torch.allclose(deferred(x), small(x), atol=1e-4)


def deferring(module: M, dtype: torch.dtype) -> tuple[M, list[Deferred]]:
    """A view of `module` for use in one recurrence, and its deferred layers."""

    def replace(view: Any) -> nn.Module:
        if class_of(view) in DEFERRED and _computes_alike(view):
            return DEFERRED[class_of(view)](view, dtype)
        return view

    view = view_of(module, replace)
    return view, [layer for layer in view.modules() if isinstance(layer, Deferred)]
