"""`Optimiser.step` in one call of the kernels."""

import ctypes
from collections.abc import Iterator

import numpy as np
from torch import Tensor

from dreamer.kernels.fusion.build import kernels
from dreamer.maths.optimiser import BETA1, BETA2, MUON_STEP_RMS, Optimiser
from dreamer.maths.orthogonal import QUINTICS, block_rows

PIECE_SIZE = 1 << 14  # Elements for one thread at a time, where any cut will do.


class _Step(ctypes.Structure):
    """As `Step` in native/optimiser.h has it."""

    _fields_ = (("integers", ctypes.c_int64 * 10), ("numbers", ctypes.c_float * 6))


class FusedStep:
    def __init__(self, optimiser: Optimiser, threads: int, bfloat16: bool = False) -> None:
        self._optimiser = optimiser
        self._weights = [parameter.detach() for parameter in optimiser.parameters]
        self._quintics = np.array(QUINTICS, np.float32)
        # The costliest first, so that the threads finish together.
        pieces = sorted(self._cut(), key=lambda p: -p[2] * p[3] * (min(p[2:4]) if p[4] else 1))
        self._pieces = np.array(pieces, np.int64)
        self._integers = (
            *(self._pieces.ctypes.data, len(pieces), threads, optimiser.config.rule == "laprop"),
            *(len(QUINTICS), bfloat16 and kernels().gains_from_bfloat16()),
            *(optimiser.gradient.data_ptr(), self._quintics.ctypes.data),
            *(optimiser.momentum.data_ptr(), optimiser.square.data_ptr()),
        )

    def __call__(self, apply: Tensor) -> None:
        if not apply:
            return
        optimiser, config = self._optimiser, self._optimiser.config
        steps = float(optimiser.steps)
        warmed = min(steps / config.warmup, 1) if config.warmup else 1
        rate = optimiser.lr * float(optimiser.pace) * warmed
        numbers = (
            *(1 - BETA1, 1 - BETA2, 1 - BETA2 ** (steps + 1), config.epsilon),
            *(rate / (1 - BETA1 ** (steps + 1)), rate * MUON_STEP_RMS),
        )
        kernels().step_optimiser(ctypes.byref(_Step(self._integers, numbers)))
        optimiser.steps.fill_(steps + 1)

    def _cut(self) -> Iterator[tuple[int, ...]]:
        """The fields of each `Piece`."""
        offset = 0
        for parameter in self._weights:
            size, matrix = parameter.numel(), self._optimiser.orthogonalises(parameter)
            columns = size // len(parameter) if matrix else 1
            step = block_rows(len(parameter)) * columns if matrix else PIECE_SIZE
            for start in range(0, size, step):
                rows = min(step, size - start) // columns
                yield parameter.data_ptr() + 4 * start, offset + start, rows, columns, matrix
            offset += size
