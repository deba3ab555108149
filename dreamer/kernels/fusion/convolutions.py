"""A convolution of any stride, padding or direction, as the tables of native/convolutions.h."""

from typing import NamedTuple

import numpy as np

CACHED_COLUMNS = 2048  # Of the positions that `correlate` takes at a time.


class Links(NamedTuple):
    """[L] each: a position of the result gains one tap of the weights times one of the operand.

    Both are [positions, channels]. A tap is given by its offset in the weights.
    """

    result: np.ndarray
    operand: np.ndarray
    tap: np.ndarray
    outputs: int  # Channels of the result,
    inputs: int  # and of the operand.

    def transposed(self) -> "Links":
        return Links(self.operand, self.result, self.tap, self.inputs, self.outputs)

    def by_position(self, positions: int, in_stride: int) -> np.ndarray:
        """For `convolve`. Taps that follow each other, in the weights too, make one run."""
        order = np.lexsort((self.tap, self.result))
        result, operand, tap = (each[order] for each in self[:3])
        goes_on = np.diff(tap) == self.inputs * in_stride
        goes_on &= (np.diff(result) == 0) & (np.diff(operand) == 1)
        first = np.flatnonzero(np.r_[True, ~goes_on])
        depth = np.diff(first, append=len(tap)) * self.inputs
        runs = np.stack([tap[first], operand[first] * self.inputs, depth], 1)
        starts = np.searchsorted(result[first], np.arange(positions + 1))
        return np.r_[self.outputs, starts, runs.ravel()]

    def by_tap(self) -> np.ndarray:
        """For `correlate`: the pairs of columns of each tap, for a few positions at a time."""
        part = self.result // max(8, CACHED_COLUMNS // (self.outputs + self.inputs))
        order = np.lexsort((self.tap, part))
        tap = self.tap[order]
        first = np.flatnonzero(np.r_[True, (np.diff(tap) != 0) | (np.diff(part[order]) != 0)])
        groups = np.stack([tap[first], np.diff(first, append=len(tap))], 1)
        pairs = np.stack([self.result * self.outputs, self.operand * self.inputs], 1)[order]
        return np.r_[self.outputs, self.inputs, len(groups), groups.ravel(), pairs.ravel()]


def sliding(
    coarse: tuple[int, ...],
    fine: tuple[int, ...],
    kernel: tuple[int, ...],
    stride: int,
    padding: int,
) -> tuple[np.ndarray, ...]:
    """The coarse position, fine position and tap of each link. Sizes are a height and a width."""
    y, x, down, across = np.indices((*coarse, *kernel)).reshape(4, -1)
    row, column = y * stride + down - padding, x * stride + across - padding
    inside = (row >= 0) & (row < fine[0]) & (column >= 0) & (column < fine[1])
    links = (y * coarse[1] + x, row * fine[1] + column, down * kernel[1] + across)
    return tuple(each[inside] for each in links)
