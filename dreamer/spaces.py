"""What an environment observes and accepts, in its own terms and in the agent's.

The agent sees at most three arrays: `vector` (every continuous key, joined), `category` (every
discrete key, as class indices) and `image` (every image, resized and joined along channels). Its
action is one array: continuous values in [-1, 1], then a one-hot per discrete choice.
"""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass
from typing import Any, Literal

IMAGE_SIZE = 64

Kind = Literal["vector", "category", "image", "excluded"]


@dataclass(frozen=True)
class Field:
    """One leaf of an observation or action space."""

    path: tuple[str | int, ...]  # Empty when the space is not nested.
    kind: Kind
    shape: tuple[int, ...]
    dtype: str
    # Inclusive bounds: per element for actions and categories, one for a whole image.
    low: tuple[float, ...] = ()
    high: tuple[float, ...] = ()
    height_axis: int = 0  # Of an image. Width follows it; all other axes are channels.

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def classes(self) -> tuple[int, ...]:
        return tuple(int(high - low) + 1 for low, high in zip(self.low, self.high, strict=True))

    @property
    def height_width(self) -> tuple[int, ...]:
        return self.shape[self.height_axis : self.height_axis + 2]

    @property
    def channels(self) -> int:
        return self.size // math.prod(self.height_width)

    def name(self, unnested: str = "observation") -> str:
        return ".".join(map(str, self.path)) if self.path else unnested


@dataclass(frozen=True)
class Spaces:
    observations: tuple[Field, ...]
    actions: tuple[Field, ...]

    def observed(self, kind: Kind) -> list[Field]:
        return [field for field in self.observations if field.kind == kind]

    def acted(self, kind: Kind) -> list[Field]:
        return [field for field in self.actions if field.kind == kind]

    @property
    def vector_size(self) -> int:
        return sum(field.size for field in self.observed("vector"))

    @property
    def category_classes(self) -> tuple[int, ...]:
        return tuple(n for field in self.observed("category") for n in field.classes)

    @property
    def image_channels(self) -> int:
        return sum(field.channels for field in self.observed("image"))

    @property
    def continuous_actions(self) -> int:
        return sum(field.size for field in self.acted("vector"))

    @property
    def action_classes(self) -> tuple[int, ...]:
        return tuple(n for field in self.acted("category") for n in field.classes)

    @property
    def action_size(self) -> int:
        return self.continuous_actions + sum(self.action_classes)

    def to_json(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    @staticmethod
    def from_json(data: dict[str, Any]) -> Spaces:
        def field(entry: dict[str, Any]) -> Field:
            tuples: Any = {k: tuple(v) if isinstance(v, list) else v for k, v in entry.items()}
            return Field(**tuples)

        return Spaces(tuple(map(field, data["observations"])), tuple(map(field, data["actions"])))
