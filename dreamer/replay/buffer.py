"""The replay buffer: storage and sampler joined, with a record of what is not yet saved."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict

from dreamer.records import LATENT_KEYS, numpy_views
from dreamer.replay.sampler import SliceSampler
from dreamer.replay.storage import RowIndex, Storage

SEGMENT_BYTES = 2**27

# Some columns of N rows, with their `stream` and `serial`.
Segment = dict[str, torch.Tensor]


class ReplayBuffer:
    def __init__(self, storage: Storage, window: int, online: bool = False, seed: int = 0) -> None:
        self.storage = storage
        self.sampler = SliceSampler(storage, window, online, seed)
        self._saved = np.zeros(storage.streams, np.int64)
        self._unsaved_latents = np.zeros(storage.streams * storage.length, bool)

    def __len__(self) -> int:
        return len(self.storage)

    def append(self, first_stream: int, rows: TensorDict) -> None:
        """Add `rows` [steps, E] to E neighbouring streams."""
        index = self.storage.append(first_stream, rows)
        self._unsaved_latents[self.storage.positions(index)] = True
        self.sampler.queue_new_windows()

    def sample(self, batch_size: int) -> tuple[TensorDict, RowIndex]:
        """Rows [batch_size, window], and where they came from."""
        index = self.sampler.draw(batch_size)
        return self[index], index

    def __getitem__(self, index: RowIndex) -> TensorDict:
        return TensorDict(self.storage.read(index), batch_size=index.serial.shape)

    def __setitem__(self, index: RowIndex, values: TensorDict | Mapping[str, torch.Tensor]) -> None:
        """Replace the given fields. Moves no cursor, and skips rows evicted since the draw."""
        arrays = numpy_views(values)
        self._unsaved_latents[self.storage.write(index, arrays)] = True
        if not arrays.keys() <= set(LATENT_KEYS):  # Rare: save again from the first changed row.
            np.minimum.at(self._saved, index.stream, index.serial)

    def unsaved_rows(self) -> Iterator[Segment]:
        """Everything but latents, for rows added since `mark_saved`."""
        keys = tuple(key for key in self.storage.columns if key not in LATENT_KEYS)
        return self._segments(self.storage.held_since(self._saved), keys)

    def unsaved_latents(self, everything: bool) -> Iterator[Segment]:
        """The latents written since `mark_saved`, or all of them."""
        index = self.storage.held_since(self.storage.oldest)
        if not everything:
            index = index.select(self._unsaved_latents[self.storage.positions(index)])
        return self._segments(index, LATENT_KEYS)

    def mark_saved(self) -> None:
        self._saved = self.storage.cursor.copy()
        self._unsaved_latents[:] = False

    def state_dict(self) -> dict[str, Any]:
        """All but the rows themselves."""
        return {
            "oldest": self.storage.oldest.tolist(),
            "cursor": self.storage.cursor.tolist(),
            "sampler": self.sampler.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any], segments: Iterator[Segment]) -> None:
        """Restore from a state and from all segments saved up to it, oldest first."""
        storage = self.storage
        storage.cursor = np.array(state["cursor"], np.int64)
        storage.oldest = np.maximum(state["oldest"], storage.cursor - storage.length)
        self.sampler.load_state_dict(state["sampler"])
        for segment in segments:
            values = numpy_views(segment)
            storage.write(RowIndex(values.pop("stream"), values.pop("serial")), values)
        self.mark_saved()

    def _segments(self, index: RowIndex, keys: tuple[str, ...]) -> Iterator[Segment]:
        row_bytes = sum(self.storage.columns[key][0].nbytes for key in keys)
        rows = max(1, SEGMENT_BYTES // row_bytes)
        for start in range(0, len(index.serial), rows):
            part = index.select(slice(start, start + rows))
            where = {
                "stream": torch.from_numpy(part.stream),
                "serial": torch.from_numpy(part.serial),
            }
            yield self.storage.read(part, keys) | where
