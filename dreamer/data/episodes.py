"""What every reader of logs yields, and the names of its arrays."""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dreamer.errors import DreamerError

# The first name of each is ours. The others are those of D4RL, Stable-Baselines3 and Gymnasium.
NAMES = {
    "observations": ("observation", "obs"),
    "next_observations": ("next_observation", "next_obs"),
    "actions": ("action", "acts"),
    "rewards": ("reward", "rews"),
    "terminations": ("termination", "terminated", "terminals", "terminal"),
    "truncations": ("truncation", "truncated", "timeouts", "timeout"),
    "dones": ("done",),
    "action_masks": ("action_mask",),
    "action_repeat": (),
}
ROLES = {name: role for role, others in NAMES.items() for name in (role, *others)}
NESTED = ("observations", "next_observations", "actions")
FLAGS = ("terminations", "truncations", "dones")

Arrays = dict[str, np.ndarray]


class Misfit(DreamerError):
    """Its message names a key and a fix. Whoever knows the file puts that in front."""


class NoEpisodes(Misfit):
    """The file is not a log at all, and may be skipped if others are."""


class Camera(NamedTuple):
    """Pictures that are decoded one by one, as an episode's may not fit in memory."""

    shape: tuple[int, ...]  # [H, W, 3], of uint8.
    frames: Callable[[], Iterator[np.ndarray]]  # One for each observation that was logged.


class Endings(NamedTuple):
    """bool [N] each: what became of the episode at a step."""

    last: np.ndarray
    terminal: np.ndarray
    unsure: np.ndarray  # It was `done`, which a time limit is too.


@dataclass(frozen=True)
class Episodes:
    """E episodes of N steps in all, back to back. An array's key is ours, as in `standard_key`.

    Action t follows observation t, and earns reward t.
    """

    arrays: Arrays  # Observations are [N + E, ...]; actions, masks and any rewards [N, ...].
    lengths: np.ndarray  # [E]
    terminal: np.ndarray  # bool [E]
    unsure: np.ndarray  # bool [E], as in `Endings`.
    unseen: np.ndarray  # bool [E]: the final observation is only a copy of the one before.
    spelling: dict[str, str]  # Each key as it was saved.
    action_repeat: int | None = None
    assumed: bool = False  # Nothing stated the alignment, so the values have to confirm it.
    often_rescaled: bool = False  # The tool that writes this layout keeps actions in [-1, 1].
    cameras: dict[str, Camera] = field(default_factory=dict)  # Observations of a single episode.
    unread: tuple[str, ...] = ()  # The keys that were left out, as `env.exclude` names them.
    columns: tuple[str, ...] = ()  # Of a table: the observed ones, then the actions'.
    period: float | None = None  # Of a table: the time from row to row.
    note: str = ""  # What else the reader understood, for people.

    @property
    def rows(self) -> int:
        return int(self.lengths.sum()) + len(self.lengths)

    def quoted(self, key: str) -> str:
        return f"'{self.spelling.get(key, key)}'"


Named = Iterator[tuple[str, Episodes]]  # Each with where it comes from.


class Log(NamedTuple):
    """A file or a dataset, of which only the index has been read."""

    steps: int  # At most.
    working_bytes: int  # Of the largest part that is read at once.
    load: Callable[[], Named]


@contextmanager
def blaming(origin: str | Path) -> Iterator[None]:
    try:
        yield
    except Misfit as misfit:
        raise DreamerError(f"{origin}: {misfit}") from None


def standard_key(saved: str) -> str | None:
    """`obs/arm` as `observations.arm`. None for an array that is of no use here."""
    head = saved.replace("/", ".").partition(".")[0]
    role, rest = ROLES.get(head.strip().lower()), saved[len(head) :]
    if role is None or (rest and role not in NESTED):
        return None
    return role + (rest.replace("/", ".") if rest.startswith("/") else rest)


def key_of(role: str, path: Iterable[str | int]) -> str:
    return ".".join([role, *map(str, path)])


def keys_under(role: str, keys: Iterable[str]) -> list[str]:
    return [key for key in keys if key.partition(".")[0] == role]


def by_numbers(name: str) -> list[str | int]:
    """Sorts demo_2 before demo_10."""
    return [int(text) if i % 2 else text for i, text in enumerate(re.split(r"(\d+)", name))]


def from_rows(
    rows: Arrays,
    endings: Endings,
    spelling: dict[str, str],
    after: bool = False,
    acted: np.ndarray | None = None,
) -> Episodes:
    """From N rows, each with an observation and an action.

    If a row's observation came `after` its action, an episode's first action has no start, and is
    dropped. Otherwise its last has no outcome, and is `unseen`, unless that row has not `acted`.
    """
    ends = np.flatnonzero(endings.last)
    sizes = np.diff(ends, prepend=-1)
    starts = ends + 1 - sizes
    acted = np.ones(len(endings.last), bool) if acted is None or after else acted
    acted[starts] &= not after
    lengths = np.add.reduceat(acted.astype(int), starts)
    unseen, kept = lengths == sizes, lengths > 0
    copies = np.repeat(kept, sizes).astype(int)
    copies[ends[unseen]] = 2
    arrays = {
        key: np.repeat(array, copies, 0) if key.startswith("observations") else array[acted]
        for key, array in rows.items()
    }
    ends = ends[kept]
    return Episodes(
        arrays, lengths[kept], endings.terminal[ends], endings.unsure[ends], unseen[kept], spelling
    )
