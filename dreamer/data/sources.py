"""What every source of logged data offers, and the part that those made of episodes share."""

import logging
from typing import Protocol

import numpy as np

from dreamer.data.encoding import write_rows
from dreamer.data.episodes import Arrays, Misfit, Named, blaming, keys_under
from dreamer.data.shifts import compare_shifts
from dreamer.data.tasks import Task
from dreamer.errors import DreamerError
from dreamer.records import LATENT_KEYS
from dreamer.spaces import Spaces

log = logging.getLogger(__name__)

MOVED_ROWS = 4096  # At a time.


class Source(Protocol):
    """Opening one reads no more than its index."""

    steps: int  # With their resets, they take up to twice this many rows.
    working_bytes: int  # Of the largest part that is read at once.
    tasks: list[Task]  # That paid its rewards, as far as it says.
    rewarded: bool  # Whether it has rewards. Known once it has been read.

    def describe(self) -> tuple[Spaces, int | None]:
        """The spaces and, if it is stated, the action repeat."""

    def count_rows(self) -> int:
        """As many as `read` needs. It may take a pass over the data."""

    def read(self, spaces: Spaces, repeat: int, time_limit: int | None, rows: Arrays) -> int:
        """Fill the start of `rows`, and return how many. `time_limit` is in frames."""


def check_repeat(logged: int, wanted: int, spaces: Spaces) -> None:
    if spaces.calls_per_action(logged) != spaces.calls_per_action(wanted):
        raise Misfit(
            f"its 'action_repeat' is {logged}, and this run's is {wanted}. "
            f"Set env.action_repeat={logged}, or leave these episodes out."
        )


def read_episodes(
    parts: Named, spaces: Spaces, repeat: int, time_limit: int | None, rows: Arrays
) -> int:
    """`Source.read`, from episodes."""
    count, facts, unstated, doubted = 0, [], False, ""
    for origin, episodes in parts:
        longest = int(episodes.lengths.max())
        with blaming(origin):
            if count + episodes.rows > len(rows["reward"]):
                raise Misfit("it has more steps than were counted. Wait until it is all written.")
            check_repeat(episodes.action_repeat or repeat, repeat, spaces)
            if episodes.action_repeat is None and repeat > 1:
                _check_duration(longest, repeat, time_limit)
                unstated = True
            if episodes.assumed and time_limit and longest > time_limit + 1:
                raise Misfit(
                    f"an episode has {longest:,} steps, beyond the environment's time limit of "
                    f"{time_limit:,}. Save 'truncations', set at each episode's last step."
                )
            write_rows(episodes, spaces, {key: column[count:] for key, column in rows.items()})
        count += episodes.rows
        assumed = np.full(len(episodes.lengths), episodes.assumed)
        facts.append((episodes.lengths, episodes.unsure, episodes.unseen, assumed))
        if episodes.assumed and not doubted:
            doubted = f"{origin}: {episodes.quoted(keys_under('observations', episodes.arrays)[0])}"
    if unstated:
        log.warning(
            "The episodes do not state their 'action_repeat', so each step is taken to have "
            "lasted env.action_repeat=%d frames. If they have every frame, set that to 1.",
            repeat,
        )
    lengths, unsure, unseen, assumed = map(np.concatenate, zip(*facts, strict=True))
    if doubted:
        _confirm_alignment(rows, np.repeat(assumed, lengths + 1), doubted)
    if (shifts := compare_shifts(rows, np.ones(count, bool))) and shifts.warning:
        log.warning("%s", shifts.warning)
    _settle_dones(lengths, unsure, time_limit and -(-time_limit // repeat), rows["is_terminal"])
    ends = np.cumsum(lengths + 1) - 1
    # An ending and its reward are worth a copied observation, as after a crash. A move is not.
    return _drop_last_steps(rows, ends[unseen & ~rows["is_terminal"][ends]], count)


def _confirm_alignment(rows: Arrays, among: np.ndarray, culprit: str) -> None:
    shifts = compare_shifts(rows, among)
    if not (shifts and shifts.confirmed):
        found = "the values do not show which came first"
        if shifts and shifts.warning:
            found = "shifting the actions by one step predicts the next observation much better"
        raise DreamerError(
            f"{culprit} has one entry for each action, and {found}. Set data.observed=before if "
            "each action answers the observation in its row, or data.observed=after if it led "
            "to it."
        )


def _check_duration(steps: int, repeat: int, time_limit: int | None) -> None:
    if time_limit and (steps - 1) * repeat >= time_limit:
        raise Misfit(
            f"an episode has {steps:,} 'actions', too many for the environment's {time_limit:,} "
            f"frames at env.action_repeat={repeat}, so it seems to have another action repeat. "
            f"Set env.action_repeat={max(1, time_limit // steps)}, or save 'action_repeat' in it."
        )


def _settle_dones(
    lengths: np.ndarray, unsure: np.ndarray, limit: int | None, is_terminal: np.ndarray
) -> None:
    """`dones` alone do not say which endings were time limits. The episodes' lengths do."""
    if not unsure.any():
        return
    longest = lengths == lengths.max()
    shared = longest.sum() > 1 and (limit is None or longest.all())
    timed_out = unsure & ((longest & shared) | (lengths >= (limit or np.inf)))
    is_terminal[(np.cumsum(lengths + 1) - 1)[timed_out]] = False
    log.warning(
        "The logs' flags do not tell a time limit from a true ending. By their lengths, %d "
        "episodes count as timed out and %d as ended. Save 'truncations' too, to be exact.",
        timed_out.sum(),
        unsure.sum() - timed_out.sum(),
    )


def _drop_last_steps(rows: Arrays, ends: np.ndarray, count: int) -> int:
    """Removes the final rows `ends`, and any episode left with no step. Returns the new count."""
    if not ends.size:
        return count
    rows["is_last"][ends - 1] = True
    for key in rows.keys() & {"action", "mask"}:
        rows[key][ends - 1] = 0
    gone = np.concatenate([ends, (ends - 1)[rows["is_first"][ends - 1]]])
    kept = np.delete(np.arange(count), gone)
    for key in rows.keys() - {*LATENT_KEYS, "history"}:  # These are still untouched.
        for start in range(0, len(kept), MOVED_ROWS):
            part = kept[start : start + MOVED_ROWS]
            rows[key][start : start + len(part)] = rows[key][part]
    return len(kept)
