"""Spaces from the values in episodes, for when no environment states them."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from dreamer.data.episodes import Episodes, keys_under
from dreamer.envs import routing
from dreamer.settings.config import EnvConfig
from dreamer.spaces import UNBOUNDED, Field, KeyPath, Spaces

MOST_CLASSES = 1024  # Of an observation.
MOST_CHOICES = 64  # Of an action. A wider range of whole numbers is a quantity.


@dataclass
class Extent:
    """What the values of one key have been so far."""

    shape: tuple[int, ...]
    low: np.ndarray
    high: np.ndarray
    whole: bool = True
    integer_type: bool = True

    def add(self, values: np.ndarray) -> None:
        if values[0].size == self.low.size:  # Another shape is refused as it is read, like NaN.
            values = values.reshape(len(values), -1)
            self.low = np.fmin(self.low, np.fmin.reduce(values))
            self.high = np.fmax(self.high, np.fmax.reduce(values))
            if values.dtype.kind == "f":
                self.whole = self.whole and bool((values == np.floor(values)).all())
                self.integer_type = False


def infer_spaces(parts: Iterable[Episodes], config: EnvConfig) -> tuple[Spaces, int | None]:
    """With the first action repeat that is stated."""
    extents, repeat, unread = dict[str, Extent](), None, set[str]()
    for part in parts:
        repeat, unread = repeat or part.action_repeat, unread | {*part.unread}
        for key, values in part.arrays.items():
            if key not in extents:
                bounds = np.full((values[0].size, 2), [np.inf, -np.inf]).T
                extents[key] = Extent(values.shape[1:], *bounds)
            extents[key].add(values)
        for key, camera in part.cameras.items():
            extents.setdefault(key, Extent(camera.shape, np.zeros(1), np.full(1, 255.0)))
    extents = dict(sorted(extents.items()))
    observed = [_observation(_path(k), extents[k]) for k in keys_under("observations", extents)]
    left_out = [key.partition(".")[2] for key in unread]
    exclude = [x for x in config.exclude if not any(routing.covers(x, key) for key in left_out)]
    observed = [
        f
        for f in observed
        if not any(routing.covers(x, f.name()) for x in {*config.exclude} - {*exclude})
    ]
    config = replace(config, exclude=exclude)
    actions = [_action(_path(k), extents[k], config) for k in keys_under("actions", extents)]
    tuples = {f.path[:i]: 0 for f in actions for i, at in enumerate(f.path) if isinstance(at, int)}
    return Spaces(routing.route(observed, config), tuple(actions), tuple(tuples)), repeat


def _path(key: str) -> KeyPath:
    return tuple(int(name) if name.isdigit() else name for name in key.split(".")[1:])


def _observation(path: KeyPath, seen: Extent) -> Field:
    low, high = seen.low.min(initial=np.inf), seen.high.max(initial=-np.inf)
    if not path and not seen.shape and seen.whole and high - low < MOST_CLASSES:
        return Field(path, "category", (), "int64", (int(low),), (int(high),))
    if len(seen.shape) > 1 and low >= 0 and high <= 1:
        return routing.box_observation(path, seen.shape, np.float32, *_bounds(seen, 0, 1))
    if len(seen.shape) > 1 and low >= 0 and high <= 255 and seen.whole:
        return routing.box_observation(path, seen.shape, np.uint8, *_bounds(seen, 0, 255))
    floor = 0 if low >= 0 else -UNBOUNDED
    return routing.box_observation(path, seen.shape, np.float32, *_bounds(seen, floor, UNBOUNDED))


def _bounds(seen: Extent, low: float, high: float) -> tuple[np.ndarray, np.ndarray]:
    return np.full(seen.shape, low), np.full(seen.shape, high)


def _action(path: KeyPath, seen: Extent, config: EnvConfig) -> Field:
    """Without `env.action_range`, the policy stays within what the logs have tried."""
    shape = seen.shape or (1,)
    if config.action_range:
        return routing.box_action(path, shape, np.float32, -np.inf, np.inf, config)
    low, high = (bound.clip(-UNBOUNDED, UNBOUNDED) for bound in (seen.low, seen.high))
    # Floats that only ever hit their bounds, such as -1 and 1, are not choices.
    counted = seen.integer_type or (seen.whole and low.size == 1 and low[0] >= 0)
    if counted and (high - low < MOST_CHOICES).all():
        first, last = (tuple(map(int, bound)) for bound in (low, high))
        return Field(path, "category", seen.shape if low.size > 1 else (), "int64", first, last)
    dtype = "int64" if seen.integer_type else "float32"
    return Field(path, "vector", shape, dtype, tuple(low.tolist()), tuple(high.tolist()))
