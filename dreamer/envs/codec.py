"""Translate between an environment's own values and the agent's arrays."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from dreamer.envs.pictures import Picture
from dreamer.errors import DreamerError
from dreamer.spaces import FAR, READ_KINDS, Field, KeyPath, Spaces


class SpaceError(DreamerError):
    """An observation does not fit the space that the environment declared."""


class WithMask(NamedTuple):
    """An observation, and the legal actions that the environment gave beside it."""

    observation: Any
    mask: Any


class Codec:
    """Encodes observations for the agent, and decodes its actions for the environment."""

    def __init__(self, spaces: Spaces) -> None:
        self.spaces = spaces
        self._observed = [
            (field, spaces.columns(field), Picture(field) if kind == "image" else None)
            for kind in READ_KINDS
            for field in spaces.observed(kind)
        ]
        fields = spaces.acted("vector") + spaces.acted("category")
        self._acted = [(field, np.array(field.low), np.array(field.high)) for field in fields]
        self._mask_fields = spaces.mask_fields

    def write(self, observation: Any, columns: Mapping[str, np.ndarray], row: int) -> None:
        """Encode one observation into `row` of `columns`, in place. NaN is a FloatingPointError."""
        for field, where, picture in self._observed:
            value = leaf(observation, field)
            if value.shape != field.shape:
                raise SpaceError(
                    f"Observation '{field.name()}' should have shape {field.shape}, "
                    f"but has {value.shape}."
                )
            # The sum of squares is the quickest way to rule out NaN and the far values.
            if value.dtype.kind == "f" and not float(np.vdot(value, value)) < FAR:
                if np.isnan(value).any():
                    raise FloatingPointError(f"Observation '{field.name()}' has a NaN.")
                value = value.astype(np.float64).clip(-FAR, FAR)
            if picture:
                columns["image"][row, ..., where] = picture.encode(value)
            elif field.kind == "vector":
                columns["vector"][row, where] = value.ravel()
            else:
                columns["category"][row, where] = _class_indices(field, value.ravel())
        if "mask" in columns:
            columns["mask"][row] = self.legal(observation)

    def legal(self, observation: Any) -> np.ndarray:
        """bool [sum of action_classes]. All are legal at a step that does not say."""
        count = sum(self.spaces.action_classes)
        if self._mask_fields:
            flags = _flatten([leaf(observation, field) for field in self._mask_fields])
        elif self.spaces.masked and isinstance(observation, WithMask):
            mask = observation.mask
            if isinstance(mask, Mapping):
                mask = [
                    _lookup(mask, f.path, "The action mask") for f in self.spaces.acted("category")
                ]
            flags = _flatten(mask)
        else:
            return np.ones(count, bool)
        legal = flags == 1
        if len(flags) != count or not (legal | (flags == 0)).all():
            raise SpaceError(
                f"The action mask should be {count} flags, 1 for a legal choice and 0 for another, "
                f"but is {flags.tolist()!s:.80}."
            )
        return legal

    def actions(self, actions: np.ndarray) -> Any:
        """The agent's actions [N, A] in the environment's structure, each leaf [N, ...]."""
        leaves, start = [], 0
        for field, low, high in self._acted:
            if field.kind == "vector":
                unit = actions[:, start : start + field.size]
                start += field.size
                values = (low + high) / 2 + unit * ((high - low) / 2)
                values = np.minimum(np.maximum(values, low), high)  # np.clip is slow.
                if np.dtype(field.dtype).kind != "f":
                    values = values.round()
            else:
                chosen = []
                for classes in field.classes:
                    chosen.append(actions[:, start : start + classes].argmax(1))
                    start += classes
                values = np.stack(chosen, 1) + low
            leaves.append((field.path, values.astype(field.dtype).reshape(-1, *field.shape)))
        return nest(dict(leaves), self.spaces.action_tuples)

    def random_action(
        self, observation: Any, generator: np.random.Generator, reach: float = 1.0
    ) -> Any:
        """A legal one, in the environment's structure, within `reach` of the bounds' middle."""
        legal = self.legal(observation)
        values = generator.uniform(-reach, reach, self.spaces.continuous_actions)
        scores = np.concatenate([values, legal + generator.random(len(legal))])
        return pick(self.actions(scores[None]), 0)


def leaf(observation: Any, field: Field, what: str = "Observation") -> np.ndarray:
    """The numbers that `field` describes."""
    if isinstance(observation, WithMask):
        observation = observation.observation
    value = _lookup(observation, field.path, what)
    try:
        array = as_array(value)
    except ValueError:  # Ragged.
        array = np.asarray(None)
    if array.dtype.kind not in "fiub":
        raise SpaceError(
            f"{what} '{field.name(what.lower())}' should be {field.dtype} numbers, "
            f"but is {value!r:.60}."
        )
    return array


def as_array(value: Any) -> np.ndarray:
    """Also of a torch tensor, wherever it is and whatever its gradient."""
    return np.asarray(value.detach().cpu() if hasattr(value, "detach") else value)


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


def _lookup(value: Any, path: KeyPath, what: str) -> Any:
    try:
        for key in path:
            value = value[key]
    except (KeyError, IndexError, TypeError):
        found = f"keys {list(value)}" if isinstance(value, Mapping) else f"a {type(value).__name__}"
        name = ".".join(map(str, path))
        raise SpaceError(f"{what} '{name}' is missing; found {found}.") from None
    return value


def _flatten(parts: Any) -> np.ndarray:
    if isinstance(parts, tuple | list) and parts and not np.isscalar(parts[0]):
        # Gymnasium's masks have None in the place of a continuous action.
        return np.concatenate(
            [_flatten(part) for part in parts if part is not None] or [np.zeros(0)]
        )
    return as_array(parts).ravel()


def nest(leaves: dict[KeyPath, np.ndarray], tuples: tuple[KeyPath, ...], at: KeyPath = ()) -> Any:
    """The structure that has `leaves`: dicts, and a tuple at each of the paths `tuples`."""
    if at in leaves:
        return leaves[at]
    keys = dict.fromkeys(path[len(at)] for path in leaves if path[: len(at)] == at)
    nested = {key: nest(leaves, tuples, (*at, key)) for key in keys}
    return tuple(nested[index] for index in range(len(nested))) if at in tuples else nested
