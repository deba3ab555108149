"""`Optimiser.step` in one call of the kernels."""

import logging
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from dreamer.kernels.fusion.build import kernels
from dreamer.kernels.fusion.recording import Work, perform, unrecorded
from dreamer.learning.execution import Function, Plain
from dreamer.maths import optimiser as plain
from dreamer.maths import orthogonal
from dreamer.maths.optimiser import Optimiser
from dreamer.system.guard import Guard

log = logging.getLogger(__name__)

PIECE_SIZE = 1 << 14  # Elements for one thread at a time, where any cut will do.


def fused_step(optimiser: Optimiser, threads: int, bfloat16: bool) -> Function:
    """This kernel is written by hand, so it stands in only while the torch code agrees with it."""
    in_torch = Plain().optimiser_step(optimiser, torch.float32)

    def checked() -> Function:
        with unrecorded():
            if _steps_alike(optimiser):
                return FusedStep(optimiser, threads, bfloat16)
        log.warning("Optimiser.step has been edited, so it runs in plain torch.")
        return in_torch

    # No instance is among the roots, so a schedule of learning rates keeps the kernel.
    guard = Guard({"Optimiser": Optimiser}, None, called=("step",))
    return guard.stepping(checked, in_torch)


def _steps_alike(optimiser: Optimiser) -> bool:
    """On a matrix and a vector, so large that a slight weight decay would show."""
    results = []
    for fused in (False, True):
        generator = torch.Generator().manual_seed(0)
        weights = [1000 * torch.rand(shape, generator=generator) for shape in ((48, 32), (32,))]
        twin = type(optimiser)(
            map(torch.nn.Parameter, weights), replace(optimiser.config, warmup=2), 1
        )
        for _ in range(4):
            twin.gradient.normal_(generator=generator)
            (FusedStep(twin, 1) if fused else twin.step)(torch.tensor(True))
        results.append(torch.cat([each.flatten() for each in weights]))
    return torch.allclose(results[0], results[1], rtol=0, atol=1e-3)


class FusedStep:
    def __init__(self, optimiser: Optimiser, threads: int, bfloat16: bool = False) -> None:
        self._optimiser = optimiser
        self._layout: object = None  # What `_pieces` were cut for.
        self._threads, self._bfloat16 = threads, bfloat16 and kernels().gains_from_bfloat16()

    def __call__(self, apply: Tensor) -> None:
        optimiser = self._optimiser
        addresses = map(Tensor.data_ptr, optimiser.parameters)
        with unrecorded():
            if (layout := (optimiser.config.rule, plain.MUON_MIN_SIDE, *addresses)) != self._layout:
                # The costliest first, so that the threads finish together.
                pieces = sorted(
                    self._cut(), key=lambda p: -p[2] * p[3] * (min(p[2:4]) if p[4] else 1)
                )
                self._layout, self._pieces = layout, np.array(pieces, np.int64)
        reads = [apply, optimiser.gradient, optimiser.steps, optimiser.lr_scale]
        writes = [optimiser.momentum, optimiser.square, *optimiser.parameters]
        work = Work("step_piece", len(self._pieces), reads, writes)
        perform(self._prepare, (apply,), self._threads, work)
        optimiser.steps.add_(apply)

    def _prepare(self, apply: Tensor) -> list[np.ndarray]:
        """As `Step` in native/optimiser.h has it."""
        own, config = self._optimiser, self._optimiser.config
        quintics = np.array(orthogonal.QUINTICS, np.float32)
        integers = (
            *(self._pieces.ctypes.data, config.rule == "laprop", len(quintics), self._bfloat16),
            *(config.warmup, apply.data_ptr(), own.gradient.data_ptr(), quintics.ctypes.data),
            *map(Tensor.data_ptr, (own.steps, own.lr_scale, own.momentum, own.square)),
        )
        numbers = (own.lr, plain.BETA1, plain.BETA2, config.epsilon, plain.MUON_STEP_RMS)
        step = np.append(np.array(integers, np.int64), np.array(numbers, float).view(np.int64))
        return [step, quintics, self._pieces]

    def _cut(self) -> Iterator[tuple[int, ...]]:
        """The fields of each `Piece`."""
        offset = 0
        for parameter in self._optimiser.parameters:
            size, matrix = parameter.numel(), self._optimiser.orthogonalises(parameter)
            columns = size // len(parameter) if matrix else 1
            step = orthogonal.block_rows(len(parameter)) * columns if matrix else PIECE_SIZE
            for start in range(0, size, step):
                rows = min(step, size - start) // columns
                yield parameter.data_ptr() + 4 * start, offset + start, rows, columns, matrix
            offset += size
