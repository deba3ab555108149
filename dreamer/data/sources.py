"""What every source of logged data offers, and the part that those made of episodes share."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Protocol

import numpy as np

from dreamer.data.encoding import write_rows
from dreamer.data.episodes import Arrays, Episodes, Misfit
from dreamer.data.tasks import Task
from dreamer.errors import DreamerError
from dreamer.spaces import Spaces

log = logging.getLogger(__name__)


class Source(Protocol):
    """Opening one reads no more than its index."""

    steps: int  # With their resets, they take between this many rows and twice as many.
    working_bytes: int  # Of the largest part that is read at once.
    tasks: list[Task]  # That paid its rewards, as far as it says.

    def describe(self) -> tuple[Spaces, int | None]:
        """The spaces and, if it is stated, the action repeat."""

    def read(self, spaces: Spaces, repeat: int, time_limit: int | None, rows: Arrays) -> int:
        """Fill the start of `rows`, and return how many. `time_limit` is in frames."""


@contextmanager
def blaming(origin: str | Path) -> Iterator[None]:
    try:
        yield
    except Misfit as misfit:
        raise DreamerError(f"{origin}: {misfit}") from None


def check_repeat(logged: int, wanted: int, spaces: Spaces) -> None:
    if spaces.calls_per_action(logged) != spaces.calls_per_action(wanted):
        raise Misfit(
            f"its 'action_repeat' is {logged}, and this run's is {wanted}. "
            f"Set env.action_repeat={logged}, or leave these episodes out."
        )


def read_episodes(
    parts: Iterator[tuple[str, Episodes]],
    spaces: Spaces,
    repeat: int,
    time_limit: int | None,
    rows: Arrays,
) -> int:
    """`Source.read`, from episodes with the name of their origin."""
    count, lengths, unsure, assumed = 0, [], [], False
    for origin, episodes in parts:
        size = int(episodes.lengths.sum()) + len(episodes.lengths)
        with blaming(origin):
            if count + size > len(rows["reward"]):
                raise Misfit("it has more steps than were counted. Wait until it is all written.")
            check_repeat(episodes.action_repeat or repeat, repeat, spaces)
            if episodes.action_repeat is None and repeat > 1:
                _check_duration(int(episodes.lengths.max()), repeat, time_limit)
                assumed = True
            write_rows(episodes, spaces, {key: column[count:] for key, column in rows.items()})
        count += size
        lengths.append(episodes.lengths)
        unsure.append(episodes.unsure)
    if assumed:
        log.warning(
            "The episodes do not state their 'action_repeat', so each step is taken to have "
            "lasted env.action_repeat=%d frames. If they have every frame, set that to 1.",
            repeat,
        )
    steps = time_limit and -(-time_limit // repeat)
    _settle_dones(np.concatenate(lengths), np.concatenate(unsure), steps, rows["is_terminal"])
    return count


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
        "'dones' does not tell a time limit from a true ending. By their lengths, %d episodes "
        "count as timed out and %d as ended. Save 'truncations' too, to be exact.",
        timed_out.sum(),
        unsure.sum() - timed_out.sum(),
    )
