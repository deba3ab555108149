"""`info["executed_action"]`: what was really done, when a person or a safety layer stepped in."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from dreamer.envs.codec import SpaceError, leaf, nest
from dreamer.envs.inverse import agent_actions
from dreamer.spaces import Spaces

KEY = "executed_action"
NAME = f"info['{KEY}']"


def executed_in(info: Any, spaces: Spaces) -> Any:
    """A checked copy, in the action's structure and within its bounds. None if there is none."""
    if not isinstance(info, Mapping) or info.get(KEY) is None:
        return None
    leaves = {}
    for field in spaces.actions:
        value = leaf(info[KEY], field, NAME).ravel()
        fits = value.size == field.size and np.isfinite(value).all()
        inside = value.clip(field.low, field.high) if fits else value
        if not fits or (field.kind == "category" and (value != inside.round()).any()):
            raise SpaceError(
                f"{NAME} is {info[KEY]!s:.60}, which is not an action. Give it as step() takes "
                "one, or leave it out when nothing stepped in."
            )
        leaves[field.path] = inside.astype(field.dtype).reshape(field.shape)
    return nest(leaves, spaces.action_tuples)


def over_repeat(reported: list[Any], sent: Any, spaces: Spaces) -> Any:
    """One action for several frames: their mean, or the last choice that was reported."""
    if not (given := [each for each in reported if each is not None]):
        return None
    frames, leaves = [sent if each is None else each for each in reported], {}
    for field in spaces.actions:
        if np.dtype(field.dtype).kind == "f":
            values = [leaf(each, field).reshape(field.shape) for each in frames]
            leaves[field.path] = np.mean(values, 0, dtype=field.dtype)
        else:
            leaves[field.path] = leaf(given[-1], field)
    return nest(leaves, spaces.action_tuples)


def for_agent(executed: Any, spaces: Spaces) -> np.ndarray:
    """float32 [A]"""
    return agent_actions(spaces, {f.path: leaf(executed, f, NAME) for f in spaces.actions})[0]
