"""Logged rows, which are never evicted, and batches that mix them with collected ones."""

import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict

from dreamer.errors import DreamerError
from dreamer.models.clone import Clone
from dreamer.records import Column, block_bytes, row_layout
from dreamer.replay.budget import in_memory, reserve_on_disk
from dreamer.replay.buffer import ReplayBuffer, Segment
from dreamer.replay.storage import RowIndex, Storage
from dreamer.settings.config import Config, DataConfig
from dreamer.spaces import Spaces

LOGGED = -1  # Their stream, in the index of a mixed batch.
HELD_OUT_EVERY = 20  # Episodes.
MOST_HELD_OUT = 0.1  # Of all rows.


class LoggedRows(ReplayBuffer):
    """Episodes back to back in one stream. Rows that are `held_out` are never trained on."""

    def __init__(
        self,
        config: Config,
        spaces: Spaces,
        most_rows: int,
        rank: int = 0,
        disk: Path | None = None,
    ) -> None:
        """With `disk`, the rows are mapped from a nameless file in that folder."""
        layout = row_layout(spaces, config.model.rssm) | {"held_out": Column((), torch.bool)}
        shape = (1, max(1, most_rows))
        if disk:
            storage = Storage(layout, *shape, reserve_on_disk(disk, block_bytes(layout, shape)))
        else:
            storage = in_memory(layout, shape)
        super().__init__(storage, config.learner.window)
        self.on_disk = bool(disk)
        self.came_rewarded = True  # If not, the saved `reward` is 0 for want of any.
        self.random = np.random.default_rng([config.seed, rank, 1])
        self.saved_as: dict[str, Any] | None = None  # Its journal entry, if it came whole from one.

    @property
    def rewarded(self) -> bool:
        return self.came_rewarded or self._relabel is not None

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {
            "random": self.random.bit_generator.state,
            "rewarded": self.came_rewarded,
        }

    def load_state_dict(self, state: dict[str, Any], segments: Iterator[Segment]) -> int:
        self.random.bit_generator.state, self.came_rewarded = state["random"], state["rewarded"]
        return super().load_state_dict(state, segments)

    def adopt(self, count: int, hold_out: bool) -> None:
        """Take the first `count` rows of storage, which a source has filled."""
        self.storage.cursor[0] = count
        if hold_out and count:
            starts, ends = self.episodes()
            number = max(1, len(starts) // HELD_OUT_EVERY)
            most = int(MOST_HELD_OUT * count / number)  # Of few episodes, only an end is spared.
            for chosen in ((np.arange(number) + 0.5) * len(starts) / number).astype(int):
                self.column("held_out")[max(starts[chosen], ends[chosen] - most) : ends[chosen]] = 1

    def column(self, key: str) -> np.ndarray:
        return self.storage.columns[key][: len(self)]

    def tensors(self) -> dict[str, torch.Tensor]:
        """Live views of every `column`."""
        return {key: torch.from_numpy(self.column(key)) for key in self.storage.columns}

    def episodes(self) -> tuple[np.ndarray, np.ndarray]:
        """The first row of each, and the row after its last."""
        starts = np.flatnonzero(self.column("is_first"))
        return starts, np.append(starts[1:], len(self))

    def window_starts(self, length: int, held_out: bool, one_episode: bool = False) -> np.ndarray:
        """Where `length` rows in a row are all held out, or all not."""
        fits = _none_within(self.column("held_out") != held_out, length)
        if one_episode:
            fits &= _none_within(self.column("is_first")[1:], length - 1)
        return np.flatnonzero(fits)

    def check_trainable(self, window: int) -> None:
        if not self.window_starts(window, held_out=False).size:
            raise DreamerError(
                f"data.path has {len(self)} rows, too few to train on windows of {window}. "
                "Log more, or lower learner.length."
            )

    def __str__(self) -> str:
        starts, held = self.episodes()[0], int(self.column("held_out").sum())
        mean = self.column("reward").sum(dtype=np.float64) / len(starts)
        text = f"{len(self):,} rows in {len(starts):,} episodes, "
        text += f"mean return {mean:.4g}" if self.rewarded else "no reward"
        return text + f", {held:,} rows held out" * bool(held) + ", on disk" * self.on_disk


def windows_at(starts: np.ndarray, length: int) -> RowIndex:
    """[len(starts), length] of `LoggedRows`"""
    serials = starts[:, None] + np.arange(length)
    return RowIndex(np.zeros_like(serials), serials)


def _none_within(flags: np.ndarray, length: int) -> np.ndarray:
    """For each start of `length` entries, whether none of them is set."""
    counts = np.concatenate([[0], flags.cumsum()])
    return counts[length:] == counts[: max(0, len(counts) - length)]


class MixedReplay:
    """Draws `data.share` of each batch from logged rows, and all of it while there are no others.

    A batch has two more columns: `cloning`, how strongly the actor is to imitate each row, and
    `offline`, whether there are no collected rows to correct the model.
    """

    def __init__(
        self, logged: LoggedRows, collected: ReplayBuffer, config: DataConfig, clone: Clone | None
    ) -> None:
        self.logged, self._collected, self._config, self._clone = logged, collected, config, clone
        self._window = collected.sampler.length
        self._starts = logged.window_starts(self._window, held_out=False)
        if collected.cap and logged.rewarded:
            collected.cap.add(logged.column("reward"), logged.column("is_first"))

    def sample(self, batch_size: int) -> tuple[TensorDict, RowIndex]:
        """Rows [batch_size, window], the logged ones first, and where they came from."""
        collected, count = self._collected, batch_size
        if online := bool(collected.sampler.windows_per_stream().any()):
            # Beside real rewards, their zeros would say that what they show earns nothing.
            count = math.ceil(self._config.share * batch_size) * self.logged.rewarded
        index = windows_at(self.logged.random.choice(self._starts, count), self._window)
        rows = self.logged.storage.read(index, tuple(collected.storage.columns))
        index = RowIndex(np.full_like(index.stream, LOGGED), index.serial)
        if collected.cap:
            collected.cap.apply_to(rows)
        if count < batch_size:
            others, where = collected.sample(batch_size - count)
            rows = {key: torch.cat([own, others[key]]) for key, own in rows.items()}
            index = RowIndex(*map(np.concatenate, zip(index, where, strict=True)))
        rows["offline"] = torch.full(index.serial.shape, not online)
        rows["cloning"] = torch.zeros(index.serial.shape)
        # Varied actions are not worth copying, and nor are any once the actor has done better.
        if (clone := self._clone) and clone.predicts_logs and (not online or clone.in_charge):
            rows["cloning"][:count] = self._config.cloning * batch_size / max(1, count)
        return TensorDict(rows, batch_size=index.serial.shape), index

    def __setitem__(self, index: RowIndex, latents: Mapping[str, torch.Tensor]) -> None:
        count = int((index.stream[:, 0] == LOGGED).sum())
        own = windows_at(index.serial[:count, 0], index.serial.shape[1])
        self.logged[own] = {key: value[:count] for key, value in latents.items()}
        self._collected[index.select(np.s_[count:])] = {k: v[count:] for k, v in latents.items()}
