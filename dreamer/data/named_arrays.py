"""Arrays under the usual names: one episode, several back to back, or several stacked.

Action t follows observation t. The outcome of an episode's last action is an observation of its
own, or is in `next_observations`, or was not logged.
"""

from collections.abc import Iterable, Mapping
from dataclasses import replace

import numpy as np

from dreamer.data.endings import as_flags, check_flags, take_endings
from dreamer.data.episodes import (
    Arrays,
    Endings,
    Episodes,
    Misfit,
    from_rows,
    keys_under,
    standard_key,
)
from dreamer.data.stacks import unstacked

# Other ways to mark episodes, with one entry for each step.
STARTS = ("episode_starts", "episode_start")
NUMBERS = ("episode", "episode_id", "episode_ids", "episode_index")
MARKS = (*STARTS, *NUMBERS)


def split_episodes(saved: Mapping[str, np.ndarray], observed: str = "auto") -> Episodes:
    """`observed` is as `data.observed`."""
    spelling = spelling_of(saved)
    arrays = numbers_of(saved, spelling)
    repeat = take_action_repeat(arrays)
    acted, seen = (keys_under(role, arrays)[0] for role in ("actions", "observations"))
    marks = [name for name in MARKS if np.shape(saved.get(name, 0)) == (len(arrays[acted]),)]
    flat = arrays[acted].ndim < 3 and "rewards" not in arrays
    if not (marks or flat or arrays.keys() & {"terminations", "dones"}):
        raise Misfit(
            f"'terminations' is missing; found {', '.join(saved)}. Save it too, as zeros if no "
            "episode ends before its time, and 'truncations' at the other episodes' last steps."
        )
    spelling |= {name: name for name in marks}
    arrays, stream_ends = unstacked(arrays | {name: saved[name] for name in marks}, spelling)
    steps = count_steps(arrays, spelling)
    endings = take_endings(arrays, spelling, steps)
    joined = np.ones(steps, bool)
    joined[stream_ends] = False
    for name in marks:
        mark = arrays.pop(name)
        joined[:-1] &= ~as_flags(mark, name)[1:] if name in STARTS else mark[1:] == mark[:-1]
    observations, flagged = keys_under("observations", arrays), endings.last
    endings = endings._replace(last=flagged | ~joined)
    if any(len(arrays[key]) != steps for key in observations):
        episodes = _whole(arrays, endings, spelling)
        _check_padding(episodes, seen, flagged[endings.last])
    elif keys_under("next_observations", arrays):
        episodes = _from_transitions(arrays, endings, joined, spelling)
    else:
        check_flags(flagged, joined, (arrays[key] for key in observations), spelling)
        episodes = from_rows(arrays, endings, spelling, after=observed == "after")
        episodes = replace(episodes, assumed=observed == "auto")
    stable_baselines = {"next_observations", "dones", "timeouts"} <= {
        name.partition(".")[0] for name in saved
    }
    return replace(episodes, action_repeat=repeat, often_rescaled=stable_baselines)


def spelling_of(saved: Iterable[str]) -> dict[str, str]:
    spelling: dict[str, str] = {}
    for name in saved:
        if (key := standard_key(name)) and spelling.setdefault(key, name) != name:
            raise Misfit(f"'{spelling[key]}' and '{name}' both mean {key}. Keep one.")
    for role in ("observations", "actions"):
        if not keys_under(role, spelling):
            raise Misfit(f"'{role}' is missing; found {', '.join(saved)}. Save it too.")
    return spelling


def numbers_of(saved: Mapping[str, np.ndarray], spelling: dict[str, str]) -> Arrays:
    for name in spelling.values():
        if saved[name].dtype.kind not in "fiub":
            raise Misfit(f"'{name}' holds {saved[name].dtype.name} values. Save numbers.")
    return {key: np.atleast_1d(saved[name]) for key, name in spelling.items()}


