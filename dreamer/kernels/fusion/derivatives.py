"""Extends a graph with its backward pass."""

from collections.abc import Callable
from typing import cast

import numpy as np
import torch
from torch import Tensor

from dreamer.kernels.fusion.build import kernels
from dreamer.kernels.fusion.graph import Columns, Graph, Node, Place, Untraceable

NONE = -1

# (gradient of the result, result, *operands) -> the operands' gradients
ELEMENTWISE: dict[str, Callable[..., tuple[Columns, ...]]] = {
    "abs": lambda g, y, a: (g * a.map("sign"),),
    "sqrt": lambda g, y, a: (g / (y * 2),),
    "exp": lambda g, y, a: (g * y,),
    "log": lambda g, y, a: (g / a,),
    "log1p": lambda g, y, a: (g / (a + 1),),
    "tanh": lambda g, y, a: (y.map("tanh_slope", g),),
    "sigmoid": lambda g, y, a: (y.map("sigmoid_slope", g),),
    "silu": lambda g, y, a: (a.map("silu_slope", g),),
    "elu": lambda g, y, a: (g * a.map("clamp", x=-np.inf).map("exp"),),
    "softplus": lambda g, y, a: (g * a.map("sigmoid"),),
    "clamp": lambda g, y, a: (g.map("keep_where", a.map("equal", y)),),
    "keep_where": lambda g, y, a, mask: (g.map("keep_where", mask),),
    "add": lambda g, y, a, b: (g, g),
    "sub": lambda g, y, a, b: (g, -g),
    "mul": lambda g, y, a, b: (g * b, g * a),
    "div": lambda g, y, a, b: (g / b, -(g * (y / b))),
    "maximum": lambda g, y, a, b: (g * _share(a, b), g * _share(b, a)),
}
WITHOUT_GRADIENT = {"read", "write", "fill", "sign", "floor", "equal", "argmax"}


def _share(a: Columns, b: Columns) -> Columns:
    """1 where a is the larger, and a half at a tie."""
    return (a - b).map("sign").map("affine", x=0.5, y=0.5)


