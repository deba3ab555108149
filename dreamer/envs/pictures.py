"""Images of any size, type and bounds as the agent stores them: at one size, in 8 bits."""

import math
from functools import reduce
from operator import add
from typing import Any

import numpy as np

from dreamer.spaces import FAR, UNBOUNDED, Field

# Rounds to nearest, off the ties at one half where runtimes could disagree.
ROUNDING = 0.501


def channels_last(field: Field, value: np.ndarray) -> np.ndarray:
    """An array of the field's shape as [H, W, C]."""
    axis = field.height_axis
    return np.moveaxis(value, (axis, axis + 1), (0, 1)).reshape(*field.height_width, -1)


class Picture:
    """The scaling of one image field. `library` is numpy, or torch for an exported policy."""

    def __init__(self, field: Field) -> None:
        self.field = field
        shape = (*field.height_width, -1) if len(field.black) > field.channels else (-1,)
        self.black, self.white = (np.reshape(bound, shape) for bound in field.scale)
        self._is_levels = (field.dtype, field.scale) == ("uint8", ((0,), (255,)))
        self.plain = self._is_levels and field.height_width == field.stored_size
        self._floored = self.black > -UNBOUNDED
        self.bounded = self._floored & (self.white < UNBOUNDED)
        self._origin = np.where(self._floored, self.black, 0).astype(np.float32)
        self._span = np.where(self.white > self.black, self.white - self.black, 1).astype("f4")
        self._resizers = list(map(_resize_matrix, field.height_width, field.stored_size))
        self._taps = list(map(_taps, self._resizers))

    def encode(self, value: np.ndarray) -> np.ndarray:
        """One image of the field's shape -> whole levels [*stored_size, C]."""
        image = channels_last(self.field, value)
        return image if self.plain else self.resized(self.levels(image.astype(np.float32), np), np)

    def decode(self, image: np.ndarray) -> np.ndarray:
        """The inverse, as far as it can be: [..., *stored_size, C] in [0, 1] -> [..., size]."""
        rows, columns = ((matrix / matrix.sum(0)).T for matrix in self._resizers)
        unit = np.moveaxis(rows @ np.moveaxis(image.clip(0, 1), -1, -3) @ columns.T, -3, -1)
        values = unit * self._span
        if not self.bounded.all():
            squashed = np.where(self._floored, unit, 2 * unit - 1)
            logarithm = 2 * abs(squashed) / np.maximum(1 - abs(squashed), 1e-6)
            far = np.sign(squashed) * np.expm1(logarithm.clip(max=np.log(FAR)))
            values = np.where(self.bounded, values, far)
        # The field's channel axes may lie on both sides of its height and width.
        leading, before = image.shape[:-3], math.prod(self.field.shape[: self.field.height_axis])
        values = (values + self._origin).reshape(
            *leading, -1, before, self.field.channels // before
        )
        return values.swapaxes(-2, -3).reshape(*leading, -1)

    def levels(self, image: Any, library: Any) -> Any:
        """float32 [..., H, W, C] in the environment's units -> from 0 to 255."""
        if self._is_levels:
            return image
        constant = library.asarray
        image = image - constant(self._origin)
        linear = image / constant(self._span)
        if self.bounded.all():
            return 255 * linear.clip(0, 1)
        # Without bounds, as with depth, resolution falls off with the logarithm of the value.
        logarithm = library.log1p(abs(image).clip(0.0, FAR))
        squashed = library.sign(image) * logarithm / (2 + logarithm)
        squashed = library.where(constant(self._floored), squashed, (squashed + 1) / 2)
        return 255 * library.where(constant(self.bounded), linear, squashed).clip(0, 1)

    def resized(self, levels: Any, library: Any) -> Any:
        """[..., H, W, C] -> [..., *stored_size, C], by area, and rounded."""
        # Not by the matrices: NumPy's products start threads, which stall on a busy machine.
        for taps in self._taps:  # Each axis in turn stands where the rows do.
            parts = (
                levels[..., library.asarray(index), :, :] * library.asarray(share)
                for index, share in taps
            )
            levels = library.moveaxis(reduce(add, parts), -3, -2)
        return library.floor(levels + ROUNDING)


def _taps(matrix: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
    """A matrix's entries other than 0, one of each row at a time: columns, and values [R, 1, 1]."""
    columns = np.argsort(matrix == 0, kind="stable")[:, : np.count_nonzero(matrix, 1).max()]
    values = np.take_along_axis(matrix, columns, 1)
    return list(zip(columns.T.copy(), values.T[..., None, None].copy(), strict=True))


def _resize_matrix(side: int, stored: int) -> np.ndarray:
    """[stored, side]: the share of each output pixel that each input pixel covers."""
    outer, inner = np.linspace(0, 1, stored + 1)[:, None], np.linspace(0, 1, side + 1)
    overlap = np.minimum(outer[1:], inner[1:]) - np.maximum(outer[:-1], inner[:-1])
    return (overlap.clip(min=0) * stored).astype(np.float32)
