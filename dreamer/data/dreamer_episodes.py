"""The episode files of Dreamer and DreamerV2, whose layout DrQ-v2 and ExORL share.

Row t holds an observation, and the action and the reward that led to it. So a reset row has zeros
for both. Choices are one-hot, and every array that has no other role is observed.
"""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from dreamer.data.endings import as_flags
from dreamer.data.episodes import Endings, Episodes, Misfit, from_rows, keys_under, standard_key
from dreamer.data.named_arrays import count_steps, numbers_of, spelling_of, take_action_repeat

OWN = ("is_first", "is_last", "is_terminal", "discount")
UNOBSERVED = (*OWN, "logprob", "physics")


def observed_names(names: list[str]) -> list[str]:
    """Those among a file's `names` that only this layout would read."""
    if "action" not in names or not {"is_first", "discount"} & {*names}:
        return []
    if keys_under("observations", filter(None, map(standard_key, names))):
        names = [name for name in names if name == "image"]
    others = (name for name in names if not standard_key(name) and name not in UNOBSERVED)
    return [name for name in others if not name.startswith("log_")]


def is_dreamer_episode(saved: Mapping[str, np.ndarray]) -> bool:
    if not {"is_first", "discount"} & saved.keys() or np.ndim(saved.get("action", 0)) < 1:
        return False
    keys = {key: name for name in saved if (key := standard_key(name))}
    action, seen = saved["action"], [keys[key] for key in keys_under("observations", keys)]
    idle = action.dtype.kind in "fiub" and not action[:1].any()
    as_many = all(saved[name].shape[:1] == action.shape[:1] for name in seen)
    if as_many and not keys_under("next_observations", keys):
        return idle or "is_first" in saved
    return idle and "is_first" in saved and action.dtype.kind == "f"  # And was edited.


def read_dreamer_episode(saved: Mapping[str, np.ndarray], observed: str) -> Episodes:
    extra = {f"observations.{name}": name for name in observed_names(list(saved))}
    spelling = {k: extra.get(n, n) for k, n in spelling_of([*saved, *extra]).items()}
    if len(seen := keys_under("observations", spelling)) == 1:  # A Box is saved as 'image'.
        spelling["observations"] = spelling.pop(seen[0])
    elif "observations" in spelling:
        spelling["observations.observation"] = spelling.pop("observations")
    arrays = numbers_of(saved, spelling | {name: name for name in OWN if name in saved})
    repeat, count = take_action_repeat(arrays), len(arrays["actions"])
    if uneven := [key for key in spelling if key in arrays and len(arrays[key]) != count]:
        raise Misfit(
            f"'{spelling[uneven[0]]}' has {len(arrays[uneven[0]]):,} entries, and 'action' "
            f"{count:,}. Give Dreamer's file as it was written, with one of each in every row."
        )
    count_steps(arrays, spelling | {name: name for name in OWN})
    flags = {name: as_flags(arrays[name], name) for name in OWN[:3] if name in arrays}
    first = flags.get("is_first", np.arange(count) == 0)
    last = np.append(first[1:], True)
    terminal = flags.get("is_terminal", arrays.get("discount", np.ones(count)).ravel() == 0)
    rows = {k: x for k, x in arrays.items() if k.startswith(("observations", "actions", "rewards"))}
    actions = rows["actions"]
    if observed == "before" or actions[first].any() or rows.get("rewards", ~first)[first].any():
        raise Misfit(
            "it has Dreamer's keys, but its 'action' does not lead to its row's observation, as "
            "DreamerV2's does. Save each episode's N + 1 'observations', and the N 'actions', "
            "'rewards' and 'terminations' between them."
        )
    taken = actions[~first]
    if taken.ndim == 2 and (taken.max(1) == 1).all() and ((taken != 0).sum(1) == 1).all():
        rows["actions"] = actions.argmax(1) if taken.shape[1] > 1 else actions
    episodes = from_rows(rows, Endings(last, terminal, np.zeros(count, bool)), spelling, after=True)
    # DreamerV3 has zeros at the last row instead, and a first action can be 0 by chance.
    plain = "is_first" in flags and first.any() and actions[last].any()
    assumed = observed == "auto" and not plain
    return replace(episodes, action_repeat=repeat, assumed=assumed, often_rescaled=True)