def take_action_repeat(arrays: Arrays) -> int | None:
    if "action_repeat" not in arrays:
        return None
    values = np.unique(arrays.pop("action_repeat"))
    if len(values) != 1 or not 1 <= values[0] < np.inf or values[0] % 1:
        raise Misfit(f"'action_repeat' is {values.tolist()!s:.40}. Save one whole number from 1.")
    return int(values[0])


def count_steps(arrays: Arrays, spelling: dict[str, str]) -> int:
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


def _whole(arrays: Arrays, endings: Endings, spelling: dict[str, str]) -> Episodes:
    """Each episode has its final observation."""
    ends, steps = np.flatnonzero(endings.last), len(endings.last)
    for key in keys_under("observations", arrays):
        if (found := len(arrays[key])) != steps + len(ends):
            several = f" in {len(ends):,} episodes, by the flags" * (len(ends) > 1)
            raise Misfit(
                f"'{spelling[key]}' has {found:,} entries for {steps:,} actions{several}, and "
                f"needs {steps + len(ends):,}. Save each episode's observation from the reset and "
                "the one after every action, with no padding; or one before every action."
            )
    arrays = {key: array for key, array in arrays.items() if not key.startswith("next_")}
    lengths, unseen = np.diff(ends, prepend=-1), np.zeros(len(ends), bool)
    return Episodes(arrays, lengths, endings.terminal[ends], endings.unsure[ends], unseen, spelling)


def _check_padding(episodes: Episodes, key: str, flagged: np.ndarray) -> None:
    values, ends = episodes.arrays[key], np.cumsum(episodes.lengths + 1)
    values = values.reshape(len(values), -1)
    zeros = ~(values[ends - 1].any(1) | values[ends - 2].any(1))
    began = values[ends - episodes.lengths - 1].any(1)
    if values.dtype.kind == "f" and values.shape[1] > 1 and (zeros & began & ~flagged).any():
        raise Misfit(
            f"{episodes.quoted(key)} ends in rows of zeros, as padding does. Leave them out; or, "
            "if they were observed, set 'truncations' at each episode's last step."
        )


def _from_transitions(
    arrays: Arrays, endings: Endings, joined: np.ndarray, spelling: dict[str, str]
) -> Episodes:
    """A jump from `next_observations` to the next step's `observations` ends an episode too."""
    following, goes_on = {}, joined.copy()
    for key in keys_under("observations", arrays):
        now, then = arrays[key], arrays.pop(f"next_{key}", None)
        if then is None or then.shape != now.shape:
            raise Misfit(f"'next_{key}' must have the shape of '{spelling[key]}'. Save it so.")
        arrays[key], following[key] = now.astype(np.result_type(now, then), copy=False), then
        same = np.isclose(then[:-1], now[1:], equal_nan=True)
        goes_on[:-1] &= same.all(axis=tuple(range(1, same.ndim)))
    jumps = ~goes_on & ~endings.last
    if jumps.mean() > 0.5 or (jumps[2:] & jumps[1:-1] & jumps[:-2]).any():
        raise Misfit(
            "'next_observations' do not match the next step's 'observations', first at index "
            f"{jumps.argmax()}. Save the steps of each episode together and in order, and only "
            "the rows that were filled."
        )
    # After an automatic reset, an episode's "next observation" is the first of another.
    flagged = endings.last & joined
    if overwritten := (flagged & goes_on).sum() > flagged.sum() / 2:
        check_flags(flagged, joined, (arrays[key] for key in following), spelling)
    endings = endings._replace(last=endings.last | jumps)
    ends = np.flatnonzero(endings.last)
    episodes = from_rows(arrays, endings, spelling)
    unseen = (overwritten & (goes_on | ~joined))[ends]
    for key, then in following.items():
        episodes.arrays[key][(ends + np.arange(len(ends)) + 1)[~unseen]] = then[ends[~unseen]]
    return replace(episodes, unseen=unseen)
