"""Keeps a freak reward from setting the scale of all the others."""

import logging

import numpy as np

log = logging.getLogger(__name__)

WITNESSES = 8
FACTOR = 10
ALWAYS_TRUSTED = 10.0  # Shaped rewards can grow through many magnitudes on their way up to 1.


class RewardCap:
    """A reward counts in full once `WITNESSES` steps have paid a tenth as much.

    Until then it is trained on as `FACTOR` times what that many steps have paid. A batch cannot
    tell a glitch that is drawn often from a rare goal; only a count of the steps themselves can.
    """

    def __init__(self) -> None:
        self._largest = np.zeros(0, np.float32)  # Sizes above 0, in rising order.
        self._told = False

    def add(self, rewards: np.ndarray) -> None:
        sizes = abs(rewards[rewards != 0])
        self._largest = np.sort(np.concatenate([self._largest, sizes]))[-WITNESSES:]

    def apply(self, rewards: np.ndarray) -> None:
        """In place."""
        if not self._largest.size:
            return
        cap = FACTOR * float(self._largest[0])
        if (largest := float(self._largest[-1])) <= max(cap, ALWAYS_TRUSTED):
            return
        freaks = abs(rewards) > max(cap, ALWAYS_TRUSTED)
        rewards[freaks] = np.sign(rewards[freaks]) * cap
        if not self._told:
            self._told = True
            log.warning(
                "A reward of size %g is far beyond the others, so it counts as %g until about "
                "that much has been paid %d times.",
                *(largest, cap, WITNESSES),
            )
