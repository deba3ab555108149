"""A function of one row, as operations on numbered columns.

Slicing, joining and reshaping only rearrange the numbers. Data moves when an operation needs its
operand's columns side by side.
"""

from __future__ import annotations

from bisect import bisect
from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from dreamer.kernels.fusion.convolutions import Links


class Untraceable(Exception):
    """The code does something that the kernels cannot."""


class Place(NamedTuple):
    """Part of a tensor. For a matrix, the strides are along its outputs and its inputs."""

    tensor: Hashable  # An index into `Graph.constants`, or the name of a call's tensor.
    offset: int = 0
    out_stride: int = 1
    in_stride: int = 1

    @property
    def swapped(self) -> Place:
        return self._replace(out_stride=self.in_stride, in_stride=self.out_stride)


@dataclass(eq=False)
class Node:
    operation: str  # native/program.h defines them.
    out: Columns | None
    inputs: tuple[Columns, ...]
    place: Place | None = None
    bias: Place | None = None
    numbers: tuple[float, float] = (0, 0)
    table: Place | None = None  # A convolution's, made from its links.
    links: Links | None = None


@dataclass(eq=False)
class Columns:
    """An array of columns. Each entry is twice a column's number, plus 1 if gradients pass."""

    graph: Graph
    entries: np.ndarray

    @property
    def numbers(self) -> np.ndarray:
        return self.entries.ravel() >> 1

    @property
    def shape(self) -> tuple[int, ...]:
        return self.entries.shape

    @cached_property
    def first(self) -> int:
        """The first column's number."""
        return int(self.entries.flat[0]) >> 1

    @cached_property
    def value(self) -> int:
        """Which operation's result holds the first column."""
        return bisect(self.graph.starts, self.first) - 1

    def __len__(self) -> int:
        return self.entries.size

    def __getitem__(self, index: Any) -> Columns:
        return Columns(self.graph, np.asarray(self.entries[index]))

    def reshape(self, *shape: int) -> Columns:
        return Columns(self.graph, self.entries.reshape(shape))

    def detach(self) -> Columns:
        return Columns(self.graph, np.asarray(self.entries & ~1))

    def map(self, operation: str, *others: Columns | float, x: float = 0, y: float = 0) -> Columns:
        """An elementwise operation, with broadcasting."""
        graph = self.graph
        operands = [self, *(o if isinstance(o, Columns) else graph.fill(o) for o in others)]
        arrays = np.broadcast_arrays(*(operand.entries for operand in operands))
        inputs = [Columns(graph, array) for array in arrays]
        return graph.add(operation, arrays[0].size, *inputs, numbers=(x, y)).reshape(
            *arrays[0].shape
        )

    def __add__(self, other: Columns | float) -> Columns:
        if isinstance(other, Columns):
            return self.map("add", other)
        return self.map("affine", x=1, y=other)

    def __sub__(self, other: Columns | float) -> Columns:
        return self.map("sub", other) if isinstance(other, Columns) else self + -other

    def __rsub__(self, other: float) -> Columns:
        return self.map("affine", x=-1, y=other)

    def __mul__(self, other: Columns | float) -> Columns:
        return self.map("mul", other) if isinstance(other, Columns) else self.map("affine", x=other)

    def __truediv__(self, other: Columns | float) -> Columns:
        return self.map("div", other) if isinstance(other, Columns) else self * (1 / other)

    def __neg__(self) -> Columns:
        return self * -1


@dataclass
class Graph:
    constants: list[Tensor]  # Parameters and buffers, which are read at each call, then tables.
    nodes: list[Node] = field(default_factory=list)
    starts: list[int] = field(default_factory=lambda: [0])  # Of each value, and of the next.

    def add(self, operation: str, width: int, *inputs: Columns, **details: Any) -> Columns:
        """Append an operation, and return its `width` new columns."""
        adjacent = tuple(map(self.side_by_side, inputs))
        out = self.new_value(width)
        if width:
            self.nodes.append(Node(operation, out, adjacent, **details))
        return out

    def fill(self, number: float) -> Columns:
        return self.add("fill", 1, numbers=(number, 0)).reshape()

    def scatter(self, source: Columns, index: np.ndarray, width: int) -> Columns:
        """Sums: each column of `source` goes to the one that `index` names."""
        return self.add("scatter", width, source, place=self.table(index))

    def convolve(
        self, links: Links, width: int, place: Place, *inputs: Columns, bias: Place | None = None
    ) -> Columns:
        """`inputs` are the operand and, unless `place` has a tensor, the weights."""
        table = self.table(links.by_position(width // links.outputs, place.in_stride))
        details = {"place": place, "bias": bias, "table": table, "links": links}
        return self.add("convolve", width, *inputs, numbers=(len(inputs[-1]), 0), **details)

    def varies_by_row(self, columns: Columns) -> bool:
        varying = set[int]()
        for node in self.nodes:
            if node.out and (
                node.operation == "read" or varying & {x.value for x in node.inputs if x}
            ):
                varying.add(node.out.value)
        return columns.value in varying

    def emit(self, operation: str, place: Place, *inputs: Columns, x: float = 0) -> None:
        """Append an operation that writes to a tensor."""
        if len(inputs[0]):
            adjacent = tuple(map(self.side_by_side, inputs))
            self.nodes.append(Node(operation, None, adjacent, place, numbers=(x, 0)))

    def width(self, value: int) -> int:
        return self.starts[value + 1] - self.starts[value] - 1

    def new_value(self, width: int) -> Columns:
        start = self.starts[-1]
        self.starts.append(start + width + 1)  # With the gap, neighbours are of the same value.
        return Columns(self, 2 * np.arange(start, start + width) + 1)

    def table(self, index: np.ndarray) -> Place:
        self.constants.append(torch.from_numpy(index.astype(np.int32)))
        return Place(len(self.constants) - 1)

    def side_by_side(self, columns: Columns) -> Columns:
        columns, numbers = columns.reshape(len(columns)), columns.numbers
        if not (numbers[1:] - numbers[:-1] - 1).any():
            return columns
        copy = self.new_value(len(columns))
        values = np.searchsorted(self.starts, numbers, "right")
        changes = np.flatnonzero(np.diff(values)) + 1
        for start, end in pairwise([0, *changes, len(columns)]):
            low, high = numbers[start:end].min(), numbers[start:end].max()
            span = Columns(self, 2 * np.arange(low, high + 1) + 1)
            place = self.table(numbers[start:end] - low)
            self.nodes.append(Node("gather", copy[start:end], (span,), place))
        return Columns(self, copy.entries - 1 + columns.entries % 2)
