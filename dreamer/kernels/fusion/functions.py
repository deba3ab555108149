"""Drop-in replacements for row-wise functions and recurrences, traced when first called."""

import logging
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import has_torch_function
from torch.utils._pytree import TreeSpec, tree_flatten

from dreamer.kernels.fusion.graph import Untraceable
from dreamer.kernels.fusion.program import Program, Tensors
from dreamer.kernels.fusion.recording import unrecorded
from dreamer.models.user_parts import UserPart
from dreamer.system.snapshot import Snapshot

log = logging.getLogger(__name__)


class _Programs:
    """One for each kind of arguments; None where the kernels cannot do what the function does."""

    def __init__(self, source: Any, constants: Tensors, threads: int, recurrent: bool) -> None:
        self._source, self._settings = source, (constants, recurrent, threads)
        self._programs: dict[Hashable, Program | None] = {}

    def find(
        self,
        function: Callable[..., Tensors],
        rows: Sequence[tuple[torch.Size, torch.dtype, bool]],
        structure: Hashable = None,
    ) -> Program | None:
        """`rows` has each argument's shape per row, its type, and whether it wants a gradient."""
        gradients = torch.is_grad_enabled()
        key = (gradients, torch.is_autocast_enabled("cpu"), structure, *rows)
        if key not in self._programs:
            with unrecorded(), torch.inference_mode(False), torch.set_grad_enabled(gradients):
                examples = [
                    torch.zeros(
                        (1, *shape),
                        dtype=torch.float32 if dtype == torch.bfloat16 else dtype,
                        requires_grad=wanted and gradients,
                    )
                    for shape, dtype, wanted in rows
                ]
                before = Snapshot({"function": self._source}, skipped=(UserPart,))
                try:
                    self._programs[key] = Program(function, examples, *self._settings)
                    if changed := before.changed():
                        raise Untraceable(f"an effect on {changed[0]}")
                except Untraceable as error:
                    log.debug("%s runs in torch, as it has %s", function, error)
                    self._programs[key] = None
                    before.restore()
        return self._programs[key]


class FusedFunction:
    """`function` treats each row on its own, and reads no tensors but arguments and `constants`.

    Arguments and results are tensors, or tuples or dictionaries of them. All start with the same
    `row_axes`: by default, all axes of the first but its last. Results are float32.
    Inside another fused function, it becomes part of that one. Under `least_rows`, it is torch's.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        constants: Tensors,
        threads: int,
        row_axes: int = -1,
        least_rows: int = 1,
    ) -> None:
        self._function, self._row_axes, self._least_rows = function, row_axes, least_rows
        self._programs = _Programs(function, constants, threads, recurrent=False)
        self._structures: dict[TreeSpec | None, TreeSpec] = {}  # Of the results, by the arguments'.

    def __call__(self, *arguments: Any) -> Any:
        flat = all(isinstance(x, Tensor) for x in arguments)  # Spares a third of a small call.
        inputs, structure = (arguments, None) if flat else tree_flatten(arguments)
        leading = inputs[0].shape[: self._row_axes]
        if _suit(inputs, leading) and leading.numel() >= self._least_rows:
            rows = [(x.shape[len(leading) :], x.dtype, x.requires_grad) for x in inputs]
            if program := self._programs.find(partial(self._flat, structure), rows, structure):
                return self._structures[structure].unflatten(program(leading, *inputs))
        return self._function(*arguments)

    def _flat(self, structure: TreeSpec | None, *inputs: Tensor) -> Tensors:
        arguments = inputs if structure is None else structure.unflatten(inputs)
        results, self._structures[structure] = tree_flatten(self._function(*arguments))
        return results


class FusedRecurrence:
    """`plain(step, features [N, F], inputs [T, N, ...])`, with all steps in one call."""

    def __init__(
        self,
        plain: Callable[..., tuple[Tensor, ...]],
        step: Callable[[Tensor, tuple[Tensor, ...]], tuple[Tensor, tuple[Tensor, ...]]],
        constants: Tensors,
        threads: int,
        carries_gradient: bool,
    ) -> None:
        self._plain, self._step, self._carries_gradient = plain, step, carries_gradient
        self._programs = _Programs(step, constants, threads, recurrent=True)

    def __call__(self, features: Tensor, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        leading = torch.Size((len(inputs[0]), len(features)))
        if _suit(inputs, leading):
            rows = [(features.shape[1:], features.dtype, self._carries_gradient)]
            rows += [(x.shape[2:], x.dtype, x.requires_grad) for x in inputs]
            if program := self._programs.find(self._flat_step, rows):
                return program(leading, features, *inputs)
        return self._plain(self._step, features, inputs)

    def _flat_step(self, features: Tensor, *inputs: Tensor) -> Tensors:
        following, outputs = self._step(features, inputs)
        if following.requires_grad > features.requires_grad or following.shape != features.shape:
            raise Untraceable("features that change from step to step")
        return following, *outputs


def _suit(inputs: Tensors, leading: torch.Size) -> bool:
    return (
        not has_torch_function(inputs)
        and leading.numel() > 0
        and all(x.is_cpu and x.shape[: len(leading)] == leading for x in inputs)
    )
