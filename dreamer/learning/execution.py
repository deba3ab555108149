"""Ways to run the same torch code: as written, in our CPU kernels, or compiled by torch."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from dreamer.learning.recurrence import Recurrence, loop
from dreamer.maths.fusion.functions import FusedRecurrence
from dreamer.maths.fusion.optimiser import FusedStep
from dreamer.maths.optimiser import Optimiser
from dreamer.models.deferred import Deferred, deferring
from dreamer.models.fused import Function, constants_of, fused_rowwise, with_fused_blocks
from dreamer.system.devices import Placement


class Execution(Protocol):
    """`parts` are a function's first arguments: modules and settings that never change.

    A recurrence's first features are a constant. `carries_gradient` says if later ones have one.
    """

    compiled: bool

    def stage(self, function: Function, *parts: Any) -> Function: ...

    def rowwise(self, function: Function, *parts: Any) -> Function:
        """A stage over tensors [N, ...] that treats each of the N rows on its own."""

    def recurrence(self, step: Function, *parts: Any, carries_gradient: bool) -> Recurrence: ...

    def differentiation(self, optimisers: Sequence[Optimiser]) -> Callable[[Tensor], None]:
        """A function that leaves a loss's gradient in `optimisers`."""

    def optimiser_step(self, optimiser: Optimiser, dtype: torch.dtype) -> Callable[[Tensor], None]:
        """`dtype` is the least precision in which it may multiply matrices."""


class Plain:
    compiled = False

    def __init__(self, placement: Placement) -> None:
        self._dtype, self._defer = placement.dtype, placement.device.type == "cuda"

    def stage(self, function: Function, *parts: Any) -> Function:
        return partial(function, *parts)

    def rowwise(self, function: Function, *parts: Any) -> Function:
        return self.stage(function, *parts)

    def recurrence(self, step: Function, *parts: Any, carries_gradient: bool) -> Recurrence:
        views: list[Any] = []
        layers: list[Deferred] = []
        for part in parts:
            if self._defer and isinstance(part, nn.Module):
                part, own = deferring(part, self._dtype)
                layers += own
            views.append(part)
        return partial(loop, self.stage(step, *views), deferred=layers)

    def differentiation(self, optimisers: Sequence[Optimiser]) -> Callable[[Tensor], None]:
        parameters = [p for each in optimisers for p in each.parameters]
        gradients = [g for each in optimisers for g in each.gradients]

        def differentiate(loss: Tensor) -> None:
            found = torch.autograd.grad(loss, parameters, materialize_grads=True)
            torch._foreach_copy_(gradients, found)

        return differentiate

    def optimiser_step(self, optimiser: Optimiser, dtype: torch.dtype) -> Callable[[Tensor], None]:
        return optimiser.step


class Fused:
    """Each recurrence and each row-wise stage is one call of the kernels. Torch does the rest."""

    compiled = True

    def __init__(self, threads: int) -> None:
        self._threads = threads

    def stage(self, function: Function, *parts: Any) -> Function:
        return with_fused_blocks(function, parts, self._threads)

    def rowwise(self, function: Function, *parts: Any) -> Function:
        return fused_rowwise(function, parts, self._threads)

    def recurrence(self, step: Function, *parts: Any, carries_gradient: bool) -> Recurrence:
        step, constants = self.stage(step, *parts), constants_of(parts)
        if constants is None:
            return partial(loop, step)
        return FusedRecurrence(loop, step, constants, self._threads, carries_gradient)

    def differentiation(self, optimisers: Sequence[Optimiser]) -> Callable[[Tensor], None]:
        for each in optimisers:  # The kernels and torch both add to these.
            for parameter, gradient in zip(each.parameters, each.gradients, strict=True):
                parameter.grad = gradient

        def differentiate(loss: Tensor) -> None:
            for each in optimisers:
                each.gradient.zero_()
            loss.backward()

        return differentiate

    def optimiser_step(self, optimiser: Optimiser, dtype: torch.dtype) -> Callable[[Tensor], None]:
        return FusedStep(optimiser, self._threads, dtype == torch.bfloat16)


class Compiled(Plain):
    """Each stage, and one step of each recurrence, so that compiling does not grow with length."""

    compiled = True

    def __init__(self, placement: Placement, backend: Any = "inductor") -> None:
        super().__init__(placement)
        self._defer = True
        # With `fullgraph`, a graph break or reaching the recompile limit is an error.
        self._compile = cache(
            partial(torch.compile, backend=backend, fullgraph=True, dynamic=False)
        )

    def stage(self, function: Function, *parts: Any) -> Function:
        return partial(self._compile(function), *parts)

    def recurrence(self, step: Function, *parts: Any, carries_gradient: bool) -> Recurrence:
        recurrence = super().recurrence(step, *parts, carries_gradient=carries_gradient)

        def from_features_like_later_ones(features: Tensor, inputs: tuple[Tensor, ...]) -> Any:
            """Otherwise the step would compile twice."""
            features = features.detach().clone(memory_format=torch.contiguous_format)
            return recurrence(features.requires_grad_(carries_gradient), inputs)

        return from_features_like_later_ones

    def optimiser_step(self, optimiser: Optimiser, dtype: torch.dtype) -> Callable[[Tensor], None]:
        return partial(optimiser.step, compiler=self._compile)
