"""Translate between an environment's own values and the agent's arrays."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from dreamer.errors import DreamerError
from dreamer.spaces import IMAGE_SIZE, Field, Spaces

# Rounds to nearest, off the ties at one half where runtimes could disagree.
ROUNDING = 0.501


class SpaceError(DreamerError):
    """An observation does not fit the space that the environment declared."""


class Codec:
    def __init__(self, spaces: Spaces) -> None:
        self.spaces = spaces
        self._observed: list[tuple[Field, slice]] = []
        for kind in ("vector", "category", "image"):
            start = 0
            for field in spaces.observed(kind):
                width = field.channels if kind == "image" else field.size
                self._observed.append((field, slice(start, start + width)))
                start += width
        fields = spaces.acted("vector") + spaces.acted("category")
        self._acted = [(field, np.array(field.low), np.array(field.high)) for field in fields]
        self._resizers = {
            field: [resize_matrix(side) for side in field.height_width]
            for field in spaces.observed("image")
        }

    def write(self, observation: Any, columns: Mapping[str, np.ndarray], row: int) -> None:
        """Encode one observation into `row` of `columns`, in place."""
        for field, where in self._observed:
            value = leaf(observation, field)
            if value.shape != field.shape:
                raise SpaceError(
                    f"Observation '{field.name()}' should have shape {field.shape}, "
                    f"but has {value.shape}."
                )
            if field.kind == "vector":
                columns["vector"][row, where] = value.ravel()
            elif field.kind == "category":
                columns["category"][row, where] = _class_indices(field, value.ravel())
            else:
                columns["image"][row, ..., where] = self._pixels(field, value)

    def actions(self, actions: np.ndarray) -> Any:
        """The agent's actions [N, A] in the environment's structure, each leaf [N, ...]."""
        leaves, start = [], 0
        for field, low, high in self._acted:
            if field.kind == "vector":
                unit = actions[:, start : start + field.size]
                start += field.size
                values = np.clip((low + high) / 2 + unit * ((high - low) / 2), low, high)
                if np.dtype(field.dtype).kind != "f":
                    values = values.round()
            else:
                chosen = []
                for classes in field.classes:
                    chosen.append(actions[:, start : start + classes].argmax(1))
                    start += classes
                values = np.stack(chosen, 1) + low
            leaves.append((field.path, values.astype(field.dtype).reshape(-1, *field.shape)))
        return _nest(leaves)

    def _pixels(self, field: Field, value: np.ndarray) -> np.ndarray:
        axis = field.height_axis
        image = np.moveaxis(value, (axis, axis + 1), (0, 1)).reshape(*field.height_width, -1)
        if is_plain_image(field):
            return image
        if not np.isfinite(image).all():
            raise FloatingPointError(f"Observation '{field.name()}' is not finite.")
        rows, columns = self._resizers[field]
        levels = 255 * brightness(field, image.astype(np.float32), np).transpose(2, 0, 1)
        return np.floor(rows @ levels @ columns.T + ROUNDING).transpose(1, 2, 0)


def is_plain_image(field: Field) -> bool:
    """Whether the image is already as the agent stores it."""
    full_range = (field.dtype, field.low, field.high) == ("uint8", (0,), (255,))
    return full_range and field.height_width == (IMAGE_SIZE, IMAGE_SIZE)


def brightness(field: Field, image: Any, library: Any) -> Any:
    """Map an image into [0, 1], with `library` being numpy or torch."""
    if field.low:
        image = image - field.low[0]
    if field.high:
        return (image / (field.high[0] - field.low[0])).clip(0, 1)
    # Without bounds, as with depth, resolution falls off with the logarithm of the value.
    logarithm = library.log1p(abs(image))
    squashed = library.sign(image) * logarithm / (2 + logarithm)
    return squashed.clip(0, 1) if field.low else (squashed + 1) / 2


def resize_matrix(side: int) -> np.ndarray:
    """[IMAGE_SIZE, side]: the share of each output pixel that each input pixel covers."""
    outer, inner = np.linspace(0, 1, IMAGE_SIZE + 1)[:, None], np.linspace(0, 1, side + 1)
    overlap = np.minimum(outer[1:], inner[1:]) - np.maximum(outer[:-1], inner[:-1])
    return (overlap.clip(min=0) * IMAGE_SIZE).astype(np.float32)


def leaf(observation: Any, field: Field) -> np.ndarray:
    """The numbers that `field` describes."""
    value = observation
    try:
        for key in field.path:
            value = value[key]
    except (KeyError, IndexError, TypeError):
        found = f"keys {list(value)}" if isinstance(value, Mapping) else f"a {type(value).__name__}"
        raise SpaceError(f"Observation '{field.name()}' is missing; found {found}.") from None
    try:
        array = np.asarray(value)
    except ValueError:  # Ragged.
        array = np.asarray(None)
    if array.dtype.kind not in "fiub":
        raise SpaceError(
            f"Observation '{field.name()}' should be {field.dtype} numbers, but is {value!r:.60}."
        )
    return array


def pick(batched: Any, index: int) -> Any:
    """One entry of a structure whose leaves are [N, ...]."""
    if isinstance(batched, Mapping):
        return {key: pick(value, index) for key, value in batched.items()}
    if isinstance(batched, tuple):
        return tuple(pick(value, index) for value in batched)
    return batched[index]


def _class_indices(field: Field, values: np.ndarray) -> np.ndarray:
    if not ((values >= field.low) & (values <= field.high) & (values == values // 1)).all():
        low, high = (np.array(bound, int).squeeze() for bound in (field.low, field.high))
        raise SpaceError(
            f"Observation '{field.name()}' should be whole numbers from {low} to {high}, "
            f"but is {values.squeeze()}."
        )
    return values - field.low


def _nest(leaves: list[tuple[tuple[str | int, ...], np.ndarray]]) -> Any:
    if not leaves[0][0]:
        return leaves[0][1]
    nested: dict[Any, Any] = {}
    for path, value in leaves:
        parent = nested
        for key in path[:-1]:
            parent = parent.setdefault(key, {})
        parent[path[-1]] = value
    return nested
