"""Runs stages of work on several threads, each as soon as those that it depends on have ended.

What a stage reads and writes decides that order, so no result depends on the threads.
"""

import ctypes
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import cache
from graphlib import TopologicalSorter
from typing import NamedTuple

import numpy as np

from dreamer.kernels.fusion.build import kernels


class Stage(NamedTuple):
    """`task` names a function of the library, which takes `argument`; or it is Python's own.

    A true result of that abandons the stages that have not begun.
    """

    task: str | Callable[[], object]
    argument: np.ndarray | None = None
    tasks: int = 1

    def run(self, threads: int) -> None:
        assert self.argument is not None
        address = ctypes.c_void_p(self.argument.ctypes.data)
        kernels().run_stage(_function(self.task), address, self.tasks, threads)


@cache
def _function(name: str) -> ctypes.c_void_p:
    return ctypes.cast(getattr(kernels(), name), ctypes.c_void_p)


def dependencies(steps: Iterable[tuple[Iterable[Hashable], Iterable[Hashable]]]) -> list[set[int]]:
    """For steps that read and write these things in turn: the earlier ones that each must await."""
    writer: dict[Hashable, int] = {}
    readers: dict[Hashable, list[int]] = defaultdict(list)
    needs = []
    for index, (reads, writes) in enumerate(steps):
        own = {writer[x] for x in (*reads, *writes) if x in writer}
        for x in reads:
            readers[x].append(index)
        for x in writes:
            own.update(readers.pop(x, ()))
            writer[x] = index
        needs.append(own - {index})
    return needs


def groups(needs: Sequence[set[int]], is_large: Sequence[bool]) -> list[list[int]]:
    """Each large step alone, and together the small ones that lie between the same large ones.

    So no large step waits for another that it does not depend on.
    """
    earlier = [large << index for index, large in enumerate(is_large)]  # Sets, as bits.
    later = earlier.copy()
    for index, own in enumerate(needs):
        for need in own:
            earlier[index] |= earlier[need]
    for index, own in reversed(list(enumerate(needs))):
        for need in own:
            later[need] |= later[index]
    found: dict[Hashable, list[int]] = defaultdict(list)
    for index, key in enumerate(zip(earlier, later, strict=True)):
        found[key].append(index)
    return list(found.values())


class Schedule:
    """`needs` has the stages that each awaits.

    Of those that are ready, the one with the longest chain after it runs first.
    """

    def __init__(self, stages: Sequence[Stage], needs: Sequence[set[int]], threads: int) -> None:
        chains = [0] * len(stages)
        for index in reversed(list(TopologicalSorter(dict(enumerate(needs))).static_order())):
            for need in needs[index]:
                chains[need] = max(chains[need], chains[index] + 1)
        order = sorted(range(len(stages)), key=lambda index: -chains[index])
        self._stages = stages = [stages[index] for index in order]
        needs = [{*map(order.index, needs[index])} for index in order]
        self._followers = [
            np.array([i for i, own in enumerate(needs) if index in own], np.int64)
            for index in range(len(stages))
        ]
        rows = []  # As `Stage` and `Schedule` in native/threads.h have them.
        for (task, argument, tasks), own, after in zip(stages, needs, self._followers, strict=True):
            native = (0, 0) if argument is None else (_function(task).value, argument.ctypes.data)
            rows.append((*native, tasks, len(own), len(after), after.ctypes.data, 0, 0, 0))
        self._table = np.array(rows, np.int64)
        self._head = (ctypes.c_int64 * 5)(self._table.ctypes.data, len(stages), threads)

    def __call__(self) -> bool:
        """Whether it ran to its end."""
        library, index = kernels(), -1
        try:
            library.open_schedule(self._head)
            while (index := library.advance_schedule(self._head, index)) >= 0:
                if self._stages[index].task():
                    return False
            return True
        finally:
            library.close_schedule(self._head)
