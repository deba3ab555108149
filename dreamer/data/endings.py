"""Where episodes end, by their flags, and whether the observations bear that out."""

from collections.abc import Iterable

import numpy as np

from dreamer.data.episodes import FLAGS, Arrays, Endings, Misfit

JUMP = 3  # Times the size of a usual move.
WATCHED = 64  # Values of each observation.


def take_endings(arrays: Arrays, spelling: dict[str, str], steps: int) -> Endings:
    """Removes the flags from `arrays`."""
    terminated, truncated, done = (
        as_flags(arrays.pop(key), spelling[key]) if key in arrays else np.zeros(steps, bool)
        for key in FLAGS
    )
    return Endings(
        last=terminated | truncated | done,
        terminal=terminated if "terminations" in spelling else done & ~truncated,
        unsure=done & spelling.keys().isdisjoint({"terminations", "truncations"}),
    )


def as_flags(array: np.ndarray, name: str) -> np.ndarray:
    if array.size != len(array):
        raise Misfit(f"'{name}' has shape {list(array.shape)}. Save one flag for each step.")
    array = array.ravel()
    if (odd := np.flatnonzero((array != 0) & (array != 1))).size:
        raise Misfit(f"'{name}' is {array[odd[0]]} at index {odd[0]}. Save flags as 0 and 1.")
    return array == 1


def check_flags(
    flagged: np.ndarray, joined: np.ndarray, observed: Iterable[np.ndarray], names: dict[str, str]
) -> None:
    """For N rows whose ends only the flags tell. `joined` [N]: the next row is of the same log."""
    name = "' or '".join(names[key] for key in FLAGS if key in names)
    at = np.flatnonzero(flagged & joined)
    if flagged.all() or not at.size:
        return
    if (again := at[flagged[at + 1]]).size:
        raise Misfit(
            f"'{name}' is set at index {again[0]} and again at the next, as a mark of success or "
            "of padding is. Set it only at each episode's last step, and leave out any padding."
        )
    if not (at := at[(at > 0) & joined[at + 1]]).size:
        return
    moves = _move_sizes(observed)
    early, own, late = (float(np.median(moves[at + offset])) for offset in (-1, 0, 1))
    if max(early, late) > JUMP * max(own, moves.mean()):
        when, fix = "before", "Set it at an episode's last step, not at the next one's first"
        if late > early:
            when, fix = "after", "Leave out the step in which a vector environment only resets"
        raise Misfit(f"the observations jump one step {when} '{name}' ends an episode. {fix}.")


def _move_sizes(observed: Iterable[np.ndarray]) -> np.ndarray:
    """[N - 1], with each value in units of its own mean move."""
    parts = [array.reshape(len(array), -1) for array in observed]
    values = np.concatenate([x[:, :: 1 + x.shape[1] // WATCHED] for x in parts], 1, dtype=float)
    moves = abs(np.diff(np.nan_to_num(values, posinf=0, neginf=0), axis=0))
    return (moves / (moves.mean(0) + 1e-30)).mean(1)
