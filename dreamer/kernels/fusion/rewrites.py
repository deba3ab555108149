"""Makes a graph cheaper to run, with the same results."""

from collections.abc import Hashable, Iterable
from dataclasses import replace

import numpy as np
import torch

from dreamer.kernels.fusion.graph import Columns, Graph, Node, Place

TOTALS = ("total", "outer_total", "flat_total")
# Cheaper to compute again than to send to memory and back.
CHEAP = {"fill", "constant", "gather", "affine", "add", "sub", "mul", "keep_where", "normalise"}


def passes(graph: Graph, forward_nodes: int) -> tuple[list[Node], list[Node], list[Node]]:
    """The forward pass, the backward pass, and the sums over rows that follow it."""
    forward, later = _without_repeats(
        graph, graph.nodes[:forward_nodes], graph.nodes[forward_nodes:]
    )
    later = _needed(later, set())
    totals = [node for node in later if node.operation in TOTALS]
    backward = [node for node in later if node.operation not in TOTALS]
    backward = _recomputing(graph, forward, backward, read_by(totals))
    return _needed(forward, read_by(backward + totals)), backward, totals


def read_by(nodes: Iterable[Node]) -> set[int]:
    return {columns.value for node in nodes for columns in node.inputs if columns}


def _needed(nodes: list[Node], read_later: set[int]) -> list[Node]:
    needed, read = [], set(read_later)
    for node in reversed(nodes):
        if node.out is None or node.out.value in read:
            needed.append(node)
            read |= read_by([node])
    return needed[::-1]


def _renamed(node: Node, names: np.ndarray) -> Node:
    """`names` maps the number of a column to that of its stand-in."""
    return replace(node, inputs=tuple(Columns(c.graph, 2 * names[c.numbers]) for c in node.inputs))


def _without_repeats(graph: Graph, *stages: list[Node]) -> list[list[Node]]:
    """A network and its detached view, for example, share their forward pass."""

    def identity(place: Place | None) -> Hashable:
        if place is None or not isinstance(place.tensor, int):
            return place
        tensor = graph.constants[place.tensor]
        is_table = tensor.dtype == torch.int32
        return tensor.numpy().tobytes() if is_table else tensor.data_ptr(), *place[1:]

    names, results = np.arange(graph.starts[-1]), list[list[Node]]()
    for stage in stages:
        seen: dict[Hashable, Columns] = {}
        results.append([])
        for original in stage:
            node = _renamed(original, names)
            if node.out and len(node.out) == graph.width(node.out.value):
                inputs = (columns.numbers.tobytes() for columns in node.inputs)
                key = (node.operation, len(node.out), node.numbers, *inputs)
                places = map(identity, (node.place, node.bias, node.table))
                first = seen.setdefault((key, *places), node.out)
                if first is not node.out:
                    names[node.out.numbers] = first.numbers
                    continue
            results[-1].append(node)
    return results


def _recomputing(
    graph: Graph, forward: list[Node], backward: list[Node], must_tape: set[int]
) -> list[Node]:
    """`backward`, computing again what follows cheaply from other values that it reads."""
    makers: dict[int, list[Node]] = {}
    for node in forward:
        if node.out:
            makers.setdefault(node.out.value, []).append(node)
    at_hand, again = must_tape | read_by(backward), set()
    for value, nodes in makers.items():
        if nodes[0].operation in CHEAP and value not in must_tape and read_by(nodes) <= at_hand:
            at_hand.add(value)
            again.add(value)
    names, result = np.arange(graph.starts[-1]), []

    def append(node: Node) -> None:
        for value in sorted(read_by([node]) & again):
            if value not in again:  # An earlier one needed it.
                continue
            again.remove(value)
            start, width = graph.starts[value], graph.width(value)
            names[start : start + width] = graph.new_value(width).numbers
            for maker in makers[value]:
                assert maker.out
                append(replace(maker, out=Columns(graph, 2 * names[maker.out.numbers])))
        result.append(_renamed(node, names))

    for node in backward:
        append(node)
    return result
