"""What a row holds, stated once for slots, replay and batches.

Row t has the observation o_t, the reward received on arriving at it, the action chosen after
seeing it, the `history` up to it, and the posterior state (h, z). An episode of N actions fills
N + 1 rows:

- `is_first` marks a reset row, whose reward is 0;
- `is_last` marks a final row, whose action is 0 and whose mask, if any, allows nothing;
- `is_terminal` marks a final row with no future. A time limit sets `is_last` alone.

Under a limit, a row also has the `cost` of arriving at it, and a `cost_tag` that says of what. The
tag is 0 where none was reported, so rows from logs or from before the limit can stand beside them.
"""

from __future__ import annotations

import math
import zlib
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch

from dreamer.errors import DreamerError
from dreamer.spaces import Spaces

if TYPE_CHECKING:
    from tensordict import TensorDict

    from dreamer.settings.algorithm import RSSMConfig

OBSERVATION_KEYS = ("vector", "category", "image", "mask")
LATENT_KEYS = ("h", "z")
ALIGNMENT = 64


class Column(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


Layout = dict[str, Column]


def observation_layout(spaces: Spaces) -> Layout:
    columns = {
        "vector": Column((spaces.vector_size,), torch.float32),
        "category": Column((len(spaces.category_classes),), torch.int32),
        "image": Column(spaces.image_shape, torch.uint8),
        "mask": Column((spaces.masked * sum(spaces.action_classes),), torch.bool),
    }
    return {key: column for key, column in columns.items() if column.nbytes}


def row_layout(spaces: Spaces, rssm: RSSMConfig) -> Layout:
    flag, averages = Column((), torch.bool), len(rssm.history) * spaces.history_width
    costs = {"cost": Column((), torch.float32), "cost_tag": Column((), torch.int32)}
    return observation_layout(spaces) | {
        **({"history": Column((averages,), torch.float32)} if averages else {}),
        "reward": Column((), torch.float32),
        **(costs if spaces.cost_key else {}),
        "action": Column((spaces.action_size,), torch.float32),
        "is_first": flag,
        "is_last": flag,
        "is_terminal": flag,
        "h": Column((rssm.recurrent,), torch.float32),
        # Categorical latents are stored as class indices.
        "z": Column((rssm.variables,), torch.float32 if rssm.latent == "gaussian" else torch.uint8),
    }


def cost_tag(key: str | None) -> int:
    """Of the costs that `info[key]` reports: a positive int32."""
    return zlib.crc32(str(key).encode()) >> 1 | 1


def block_bytes(layout: Layout, shape: tuple[int, ...]) -> int:
    """Bytes that `allocate` needs for `shape` rows."""
    return sum(_aligned(column.nbytes * math.prod(shape)) for column in layout.values())


def allocate(layout: Layout, shape: tuple[int, ...], memory: Any = None) -> TensorDict:
    """Zeroed rows of batch size `shape`, laid over the buffer `memory` if one is given."""
    from tensordict import TensorDict  # Only here: see api/policy.py, which must not import it.

    return TensorDict(allocate_columns(layout, shape, memory), batch_size=shape)


def allocate_columns(
    layout: Layout, shape: tuple[int, ...], memory: Any = None
) -> dict[str, torch.Tensor]:
    """The same for workers and evaluation, to which tensordict would add a second and 0.1 GB."""
    if memory is None:
        memory = np.zeros(block_bytes(layout, shape), np.uint8)
    columns, offset = {}, 0
    for key, column in layout.items():
        count = math.prod(shape + column.shape)
        flat = torch.frombuffer(memory, dtype=column.dtype, count=count, offset=offset)
        columns[key] = flat.view(shape + column.shape)
        offset += _aligned(count * column.dtype.itemsize)
    return columns


def numpy_views(rows: TensorDict | Mapping[str, Any]) -> dict[str, np.ndarray]:
    """Arrays over the same memory, which are far faster to index than a TensorDict."""
    views = {}
    for key, value in rows.items():
        if not isinstance(value, torch.Tensor):
            raise DreamerError(
                f"Field '{key}' is a {type(value).__name__}, not a tensor. "
                "Convert it to a tensor or leave it out."
            )
        views[str(key)] = value.numpy()
    return views


def _aligned(nbytes: int) -> int:
    return -(-nbytes // ALIGNMENT) * ALIGNMENT
