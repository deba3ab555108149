"""Two ways to run a recurrent step over time."""

from collections.abc import Callable

import torch
from torch import Tensor

# (features [N, F], inputs of one step) -> (next features, outputs of that step)
Step = Callable[[Tensor, tuple[Tensor, ...]], tuple[Tensor, tuple[Tensor, ...]]]
# (first features, inputs [T, ...]) -> (features after each step [T, N, F], *outputs [T, ...])
Rollout = Callable[[Tensor, tuple[Tensor, ...]], tuple[Tensor, ...]]


def loop(step: Step, features: Tensor, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """A Python loop. Compile `step` to use it."""
    results = []
    for step_inputs in zip(*(sequence.unbind() for sequence in inputs), strict=True):
        features, outputs = step(features, step_inputs)
        results.append((features, *outputs))
    return tuple(torch.stack(sequence) for sequence in zip(*results, strict=True))


def scan(step: Step, features: Tensor, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """One operator for the whole sequence. Compile this function to use it."""
    from torch._higher_order_ops.scan import scan as torch_scan

    def body(carry: Tensor, step_inputs: tuple[Tensor, ...]) -> tuple[Tensor, tuple[Tensor, ...]]:
        carry, outputs = step(carry, step_inputs)
        # A scan's outputs may not alias each other.
        return carry, tuple(output.clone() for output in (carry, *outputs))

    return torch_scan(body, features, inputs)[1]
