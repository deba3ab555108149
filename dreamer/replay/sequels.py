"""What really followed each window, for returns that reach far beyond it."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from dreamer.replay.buffer import ReplayBuffer
from dreamer.replay.storage import RowIndex


def sequels(
    replay: ReplayBuffer, batch: Mapping[str, Tensor], index: RowIndex, length: int
) -> dict[str, Tensor]:
    """Up to `length` steps after each window [B, T], as far as its episode is stored.

    `sequel_reward` [B, length] counts for the first `sequel_steps` [B]. The other keys are of the
    row that those steps reach. A window that is not in `replay` has an index below 0, and no steps.
    """
    storage, own = replay.storage, np.minimum(*index)[:, -1:] >= 0
    rows = RowIndex(index.stream[:, -1:] * own, index.serial[:, -1:] + np.arange(length + 1))
    positions = storage.positions(rows)
    reward, is_first, is_terminal = (
        storage.columns[key].take(positions[:, 1:]) for key in ("reward", "is_first", "is_terminal")
    )
    follows = own & ~is_first & (rows.serial[:, 1:] < storage.cursor[rows.stream])
    counts = np.logical_and.accumulate(follows, 1)
    steps = counts.sum(1)
    if replay.cap:
        replay.cap.apply(reward, ~counts, is_terminal)
    found = {"sequel_reward": reward * counts, "sequel_steps": steps.astype(np.float32)}
    reached = positions[np.arange(len(steps)), steps]
    for key in ("h", "z", "is_terminal"):
        found[f"sequel_{key}"] = ends = storage.columns[key].take(reached, 0)
        ends[~own[:, 0]] = batch[key].numpy()[~own[:, 0], -1]
    return {key: torch.from_numpy(value) for key, value in found.items()}