class Backward:
    """`add` the results' gradients, call `propagate`, then read the inputs' with `of`."""

    def __init__(self, graph: Graph) -> None:
        self._graph, self._forward = graph, list(graph.nodes)
        self._gradients = np.full(graph.starts[-1], NONE)
        self.parameters: list[Tensor] = []  # Those that get a gradient.
        self._written: dict[int, tuple[int, Tensor]] = {}  # Each one's `grad`, and a mask.

    def add(self, target: Columns, gradient: Columns) -> None:
        new = gradient.entries.ravel()
        passes = (target.entries.ravel() % 2 == 1) & (new != NONE)
        numbers, new = target.numbers[passes], new[passes]
        if len(np.unique(numbers)) < len(numbers):
            numbers, index = np.unique(numbers, return_inverse=True)
            new = self._graph.scatter(Columns(self._graph, new), index, len(numbers)).entries.copy()
        old = self._gradients[numbers]
        both = old != NONE
        new[both] = (Columns(self._graph, old[both]) + Columns(self._graph, new[both])).entries
        self._gradients[numbers] = new

    def of(self, columns: Columns) -> Columns:
        entries = self._gradients[columns.numbers]
        return Columns(self._graph, np.where(entries == NONE, self._graph.fill(0).entries, entries))

    def propagate(self) -> None:
        for node in reversed(self._forward):
            if node.operation in WITHOUT_GRADIENT or node.out is None:
                continue
            known = Columns(self._graph, self._gradients[node.out.numbers])
            if (known.entries == NONE).all():
                continue
            if node.operation == "gather":
                self.add(node.inputs[0][self._index(node)], known)
                continue
            gradients = self._of_operands(node, self._graph.side_by_side(self.of(node.out)))
            for operand, gradient in zip(node.inputs, gradients, strict=False):
                self.add(operand, gradient)

    def _of_operands(self, node: Node, gradient: Columns) -> tuple[Columns, ...]:
        graph, place, inputs = self._graph, node.place, node.inputs
        match node.operation:
            case "affine":
                return (gradient if node.numbers[0] == 1 else gradient * node.numbers[0],)
            case "scatter":
                return (gradient[self._index(node)],)
            case "pick":
                return (graph.add("unpick", len(inputs[0]), gradient, inputs[1]),)
            case "constant":
                self._total(place, gradient)
                return ()
            case "normalise":
                width, numbers = len(gradient), node.numbers
                unscaled = graph.add("normalise", width, *inputs, numbers=numbers)
                self._total(place, self._by_channel(gradient * unscaled, int(numbers[1])))
                details = {"place": place, "numbers": numbers}
                return (graph.add("normalise_slope", width, *inputs, gradient, **details),)
            case "largest":
                winner = self._forward[self._forward.index(node) - 1].out  # As the tracer put it.
                assert winner
                return (graph.add("unlargest", len(inputs[0]), gradient, winner),)
            case "convolve":
                return self._of_convolution(node, gradient)
            case "product":
                assert place
                self._total(node.bias, gradient)
                if place.in_stride == 1:
                    self._total(place, gradient, inputs[0])
                else:
                    self._total(place.swapped, inputs[0], gradient)
                return (graph.add("product", len(inputs[0]), gradient, place=place.swapped),)
        return ELEMENTWISE[node.operation](gradient, node.out, *inputs)

    def _of_convolution(self, node: Node, gradient: Columns) -> tuple[Columns, ...]:
        graph, place, links, (operand, *weights) = self._graph, node.place, node.links, node.inputs
        assert place
        assert links
        self._total(node.bias, self._by_channel(gradient, links.outputs))
        size = 0 if weights else graph.constants[cast(int, place.tensor)].numel()
        width = len(weights[0]) if weights else -(-size // kernels().lanes())
        details = {"place": place, "table": graph.table(links.by_tap())}
        of_weights = graph.add("correlate", width, gradient, operand, **details)
        if not weights and (target := self._claim(Place(place.tensor), size)):
            graph.emit("flat_total", target, of_weights, x=size)
        back = graph.convolve(links.transposed(), len(operand), place.swapped, gradient, *weights)
        return back, of_weights

    def _by_channel(self, x: Columns, channels: int) -> Columns:
        """The sum over positions."""
        if len(x) == channels:
            return x
        return self._graph.scatter(x, np.arange(len(x)) % channels, channels)

    def _total(self, place: Place | None, first: Columns, second: Columns | None = None) -> None:
        """A parameter's gradient is the sum over rows of `first`, or of its outer product."""
        inputs = (first,) if second is None else (first, second)
        if place and (target := self._claim(place, *map(len, inputs))):
            self._graph.emit("total" if second is None else "outer_total", target, *inputs)

    def _claim(self, place: Place, *shape: int) -> Place | None:
        """Where the gradient of that part of a parameter goes, if it has one."""
        assert isinstance(place.tensor, int)
        parameter = self._graph.constants[place.tensor]
        if not parameter.requires_grad:
            return None
        if place.tensor not in self._written:
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            mask = torch.zeros(parameter.numel(), dtype=torch.bool)
            self._written[place.tensor] = len(self._graph.constants), mask
            self._graph.constants.append(parameter.grad)
            self.parameters.append(parameter)
        gradient, mask = self._written[place.tensor]
        written = mask.as_strided(shape, (place.out_stride, 1)[: len(shape)], place.offset)
        if written.any() or place.in_stride != 1:
            raise Untraceable("a parameter that is used twice, or with gaps")
        written.fill_(True)
        return place._replace(tensor=gradient)

    def _index(self, node: Node) -> np.ndarray:
        assert node.place
        assert isinstance(node.place.tensor, int)
        return self._graph.constants[node.place.tensor].numpy()
