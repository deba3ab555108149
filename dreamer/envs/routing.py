"""Decide which encoder reads each observation key, and check the bounds of actions."""

import dataclasses
from typing import Any

import numpy as np

from dreamer.envs.pictures import channels_last
from dreamer.errors import DreamerError, suggest
from dreamer.settings.config import EnvConfig
from dreamer.spaces import UNBOUNDED, Field, KeyPath

MAX_CHANNELS = 32
MAX_TABLE_SIDE = 64
MAX_TABLE = 8192  # Numbers. A larger array is too much for the vector encoder.


def box_observation(
    path: KeyPath, shape: tuple[int, ...], dtype: Any, low: Any, high: Any
) -> Field:
    """A field for an array: an image if it looks like one, otherwise a vector."""
    dtype = np.dtype(dtype)
    bounds: dict[str, Any] = {}
    if len(shape) < 2 or not np.prod(shape):
        return Field(path, "vector", shape, dtype.name)
    # Height and width are the neighbouring pair of axes whose shorter side is longest.
    axis = max(range(len(shape) - 1), key=lambda axis: min(shape[axis : axis + 2]))
    lowest, highest = float(np.min(low)), float(np.max(high))
    if lowest > -UNBOUNDED:
        bounds["low"] = (lowest,)
        if lowest < highest < UNBOUNDED:
            bounds["high"] = (highest,)
    field = Field(path, "vector", shape, dtype.name, height_axis=axis, **bounds)
    scale = np.stack([channels_last(field, np.asarray(bound, float)) for bound in (low, high)])
    scale = scale.clip(-UNBOUNDED, UNBOUNDED)  # [2, H, W, C]
    by_element = (scale != scale[:, :1, :1]).any()
    if by_element or (scale != scale[..., :1]).any():
        black, white = (scale if by_element else scale[:, 0, 0]).reshape(2, -1).tolist()
        field = dataclasses.replace(field, black=tuple(black), white=tuple(white))
    side = min(field.height_width)
    shortest_side = 8 if dtype == np.uint8 and highest == 255 else 16
    # Light and depth have a lower bound, and one scale over the whole picture.
    table = (by_element or not field.low) and side < MAX_TABLE_SIDE and field.size <= MAX_TABLE
    if side >= shortest_side and field.channels <= MAX_CHANNELS and not table:
        return dataclasses.replace(field, kind="image")
    return field


def route(fields: list[Field], config: EnvConfig) -> tuple[Field, ...]:
    """Apply `env.exclude`, `env.as_vector` and `env.as_image`. A name covers the keys below it."""
    fields = [f if f.size else dataclasses.replace(f, kind="excluded") for f in fields]
    claimed: dict[int, str] = {}
    for key, kind in (("exclude", "excluded"), ("as_vector", "vector"), ("as_image", "image")):
        for name in getattr(config, key):
            matches = [i for i, field in enumerate(fields) if covers(name, field.name())]
            if not matches:
                names = [field.name() for field in fields]
                raise DreamerError(
                    f"env.{key} names '{name}', which is not observed. {suggest(name, names)}"
                )
            for i in matches:
                if claimed.setdefault(i, key) != key:
                    raise DreamerError(
                        f"'{name}' is in both env.{claimed[i]} and env.{key}; keep one."
                    )
                if kind == "image" and (len(fields[i].shape) < 2 or fields[i].kind == "category"):
                    raise DreamerError(
                        f"env.as_image names '{name}', which is not a Box with two or more axes."
                    )
                fields[i] = dataclasses.replace(fields[i], kind=kind)  # type: ignore[arg-type]
    if all(field.kind == "excluded" for field in fields):
        raise DreamerError("Nothing is left to observe; remove a key from env.exclude.")
    size = config.height_width
    return tuple(
        dataclasses.replace(f, stored_size=size) if f.kind == "image" else f for f in fields
    )


def covers(name: str, key: str) -> bool:
    return key == name or key.startswith(f"{name}.")


def box_action(
    path: KeyPath, shape: tuple[int, ...], dtype: Any, low: Any, high: Any, config: EnvConfig
) -> Field:
    """A field for continuous actions. `env.action_range` stands in for missing bounds."""
    field = Field(path, "vector", shape, np.dtype(dtype).name)
    low, high = (np.broadcast_to(bound, shape).astype(np.float64).ravel() for bound in (low, high))
    no_low, no_high = low <= -UNBOUNDED, high >= UNBOUNDED
    if no_low.any() or no_high.any():
        if config.action_range is None:
            raise DreamerError(
                f"Action '{field.name('action')}' is unbounded. State the range to use, "
                "for example env.action_range=[-1,1]."
            )
        low[no_low], high[no_high] = config.action_range
        if (low > high).any():
            raise DreamerError(
                f"env.action_range lies outside the bounds of action '{field.name('action')}'."
            )
    return dataclasses.replace(field, low=tuple(low.tolist()), high=tuple(high.tolist()))
