"""Versioned weights in shared memory, with no lock for a dying worker to hold."""

from collections.abc import Collection

import torch

from dreamer.collection.protocol import Weights
from dreamer.system.processes import map_file, shared_file

BOXES = 5  # Only those that get used take memory.


def open_boxes(fd: int) -> torch.Tensor:
    """[BOXES, weights]"""
    return torch.frombuffer(map_file(fd), dtype=torch.float32).view(BOXES, -1)


class Mailbox:
    """An order names the box to read, and no box is rewritten while an open order names it."""

    def __init__(self, size: int) -> None:
        self.fd = shared_file(BOXES * size * torch.float32.itemsize)
        self._boxes = open_boxes(self.fd)
        self._newest = (0, -1)

    def publish(self, weights: Weights, in_use: Collection[int]) -> tuple[int, int]:
        """The box and version to order with: older than `weights` only if every box is in use."""
        free = [box for box in range(BOXES) if box not in in_use]
        if free and weights.version != self._newest[1]:
            self._boxes[free[0]].copy_(weights.flat)
            self._newest = (free[0], weights.version)
        return self._newest
