"""Whether logged actions are in the right rows, judged by what they predict."""

from typing import NamedTuple

import numpy as np

from dreamer.data.episodes import Arrays

MOST_STEPS, MOST_VALUES = 10_000, 128
STEPS_PER_WEIGHT = 5  # With fewer, a fit tells nothing.
MUCH = 2  # Times the error.


class Shifts(NamedTuple):
    """Errors [D] of a linear fit of each value's move, to the observation and to one action."""

    earlier: np.ndarray
    logged: np.ndarray
    later: np.ndarray
    feedback: bool  # The later action may only be a response to the observation that it predicts.

    @property
    def confirmed(self) -> bool:
        return _beats(self.logged, self.earlier) and _beats(self.logged, self.later)

    @property
    def warning(self) -> str | None:
        if _beats(self.later, self.logged) and not self.feedback:
            errors, which = self.later, "later"
            advice = (
                "If each row holds the action that led to its observation, shift the actions by "
                "one step. Where there is one observation for each action, data.observed=after "
                "does that. A controller that remembers earlier readings can look like this too."
            )
        elif _beats(self.earlier, self.logged):
            errors, which = self.earlier, "earlier"
            advice = (
                "Unless the machine responds late, which does no harm, shift the actions by one "
                "step, so that each follows the observation that it answered."
            )
        else:
            return None
        return (
            f"The action logged one step {which} predicts the next observation much better, with "
            f"{(errors / self.logged).min():.0%} of the error. {advice}"
        )


def compare_shifts(rows: Arrays, among: np.ndarray) -> Shifts | None:
    """`among` flags the first N rows. None if they are too few, or have no vector."""
    first, last = rows["is_first"][: len(among)], rows["is_last"][: len(among)]
    at = np.flatnonzero((among & ~first & ~last)[:-1] & ~last[1:])
    at = at[:: 1 + len(at) // MOST_STEPS]
    if "vector" not in rows:
        return None
    now, then = (rows["vector"][at + step, :MOST_VALUES].astype(float) for step in (0, 1))
    earlier, logged, later = (rows["action"][at + step] for step in (-1, 0, 1))
    if len(at) < STEPS_PER_WEIGHT * (1 + now.shape[1] + logged.shape[1]):
        return None
    errors = [_errors(then - now, now, action) for action in (earlier, logged, later)]
    feedback = not _beats(_errors(later, now, then), _errors(later, then))
    return Shifts(errors[0], errors[1], errors[2], feedback)


def _errors(targets: np.ndarray, *inputs: np.ndarray) -> np.ndarray:
    """[D], as shares of the targets' variances."""
    x, y = ((a - a.mean(0)) / (a.std(0) + 1e-30) for a in (np.hstack(inputs, dtype=float), targets))
    weights = np.linalg.lstsq(x.T @ x, x.T @ y, rcond=1e-10)[0]
    return np.square(y - x @ weights).mean(0) + 1e-4


def _beats(errors: np.ndarray, others: np.ndarray) -> bool:
    """An action may move only one value, so the best decides, unless another speaks against it."""
    return bool((others / errors).max() >= max(MUCH, (errors / others).max() ** 2))
