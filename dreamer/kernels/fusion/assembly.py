"""Turns a graph into instructions: gives each value its memory, and runs the passes."""

import math
import weakref
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dreamer.kernels.fusion.build import kernels
from dreamer.kernels.fusion.graph import Columns, Graph, Node, Place
from dreamer.kernels.fusion.memory import first_fit
from dreamer.kernels.fusion.recording import Work, perform, unrecorded
from dreamer.kernels.fusion.rewrites import passes, read_by

# As `Instruction` in native/program.h has it.
INSTRUCTION = np.dtype([("integers", np.int64, 14), ("numbers", np.float32, 2)])
PART_COLUMNS = 128  # Of a weight's gradient, for one thread at a time.
# Floats. The allocator would give such a tape back, and each update would fault its pages in.
LARGE_TAPE = 1 << 22
# Less is not worth handing to another thread: floats of paired weights, and turns of inner loops.
PAIRED_AT_ONCE, TURNS_AT_ONCE = 1 << 15, 1 << 12


class _Pass(NamedTuple):
    instructions: np.ndarray
    per_tile: int  # So many come first, and then the totals.
    turns: int  # Of the products' inner loops.
    paired_size: int  # Of the weights in bfloat16 pairs, in floats.
    operand_columns: int  # Room for a copy of an operand: in such pairs, or of one row.
    constants: list[Tensor]
    gradients: list[Tensor]


