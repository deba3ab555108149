"""The replay buffer: storage and sampler joined, with a record of what is not yet saved."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict

from dreamer.records import LATENT_KEYS, OBSERVATION_KEYS, numpy_views
from dreamer.replay.rewards import LoneReward
from dreamer.replay.sampler import SliceSampler
from dreamer.replay.storage import RowIndex, Storage

SEGMENT_BYTES = 2**27
MOVED_ROWS, RELABELLED_BYTES = 4096, 2**20  # At a time.

# Some columns of N rows, with their `stream` and `serial`.
Segment = dict[str, torch.Tensor]
Arrays = Mapping[str, np.ndarray]
Relabel = Callable[[Arrays, Arrays], np.ndarray]  # Rows [N, ...] and the next ones -> rewards [N]


class ReplayBuffer:
    def __init__(
        self,
        storage: Storage,
        window: int,
        online: bool = False,
        seed: int = 0,
        lone_reward: float | None = None,
        recency: float = 1,
    ) -> None:
        self._lone_reward = lone_reward
        self.cap = LoneReward(lone_reward) if lone_reward else None
        self.storage = storage
        self.sampler = SliceSampler(storage, window, online, seed, recency)
        self._saved = np.zeros(storage.streams, np.int64)
        self._unsaved_latents = np.zeros(storage.streams * storage.length, bool)
        # Under `relabel`, `reward` is the function's, and the rewards to save are kept aside.
        self._relabel: Relabel | None = None
        self._env_rewards = np.zeros(0, np.float32)
        self._saved_moments: list[float] | None = None  # Of rewards that were relabelled then.
        self.rewards_changed = False  # From those that the held rows were last trained with.

    def __len__(self) -> int:
        return len(self.storage)

    def append(self, first_stream: int, rows: TensorDict, kept: np.ndarray | None = None) -> None:
        """Add `rows` [steps, N], or those that `kept` flags, to N neighbouring streams."""
        index = self.storage.append(first_stream, rows, kept)
        positions = self.storage.positions(index)
        self._unsaved_latents[positions] = True
        self.sampler.queue_new_windows()
        if self._relabel:
            self._replace_rewards(index, self._relabel)
        self._note_rewards(positions)

    def relabel(self, function: Relabel | None) -> None:
        """From here on, all rows have the rewards of `function`. Call it once, after any loading.

        `rewards_changed` goes by the values, and so notices an edit to a function too.
        """
        if not (function or self._saved_moments):
            return
        before, storage = self._saved_moments or self._reward_moments(), self.storage
        if function:
            self._relabel = function
            self._env_rewards = np.zeros(storage.streams * storage.length, np.float32)
            self._replace_rewards(storage.held_since(storage.oldest), function)
            if self.cap:
                self.cap = LoneReward(self._lone_reward or 0)
                self._note_rewards(storage.positions(storage.held_since(storage.oldest + 1)))
        self.rewards_changed = not np.allclose(before, self._reward_moments(), rtol=1e-4, atol=0)

    def correct_last_action(self, stream: int, action: np.ndarray) -> None:
        """Gives the newest row of `stream` the `action` [A] that was really executed."""
        index = RowIndex(np.array([stream]), self.storage.cursor[[stream]] - 1)
        self[index] = {"action": torch.tensor(action[None])}

    def sample(self, batch_size: int) -> tuple[TensorDict, RowIndex]:
        """Rows [batch_size, window], and where they came from."""
        index = self.sampler.draw(batch_size)
        rows = self.storage.read(index)
        if self.cap:
            self.cap.apply_to(rows)
        return TensorDict(rows, batch_size=index.serial.shape), index

    def __getitem__(self, index: RowIndex) -> TensorDict:
        return TensorDict(self.storage.read(index), batch_size=index.serial.shape)

    def __setitem__(self, index: RowIndex, values: TensorDict | Mapping[str, torch.Tensor]) -> None:
        """Replace the given fields. Moves no cursor, and skips rows evicted since the draw."""
        arrays = numpy_views(values)
        self._unsaved_latents[self.storage.write(index, arrays)] = True
        if not arrays.keys() <= set(LATENT_KEYS):  # Rare: save again from the first changed row.
            np.minimum.at(self._saved, index.stream, index.serial)

    def unsaved_rows(self, everything: bool) -> Iterator[Segment]:
        """All but latents, for rows added since `mark_saved`, or for all rows."""
        keys = tuple(key for key in self.storage.columns if key not in LATENT_KEYS)
        since = self.storage.oldest if everything else self._saved
        return self._segments(self.storage.held_since(since), keys)

    def unsaved_latents(self, everything: bool) -> Iterator[Segment]:
        """The latents written since `mark_saved`, or all of them."""
        if everything:
            return self._segments(self.storage.held_since(self.storage.oldest), LATENT_KEYS)
        return self._segments(self.storage.at(np.flatnonzero(self._unsaved_latents)), LATENT_KEYS)

    def count_unsaved_latents(self) -> int:
        return int(np.count_nonzero(self._unsaved_latents))

    def mark_saved(self) -> None:
        self._saved = self.storage.cursor.copy()
        self._unsaved_latents[:] = False

    def state_dict(self) -> dict[str, Any]:
        """All but the rows themselves."""
        return {
            "oldest": self.storage.oldest.tolist(),
            "cursor": self.storage.cursor.tolist(),
            "sampler": self.sampler.state_dict(),
            **({"relabelled": self._reward_moments()} if self._relabel else {}),
        }

    def load_state_dict(self, state: dict[str, Any], segments: Iterator[Segment]) -> int:
        """Restore from a state and from the segments saved up to it, oldest first.

        Returns how many rows were in no segment, and so are lost. Latents that were in none are 0.
        """
        storage = self.storage
        storage.cursor = np.array(state["cursor"], np.int64)
        storage.oldest = np.maximum(state["oldest"], storage.cursor - storage.length)
        self.sampler.load_state_dict(state["sampler"])
        self._saved_moments = state.get("relabelled")
        found = np.zeros(storage.streams * storage.length, bool)
        for segment in segments:
            values = numpy_views(segment)
            index = RowIndex(values["stream"], values["serial"])
            # Costs are left out once a run has dropped its limit.
            values = {key: column for key, column in values.items() if key in storage.columns}
            positions = storage.write(index, values)
            if not values.keys() <= set(LATENT_KEYS):
                found[positions] = True
                self._note_rewards(positions)
        if lost := len(self) - int(np.count_nonzero(found)):
            for stream in range(storage.streams):
                self._close_gaps(stream, found)
            self.sampler.forget_queue()
        self.mark_saved()
        return lost

    def _replace_rewards(self, index: RowIndex, function: Relabel) -> None:
        """A row whose predecessor was evicted starts no step, and gets 0 as a reset does."""
        storage, rewards = self.storage, self.storage.columns["reward"]
        held = index.select(index.serial >= storage.oldest[index.stream])
        positions = storage.positions(held)
        self._env_rewards[positions], rewards[positions] = rewards[positions], 0
        follows = held.serial > storage.oldest[held.stream]
        steps = held.select(follows & ~storage.columns["is_first"][positions])
        before, after = (storage.positions(steps._replace(serial=steps.serial - n)) for n in (1, 0))
        rewards[after] = rewards_at(function, storage.columns, before, after)

    def _reward_moments(self) -> list[float]:
        storage = self.storage
        positions = storage.positions(storage.held_since(storage.oldest + 1))
        rewards = storage.columns["reward"][positions].astype(float)
        return [float(rewards.sum()), float(np.square(rewards).sum())]

    def _note_rewards(self, positions: np.ndarray) -> None:
        if self.cap:
            columns = self.storage.columns
            self.cap.add(columns["reward"][positions], columns["is_first"][positions])

    def _close_gaps(self, stream: int, found: np.ndarray) -> None:
        """Move a stream's rows up against its cursor. An episode that a gap cuts starts anew."""
        storage = self.storage
        serials = np.arange(storage.oldest[stream], storage.cursor[stream])
        held = RowIndex(np.full_like(serials, stream), serials)
        source = held.select(found[storage.positions(held)])
        target = held.select(np.s_[len(serials) - len(source.serial) :])
        for start in reversed(range(0, len(source.serial), MOVED_ROWS)):
            part = np.s_[start : start + MOVED_ROWS]
            storage.write(target.select(part), numpy_views(storage.read(source.select(part))))
        cuts = target.select(np.flatnonzero(np.diff(source.serial) > 1) + 1)
        starts = np.ones(len(cuts.serial), bool)
        storage.write(cuts, {"is_first": starts, "reward": np.zeros(len(starts), np.float32)})
        storage.oldest[stream] = storage.cursor[stream] - len(source.serial)

    def _segments(self, index: RowIndex, keys: tuple[str, ...]) -> Iterator[Segment]:
        row_bytes = sum(self.storage.columns[key][0].nbytes for key in keys)
        count = max(1, SEGMENT_BYTES // row_bytes)
        for start in range(0, len(index.serial), count):
            part = index.select(slice(start, start + count))
            where = {
                "stream": torch.from_numpy(part.stream),
                "serial": torch.from_numpy(part.serial),
            }
            rows = self.storage.read(part, keys)
            if self._relabel and "reward" in rows:
                rows["reward"] = torch.from_numpy(self._env_rewards[self.storage.positions(part)])
            yield rows | where


def rewards_at(
    function: Relabel, columns: Arrays, before: np.ndarray, after: np.ndarray
) -> np.ndarray:
    """[N], for the steps from the rows of `columns` at `before` [N] to those at `after`."""
    keys = [key for key in (*OBSERVATION_KEYS, "action") if key in columns]
    rewards = np.zeros(len(after), np.float32)
    count = max(1, RELABELLED_BYTES // sum(columns[key][0].nbytes for key in keys))
    for start in range(0, len(after), count):
        part = np.s_[start : start + count]
        first, second = ({key: columns[key][at[part]] for key in keys} for at in (before, after))
        rewards[part] = function(first, second)
    return rewards
