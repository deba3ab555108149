"""Tells a sensor's glitch from a rare reward, as far as anything can: the second comes again."""

import logging
from collections.abc import Mapping

import numpy as np
from torch import Tensor

log = logging.getLogger(__name__)


class LoneReward:
    """Holds a reward that has been paid only once to `reach` times the range of all the others.

    It stays the best or the worst by far, so the agent still seeks or shuns it. As soon as another
    comes near it, both count in full. While all the others are equal, it counts in full at once.
    So does one that terminates an episode: that is a prize or a crash, and may not come again soon.
    """

    def __init__(self, reach: float) -> None:
        self._reach = reach
        self._extremes = np.zeros(0, np.float32)  # The two lowest, then the two highest.
        self._told: set[float] = set()

    def add(self, rewards: np.ndarray, is_first: np.ndarray) -> None:
        ordered = np.sort(np.concatenate([self._extremes, rewards[~is_first]]))
        self._extremes = np.delete(ordered, np.s_[2:-2])

    def apply_to(self, rows: Mapping[str, Tensor]) -> None:
        self.apply(*(rows[key].numpy() for key in ("reward", "is_first", "is_terminal")))

    def apply(self, rewards: np.ndarray, is_first: np.ndarray, is_terminal: np.ndarray) -> None:
        """In place."""
        if len(self._extremes) < 4:
            return
        lowest, low, high, highest = self._extremes.tolist()
        margin = self._reach * (high - low)
        least, most = low - margin, high + margin
        if not margin or least <= lowest <= highest <= most:
            return
        held = ~is_first & ~is_terminal & ((rewards < least) | (rewards > most))
        lone_ones = set(rewards[held].tolist())
        np.clip(rewards, least, most, out=rewards, where=held)
        for lone in lone_ones - self._told:
            self._told.add(lone)
            log.warning(
                "One step paid %g, and all others from %g to %g. It may be a glitch, so it counts "
                "as %g until a reward like it comes again.",
                lone,
                low,
                high,
                min(max(lone, least), most),
            )
