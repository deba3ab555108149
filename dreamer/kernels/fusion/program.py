"""A traced function as one autograd node."""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from dreamer.kernels.fusion.assembly import Assembly
from dreamer.kernels.fusion.derivatives import Backward
from dreamer.kernels.fusion.graph import Graph, Place
from dreamer.kernels.fusion.tracing import Tracer

Tensors = Sequence[Tensor]


class Program:
    """`function` maps tensors [rows, ...] to such tensors, and treats each row on its own.

    `examples` are its arguments for one row. `constants` are all other tensors that it may read.
    If `recurrent`, a call runs it over time, with its first result as the next first argument.

    Parameters' gradients bypass autograd: they are added to the `grad` that each had when traced.
    If it is made under autocast, its products are in bfloat16 on the CPUs where that is faster.
    """

    def __init__(
        self,
        function: Callable[..., Tensors],
        examples: Tensors,
        constants: Tensors,
        recurrent: bool,
        threads: int,
    ) -> None:
        self._recurrent, self._threads = recurrent, threads
        graph = Graph(list(constants))
        tracer = Tracer(graph)
        for i, x in enumerate(examples):
            tracer.bind(x, graph.add("read", x.numel(), place=Place(f"input {i}")))
        with tracer, torch.autocast("cpu", enabled=False):
            results = function(*examples)
        for i, y in enumerate(results):
            graph.emit("write", Place(f"output {i}"), tracer.columns(y))
        self._shapes = [y.shape[1:] for y in results]
        self._differentiable = [y.requires_grad for y in results]
        self._wanted = [x.requires_grad for x in examples]

        forward_nodes, backward = len(graph.nodes), Backward(graph)
        seeds = [(f"output {i}", y) for i, y in enumerate(results) if y.requires_grad]
        for name, y in seeds + [("carried", results[0])] * (recurrent and self._wanted[0]):
            backward.add(tracer.columns(y), graph.add("read", y.numel(), place=Place(name)))
        backward.propagate()
        for i, x in enumerate(examples):
            if x.requires_grad:
                graph.emit("write", Place(f"input {i}"), backward.of(tracer.columns(x)))
        self._assembly = Assembly(graph, forward_nodes, torch.is_autocast_enabled("cpu"))
        self._anchor = backward.parameters[:1]  # Makes autograd call `backward`.

    def __call__(self, leading: torch.Size, *inputs: Tensor) -> tuple[Tensor, ...]:
        """Inputs and results start with the axes `leading`: [T, N] for a recurrence, whose first
        input is [N, F]."""
        if any(self._differentiable):
            return _Node.apply(self, leading, *inputs, *self._anchor)
        return self.forward(leading, inputs)[0]

    def forward(self, leading: torch.Size, inputs: Tensors) -> tuple[tuple[Tensor, ...], Tensor]:
        """The results, and the tape."""
        steps, rows = self._steps_and_rows(leading)
        outputs = [_empty(*leading, *shape) for shape in self._shapes[self._recurrent :]]
        if self._recurrent:
            carried = _empty(steps + 1, *inputs[0].shape)
            carried[0] = inputs[0]
            inputs, outputs = (carried[:-1], *inputs[1:]), [carried[1:], *outputs]
        tape = self._assembly.new_tape(steps, rows, self._threads)
        self._assembly.run(
            _named("input", inputs), _named("output", outputs), rows, tape, self._threads
        )
        return tuple(outputs), tape

    def backward(
        self, leading: torch.Size, shapes: list[torch.Size], tape: Tensor, upstream: Tensors
    ) -> list[Tensor | None]:
        """The gradients of the inputs, whose `shapes` are given."""
        steps, rows = self._steps_and_rows(leading)
        gradients = [_empty(*s) if w else None for s, w in zip(shapes, self._wanted, strict=True)]
        reads, writes = _named("output", upstream), _named("input", gradients)
        if self._recurrent and self._wanted[0]:
            carried = _empty(steps + 1, *shapes[0])
            carried[-1] = 0
            reads["carried"], writes["input 0"] = carried[1:], carried[:-1]
            gradients[0] = carried[0]
        self._assembly.run(reads, writes, rows, tape, self._threads, backward=True)
        return gradients

    def _steps_and_rows(self, leading: torch.Size) -> tuple[int, int]:
        return (leading[0], leading[1]) if self._recurrent else (1, math.prod(leading))


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, program: Program, leading: torch.Size, *tensors: Tensor) -> Any:
        inputs = tensors[: len(program._wanted)]
        outputs, tape = program.forward(leading, inputs)
        ctx.program, ctx.leading, ctx.shapes = program, leading, [x.shape for x in inputs]
        ctx.save_for_backward(tape)
        ctx.mark_non_differentiable(
            *(y for y, wanted in zip(outputs, program._differentiable, strict=True) if not wanted)
        )
        return outputs

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> Any:
        (tape,), program = ctx.saved_tensors, ctx.program
        gradients = program.backward(ctx.leading, ctx.shapes, tape, upstream)
        return None, None, *gradients, *(None for _ in program._anchor)


def _empty(*shape: int) -> Tensor:
    return torch.empty(shape, dtype=torch.float32)


def _named(kind: str, tensors: Sequence[Tensor | None]) -> dict[Hashable, Tensor]:
    return {f"{kind} {i}": tensor for i, tensor in enumerate(tensors) if tensor is not None}
