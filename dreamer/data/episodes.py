"""Named arrays, as people and other tools save them, sorted into whole episodes."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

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

Arrays = dict[str, np.ndarray]


class Misfit(DreamerError):
    """Its message names a key and a fix. Whoever knows the file puts that in front."""


@dataclass(frozen=True)
class Episodes:
    """E episodes of N steps in all, back to back. An array's key is ours, as in `standard_key`."""

    arrays: Arrays  # Observations are [N + E, ...]; actions, rewards and masks [N, ...].
    lengths: np.ndarray  # [E]
    terminal: np.ndarray  # bool [E]
    unsure: np.ndarray  # bool [E]: it was `done`, which a time limit is too.
    action_repeat: int | None
    spelling: dict[str, str]  # Each key as it was saved.

    def quoted(self, key: str) -> str:
        return f"'{self.spelling.get(key, key)}'"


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


def split_episodes(saved: Mapping[str, np.ndarray]) -> Episodes:
    """`saved` has one episode, several back to back, or several stacked along a first axis."""
    spelling = _spelling(saved)
    arrays = {key: saved[name] for key, name in spelling.items()}
    for key, array in arrays.items():
        if array.dtype.kind not in "fiub":
            raise Misfit(f"'{spelling[key]}' holds {array.dtype.name} values. Save numbers.")
    repeat = _action_repeat(arrays.pop("action_repeat", None))
    arrays, period = _unstacked({k: np.atleast_1d(v) for k, v in arrays.items()}, spelling)
    steps = _count_steps(arrays, spelling)
    terminated, truncated, done = (
        _flags(arrays.pop(key), spelling[key]) if key in arrays else np.zeros(steps, bool)
        for key in ("terminations", "truncations", "dones")
    )
    unsure = done & spelling.keys().isdisjoint({"terminations", "truncations"})
    terminal = terminated if "terminations" in spelling else done & ~truncated
    last = terminated | truncated | done
    last[(period or steps) - 1 :: period or steps] = True
    observed = keys_under("observations", arrays)
    if keys_under("next_observations", arrays) and len(arrays[observed[0]]) == steps:
        last = _join_next_observations(arrays, last, spelling)
    ends = np.flatnonzero(last)
    for key in observed:
        _check_observation_count(spelling[key], len(arrays[key]), steps, len(ends))
    lengths = np.diff(ends, prepend=-1)
    return Episodes(arrays, lengths, terminal[ends], unsure[ends], repeat, spelling)


def _spelling(saved: Iterable[str]) -> dict[str, str]:
    spelling: dict[str, str] = {}
    for name in saved:
        if (key := standard_key(name)) and spelling.setdefault(key, name) != name:
            raise Misfit(f"'{spelling[key]}' and '{name}' both mean {key}. Keep one.")
    ending = "dones" if "dones" in spelling else "terminations"
    for role in ("observations", "actions", "rewards", ending):
        if not keys_under(role, spelling):
            zeros = ", as zeros if no episode ends before its time" * (role == ending)
            raise Misfit(f"'{role}' is missing; found {', '.join(saved)}. Save it too{zeros}.")
    return spelling


def _action_repeat(stated: np.ndarray | None) -> int | None:
    if stated is None:
        return None
    values = np.unique(stated)
    if len(values) != 1 or not 1 <= values[0] < np.inf or values[0] % 1:
        raise Misfit(f"'action_repeat' is {stated.tolist()!s:.40}. Save one whole number from 1.")
    return int(values[0])


def _unstacked(arrays: Arrays, spelling: dict[str, str]) -> tuple[Arrays, int | None]:
    """Arrays [E, T, ...] as [E * T, ...], and T. Others stay as they are."""
    shape = arrays["rewards"].shape
    if shape[1:] in ((), (1,)):
        return arrays, None
    flags = arrays["dones" if "dones" in arrays else "terminations"]
    if flags.shape[:2] != shape[:2] or shape[2:] not in ((), (1,)):
        raise Misfit(
            f"'{spelling['rewards']}' has shape {list(shape)}. Save one number for each step."
        )
    for key, array in arrays.items():
        if array.shape[:2] not in (shape[:2], (shape[0], shape[1] + 1)):
            raise Misfit(
                f"'{spelling[key]}' has shape {list(array.shape)}, and '{spelling['rewards']}' "
                f"{list(shape)}. Stack episodes along the first axis, with time as the second."
            )
    return {key: array.reshape(-1, *array.shape[2:]) for key, array in arrays.items()}, shape[1]


def _count_steps(arrays: Arrays, spelling: dict[str, str]) -> int:
    first = keys_under("actions", arrays)[0]
    if not (steps := len(arrays[first])):
        raise Misfit(f"'{spelling[first]}' is empty. Remove an episode that has no step.")
    for key, array in arrays.items():
        if len(array) != steps and not key.startswith("observations"):
            raise Misfit(
                f"'{spelling[key]}' has {len(array):,} entries, and '{spelling[first]}' "
                f"{steps:,}. Save one for each action."
            )
    return steps


def _flags(array: np.ndarray, name: str) -> np.ndarray:
    if array.size != len(array):
        raise Misfit(f"'{name}' has shape {list(array.shape)}. Save one flag for each step.")
    array = array.ravel()
    if (odd := np.flatnonzero((array != 0) & (array != 1))).size:
        raise Misfit(f"'{name}' is {array[odd[0]]} at index {odd[0]}. Save flags as 0 and 1.")
    return array == 1


def _join_next_observations(
    arrays: Arrays, last: np.ndarray, spelling: dict[str, str]
) -> np.ndarray:
    """Give each episode its final observation. A jump ends one too, so `last` is returned anew."""
    following, jumps = {}, np.zeros_like(last)
    for key in keys_under("observations", arrays):
        now, then = arrays[key], arrays.pop(f"next_{key}", None)
        if then is None or then.shape != now.shape:
            raise Misfit(f"'next_{key}' must have the shape of '{spelling[key]}'. Save it so.")
        following[key] = then
        same = np.isclose(then[:-1], now[1:], equal_nan=True)
        jumps[:-1] |= ~same.all(axis=tuple(range(1, same.ndim)))
    if (jumps & ~last).mean() > 0.5:
        raise Misfit(
            "'next_observations' seldom match the next step's 'observations'. Save the steps of "
            "each episode together and in order, not shuffled."
        )
    ends = np.flatnonzero(last | jumps)
    for key, then in following.items():
        arrays[key] = np.insert(arrays[key], ends + 1, then[ends], axis=0)
    return last | jumps


def _check_observation_count(name: str, found: int, steps: int, episodes: int) -> None:
    if found != steps + episodes:
        several = f" in {episodes:,} episodes, by the flags" * (episodes > 1)
        raise Misfit(
            f"'{name}' has {found:,} entries for {steps:,} actions{several}, and needs "
            f"{steps + episodes:,}. Save each episode's observation from the reset and the one "
            "after every action, the last included; or add 'next_observations'."
        )
