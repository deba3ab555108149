"""Moving tensors between host and accelerator without waiting for it.

Each direction alternates between two pinned buffers. A buffer is not reused until the event
recorded after its last copy has passed.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

Tensors = dict[str, Tensor]


@dataclass
class Pinned:
    tensors: Tensors = field(default_factory=dict)
    copied: torch.cuda.Event = field(default_factory=lambda: torch.cuda.Event())

    def fill(self, source: Mapping[str, Tensor]) -> None:
        for key, value in source.items():
            if key not in self.tensors:
                self.tensors[key] = pinned_like(value)
            self.tensors[key].copy_(value, non_blocking=True)


def pinned_like(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True)


class Upload:
    """Copies on a side stream, so that a batch travels while the previous update runs."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._stream = device, torch.cuda.Stream(device)
        self._buffers = [Pinned(), Pinned()]

    def __call__(self, batch: Mapping[str, Tensor]) -> Tensors:
        self._buffers.reverse()
        buffer = self._buffers[0]
        buffer.copied.synchronize()  # Two batches old, so long passed.
        buffer.fill(batch)
        with torch.cuda.stream(self._stream):
            moved = {
                key: value.to(self._device, non_blocking=True)
                for key, value in buffer.tensors.items()
            }
            buffer.copied.record()
        main = torch.cuda.current_stream(self._device)
        main.wait_event(buffer.copied)
        for value in moved.values():
            value.record_stream(main)
        return moved


class Download:
    def __init__(self) -> None:
        self._buffers = [Pinned(), Pinned()]

    def start(self, tensors: Mapping[str, Tensor]) -> Pinned:
        """Read the result once its event has passed, and before the call after next."""
        self._buffers.reverse()
        buffer = self._buffers[0]
        buffer.fill(tensors)
        buffer.copied.record()
        return buffer
