"""The learners of one torchrun job. Alone, every operation here is the identity."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from dreamer.errors import DreamerError

T = TypeVar("T")
Exchange = Callable[[], object]

SIGNS_PER_TIMEOUT = 4


class _StillBusy:
    """Stands in an exchange for the value of a rank that has not got there yet."""


class Ranks:
    def __init__(self) -> None:
        self.index, self.count = 0, 1
        self._host_group: Any = None
        self._timeout = 0.0
        self._perform: Callable[[Exchange], object] = lambda exchange: exchange()

    @classmethod
    def join(cls, device: torch.device, timeout: float) -> "Ranks":
        """Connect to the other ranks, if torchrun started any."""
        ranks = cls()
        if int(os.environ.get("WORLD_SIZE", 1)) > 1:
            limit = timedelta(seconds=timeout)
            dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=limit)
            # Counters travel between hosts, so that agreeing on them never waits for a GPU.
            ranks._host_group = dist.new_group(backend="gloo", timeout=limit)
            ranks.index, ranks.count = dist.get_rank(), dist.get_world_size()
            ranks._timeout = timeout
        return ranks

    @property
    def leads(self) -> bool:
        return self.index == 0

    def share(self, value: T) -> list[T]:
        """Every rank's value, in rank order."""
        values = self._exchange(value)
        while any(isinstance(each, _StillBusy) for each in values):
            values = self._exchange(value)
        return values

    @contextmanager
    def busy(self) -> Iterator[None]:
        """For a rank's own long work, just before a `share`: the others wait while it is alive."""
        if self.count == 1:
            yield
            return
        done = threading.Event()

        def give_signs_of_life() -> None:
            with suppress(DreamerError):  # The `share` will meet the same.
                while not done.wait(self._timeout / SIGNS_PER_TIMEOUT):
                    self._exchange(_StillBusy())

        thread = threading.Thread(target=give_signs_of_life, daemon=True)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()

    def _exchange(self, value: T) -> list[T]:
        values = [value] * self.count
        if self.count > 1:
            with _explained():
                dist.all_gather_object(values, value, group=self._host_group)
        return values

    def gather(self, tensor: Tensor) -> Tensor:
        """[N, ...] on each rank -> [count * N, ...]"""
        if self.count == 1:
            return tensor
        own, parts = tensor.contiguous(), tensor.new_empty(self.count, *tensor.shape)
        self._perform(_explained()(lambda: dist.all_gather(list(parts), own)))
        return parts.flatten(0, 1)

    def average_(self, *tensors: Tensor) -> None:
        if self.count > 1:
            self._perform(_explained()(lambda: [dist.all_reduce(each) for each in tensors]))
            torch._foreach_div_(tensors, self.count)

    @contextmanager
    def postponing(self, keep: Callable[[Exchange], object]) -> Iterator[None]:
        """Hand the exchanges of `gather` and `average_` to `keep`, instead of making them."""
        at_once, self._perform = self._perform, keep
        try:
            yield
        finally:
            self._perform = at_once

    def copy_from_leader_(self, tensor: Tensor) -> None:
        if self.count > 1:
            with _explained():
                dist.broadcast(tensor, 0)

    def close(self) -> None:
        if self.count > 1:
            dist.destroy_process_group()


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise DreamerError(
            "Another rank died or did not answer within rank_timeout. Launch the job again to "
            f"resume from the last checkpoint. ({str(error).splitlines()[0]})"
        ) from None
