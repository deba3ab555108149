"""How the update's stages are run. Here they run as written; `kernels/` has the faster ways."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor

from dreamer.maths.optimiser import Optimiser

Function = Callable[..., Any]
# (features [N, F], inputs of one step) -> (next features, outputs of that step)
Step = Callable[[Tensor, tuple[Tensor, ...]], tuple[Tensor, tuple[Tensor, ...]]]
# (first features, inputs [T, ...]) -> (features after each step [T, N, F], *outputs [T, ...])
Recurrence = Callable[[Tensor, tuple[Tensor, ...]], tuple[Tensor, ...]]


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

    def stage(self, function: Function, *parts: Any) -> Function:
        return partial(function, *parts)

    def rowwise(self, function: Function, *parts: Any) -> Function:
        return self.stage(function, *parts)

    def recurrence(self, step: Function, *parts: Any, carries_gradient: bool) -> Recurrence:
        return partial(loop, self.stage(step, *parts))

    def differentiation(self, optimisers: Sequence[Optimiser]) -> Callable[[Tensor], None]:
        parameters = [p for each in optimisers for p in each.parameters]
        gradients = [g for each in optimisers for g in each.gradients]

        def differentiate(loss: Tensor) -> None:
            found = torch.autograd.grad(loss, parameters, materialize_grads=True)
            torch._foreach_copy_(gradients, found)

        return differentiate

    def optimiser_step(self, optimiser: Optimiser, dtype: torch.dtype) -> Callable[[Tensor], None]:
        return optimiser.step


def loop(step: Step, features: Tensor, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    results = []
    for step_inputs in zip(*(sequence.unbind() for sequence in inputs), strict=True):
        features, outputs = step(features, step_inputs)
        results.append((features, *outputs))
    return tuple(torch.stack(sequence) for sequence in zip(*results, strict=True))
