"""Running a recurrent step over time in torch."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from dreamer.models.deferred import Deferred

# (features [N, F], inputs of one step) -> (next features, outputs of that step)
Step = Callable[[Tensor, tuple[Tensor, ...]], tuple[Tensor, tuple[Tensor, ...]]]
# (first features, inputs [T, ...]) -> (features after each step [T, N, F], *outputs [T, ...])
Recurrence = Callable[[Tensor, tuple[Tensor, ...]], tuple[Tensor, ...]]


def loop(
    step: Step, features: Tensor, inputs: tuple[Tensor, ...], deferred: Sequence[Deferred] = ()
) -> tuple[Tensor, ...]:
    """`deferred` lists the layers of that kind that `step` calls."""
    for layer in deferred:
        layer.begin(len(inputs[0]), len(features))
    results = []
    for step_inputs in zip(*(sequence.unbind() for sequence in inputs), strict=True):
        features, outputs = step(features, step_inputs)
        results.append((features, *outputs))
        for layer in deferred:
            layer.advance()
    return tuple(torch.stack(sequence) for sequence in zip(*results, strict=True))
