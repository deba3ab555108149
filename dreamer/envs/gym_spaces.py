"""Gymnasium's spaces as our fields."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import gymnasium
import numpy as np

from dreamer.envs import routing
from dreamer.errors import DreamerError
from dreamer.settings.config import EnvConfig
from dreamer.spaces import Field, KeyPath, Spaces

SUPPORTED = "Box, Discrete, MultiDiscrete, MultiBinary, Dict or Tuple"
MASK_NAMES = ("action_mask", "action_masks")


def read_spaces(observed: Any, acted: Any, config: EnvConfig, prefix: str = "") -> Spaces:
    for name, space in (("observation_space", observed), ("action_space", acted)):
        if not isinstance(space, gymnasium.Space):
            kind = f"{type(space).__module__}.{type(space).__name__}"
            raise DreamerError(
                f"{config.name} must set {prefix}{name} to one of gymnasium.spaces in its "
                f"constructor, but it is {'None' if space is None else f'a {kind}'}."
            )
    fields = [_observation(*leaf, config) for leaf in _leaves(observed)]
    actions = tuple(_action(*leaf, config) for leaf in _leaves(acted))
    tuples = tuple(path for path, s in _nodes(acted) if isinstance(s, gymnasium.spaces.Tuple))
    spaces = Spaces(routing.route(fields, config), actions, tuples)
    # Under its own name at any depth, with all that is nested below it.
    keys = [
        field.name()
        for field in fields
        for name in _mask_names(config)
        if f".{name}." in f".{field.name()}." and spaces.action_classes
    ]
    return dataclasses.replace(spaces, masked=bool(keys), mask_keys=tuple(keys))


def names_beside(spaces: Spaces, config: EnvConfig) -> tuple[str, ...]:
    """Under which a mask may come beside the observation, if it is not a part of it."""
    return _mask_names(config) if spaces.action_classes and not spaces.mask_keys else ()


def _mask_names(config: EnvConfig) -> tuple[str, ...]:
    if config.action_mask is None:
        return ()
    return MASK_NAMES if config.action_mask == "auto" else (config.action_mask,)


def _nodes(space: Any, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    yield path, space
    if isinstance(space, gymnasium.spaces.Dict):
        for key, child in space.spaces.items():
            yield from _nodes(child, (*path, key))
    elif isinstance(space, gymnasium.spaces.Tuple):
        for index, child in enumerate(space.spaces):
            yield from _nodes(child, (*path, index))


def _leaves(space: Any) -> list[tuple[KeyPath, Any]]:
    nests = (gymnasium.spaces.Dict, gymnasium.spaces.Tuple)
    return [(path, node) for path, node in _nodes(space) if not isinstance(node, nests)]


def _category(path: KeyPath, space: Any) -> Field | None:
    if isinstance(space, gymnasium.spaces.Discrete):
        start, count = space.start, space.n
    elif isinstance(space, gymnasium.spaces.MultiDiscrete):
        start, count = space.start, space.nvec
    elif isinstance(space, gymnasium.spaces.MultiBinary):
        start, count = np.zeros(space.shape, int), 2
    else:
        return None
    low = np.ravel(start).astype(np.int64)
    high = low + np.ravel(count) - 1
    shape, dtype = tuple(map(int, space.shape)), space.dtype.name
    return Field(path, "category", shape, dtype, tuple(low.tolist()), tuple(high.tolist()))


def _observation(path: KeyPath, space: Any, config: EnvConfig) -> Field:
    if isinstance(space, gymnasium.spaces.Box):
        return routing.box_observation(path, space.shape, space.dtype, space.low, space.high)
    if field := _category(path, space):
        binary = isinstance(space, gymnasium.spaces.MultiBinary)
        return dataclasses.replace(field, kind="vector", low=(0,), high=(1,)) if binary else field
    field = Field(path, "excluded", (), "object")
    if not any(routing.covers(name, field.name()) for name in config.exclude):
        leave_out = f", or leave it out with env.exclude=[{field.name()}]" if path else ""
        raise DreamerError(
            f"Observation '{field.name()}' is a {type(space).__name__} space; expected "
            f"{SUPPORTED}. Wrap the environment to convert it{leave_out}."
        )
    return field


def _action(path: KeyPath, space: Any, config: EnvConfig) -> Field:
    if isinstance(space, gymnasium.spaces.Box):
        return routing.box_action(path, space.shape, space.dtype, space.low, space.high, config)
    if field := _category(path, space):
        return field
    name = ".".join(map(str, path)) or "action"
    raise DreamerError(
        f"Action '{name}' is a {type(space).__name__} space; expected {SUPPORTED}. "
        "Wrap the environment to convert it."
    )