class Assembly:
    """The first `forward_nodes` of `graph` are its forward pass, and the rest its backward pass.

    What one pass leaves for another goes on a tape. All else shares a little scratch memory.
    """

    def __init__(self, graph: Graph, forward_nodes: int, bfloat16: bool) -> None:
        self._bfloat16 = bfloat16 and kernels().gains_from_bfloat16()
        self._graph, self._lanes = graph, kernels().lanes()
        self._operations = kernels().operations().decode().split()
        forward, backward, totals = passes(graph, forward_nodes)
        totals = [part for total in totals for part in self._parts(total)]
        totals.sort(key=lambda node: -np.prod([len(each) for each in node.inputs]))

        written = {node.out.value for node in forward if node.out}
        taped = read_by(totals) | (read_by(backward) & written)
        self._addresses: dict[int, int] = {}
        self._tape_columns = 0
        for value in sorted(taped):
            self._addresses[value] = ~self._tape_columns
            self._tape_columns += self._graph.width(value)
        self._scratch_columns = max(self._allocate(forward), self._allocate(backward))
        self._tensors: list[Hashable] = []
        # Aliases keep the memory alive, whatever happens to the parameters.
        self._constants = [tensor.detach() for tensor in graph.constants]
        self._passes = [self._pass(forward, []), self._pass(backward, totals)]
        self._table = np.zeros((len(self._tensors), 3), np.int64)
        for entry, name in zip(self._table, self._tensors, strict=True):
            entry[0] = self._constants[name].data_ptr() if isinstance(name, int) else 0
        self._entries = {name: index for index, name in enumerate(self._tensors)}
        self._spare_tapes: list[np.ndarray] = []

    def new_tape(self, steps: int, rows: int, threads: int) -> Tensor:
        """[tiles, steps, columns, rows of a tile]. Wide ones are faster, if each thread has one."""
        tile = self._lanes * (2 if rows > self._lanes * threads else 1)
        shape = (-(-rows // tile), steps, self._tape_columns, tile)
        if math.prod(shape) < LARGE_TAPE:
            return torch.empty(shape, dtype=torch.float32)
        with unrecorded():
            memory = self._spare_tapes.pop() if self._spare_tapes else None
            if memory is None or memory.shape != shape:
                memory = torch.empty(shape, dtype=torch.float32).numpy()
            weakref.finalize(lent := memory[:], self._spare_tapes.append, memory)
            return torch.from_numpy(lent)

    def run(
        self,
        reads: Mapping[Hashable, Tensor],
        writes: Mapping[Hashable, Tensor],
        rows: int,
        tape: Tensor,
        threads: int,
        backward: bool = False,
    ) -> None:
        """The tensors are those that the pass names, each with steps * rows equal parts."""
        own = self._passes[backward]
        reads = {key: x.float().contiguous() for key, x in reads.items() if key in self._entries}
        writes = {key: x for key, x in writes.items() if key in self._entries}
        paired = torch.empty(own.paired_size, dtype=torch.float32)
        pairings = min(-(-own.paired_size // PAIRED_AT_ONCE), 4 * threads)
        shares = (
            1 + len(tape) * tape.shape[1] * (own.turns + self._scratch_columns) // TURNS_AT_ONCE
        )
        read, written = [*reads.values(), *own.constants, paired], [*writes.values(), tape]
        perform(
            self._prepare,
            (reads | writes, rows, tape, paired, backward),
            threads,
            Work("pair_weights", pairings, own.constants, [paired]),
            Work("run_tiles", min(shares, len(tape), 16 * threads), read, written),
            Work("add_total", len(own.instructions) - own.per_tile, [tape], own.gradients),
        )

    def _prepare(
        self, tensors: dict[Hashable, Tensor], rows: int, tape: Tensor, paired: Tensor, back: bool
    ) -> list[np.ndarray]:
        (_, steps, _, tile), own, table = tape.shape, self._passes[back], self._table.copy()
        for name, tensor in tensors.items():
            size = tensor.numel() // steps
            table[self._entries[name]] = tensor.data_ptr(), size, size // rows
        job = (  # As `Job` in native/program.h has it.
            *(own.instructions.ctypes.data, own.per_tile, own.turns),
            *(self._scratch_columns, own.operand_columns, self._tape_columns),
            *(steps, rows, tile, back, self._bfloat16),
            *(paired.data_ptr(), tape.data_ptr(), table.ctypes.data),
        )
        return [np.array(job, np.int64), table]

    def _pass(self, nodes: list[Node], totals: list[Node]) -> _Pass:
        encoded, turns, paired_size, operand_columns = [], 1, 0, 0
        for node in nodes + totals:
            paired = -1
            if node.operation == "product":
                assert node.place
                width, depth = len(node.out or ()), len(node.inputs[0])
                # Narrow products gain nothing, and the heads' outputs need the precision.
                if self._bfloat16 and min(width, depth) >= self._lanes and 1 in node.place[2:]:
                    depth, paired = -(-depth // 2), paired_size
                    paired_size += depth * width + self._lanes  # Pairing may write past the end.
                    operand_columns = max(operand_columns, depth)
                turns += -(-width // 8) * depth
            if node.operation == "convolve":
                turns += len(node.out or ())
                operand_columns = max(operand_columns, len(node.inputs[-1]) // self._lanes + 1)
            encoded.append(self._encode(node, paired))
        instructions = np.array(encoded, INSTRUCTION)
        touched = map(self._constants_of, (nodes, totals))
        return _Pass(instructions, len(nodes), turns, paired_size, operand_columns, *touched)

    def _constants_of(self, nodes: list[Node]) -> list[Tensor]:
        names = {place.tensor for node in nodes for place in (node.place, node.bias) if place}
        return [self._constants[name] for name in names if isinstance(name, int)]

    def _parts(self, total: Node) -> Iterator[Node]:
        """Tasks for one thread each."""
        if total.operation != "outer_total":
            yield total
            return
        (first, second), place, step = total.inputs, total.place, PART_COLUMNS
        assert place
        for start in range(0, len(second), step):
            part = Place(place.tensor, place.offset + start, in_stride=place.out_stride)
            yield replace(total, inputs=(first, second[start : start + step]), place=part)

    def _allocate(self, nodes: list[Node]) -> int:
        """Give scratch memory to the values that are not on the tape. Returns its columns."""
        last_read = {value: i for i, node in enumerate(nodes) for value in read_by([node])}
        lives: dict[int, tuple[int, int, int]] = {}
        for index, node in enumerate(nodes):
            if node.out and (value := node.out.value) not in self._addresses:
                lives.setdefault(value, (self._graph.width(value), index, last_read[value]))
        starts, most = first_fit(lives.values())
        self._addresses |= zip(lives, starts, strict=True)
        return most

    def _address(self, columns: Columns | None) -> int:
        if not columns:
            return 0
        value = columns.value
        start, shift = self._addresses[value], columns.first - self._graph.starts[value]
        return int(start - shift if start < 0 else start + shift)

    def _slot(self, place: Place | None) -> tuple[int, int, int, int]:
        if place is None:
            return -1, 0, 0, 0
        if place.tensor is None:
            return -1, *place[1:]
        if place.tensor not in self._tensors:
            self._tensors.append(place.tensor)
        return self._tensors.index(place.tensor), *place[1:]

    def _encode(self, node: Node, paired: int) -> tuple[tuple[int, ...], tuple[float, float]]:
        a, b, *_ = *node.inputs, None, None
        return (
            self._operations.index(node.operation),
            *map(self._address, (node.out, a, b)),
            *(len(node.out or b or ()), len(a or ())),
            *self._slot(node.place),
            *self._slot(node.bias)[:2],
            self._slot(node.table)[0],
            paired,
        ), node.numbers
