"""Tells a sensor's glitch from a rare reward, as far as anything can: the second comes again."""

import logging

import numpy as np

log = logging.getLogger(__name__)


class LoneReward:
    """Holds a reward that has been paid only once to `reach` times the range of all the others.

    It stays the best or the worst by far, so the agent still seeks or shuns it. As soon as another
    comes near it, both count in full. While all the others are equal, it counts in full at once.
    """

    def __init__(self, reach: float) -> None:
        self._reach = reach
        self._extremes = np.zeros(0, np.float32)  # The two lowest, then the two highest.
        self._told: set[float] = set()

    def add(self, rewards: np.ndarray, is_first: np.ndarray) -> None:
        ordered = np.sort(np.concatenate([self._extremes, rewards[~is_first]]))
        self._extremes = np.delete(ordered, np.s_[2:-2])

    def apply(self, rewards: np.ndarray, is_first: np.ndarray) -> None:
        """In place."""
        if len(self._extremes) < 4:
            return
        lowest, low, high, highest = self._extremes.tolist()
        margin = self._reach * (high - low)
        least, most = low - margin, high + margin
        if not margin or least <= lowest <= highest <= most:
            return
        np.clip(rewards, least, most, out=rewards, where=~is_first)
        for lone in {x for x in (lowest, highest) if not least <= x <= most} - self._told:
            self._told.add(lone)
            log.warning(
                "One step paid %g, and all others from %g to %g. It may be a glitch, so it counts "
                "as %g until a reward like it comes again.",
                lone,
                low,
                high,
                min(max(lone, least), most),
            )
