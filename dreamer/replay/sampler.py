"""Choosing windows of consecutive rows."""

from collections import deque
from typing import Any

import numpy as np

from dreamer.replay.storage import RowIndex, Storage


class SliceSampler:
    """Draws windows of `length` rows, at a cost that depends only on the stream count.

    The oldest share s of a stream gets s ** `recency` of its draws, so 1 is uniform.
    A window lies within one stream and never crosses its cursor, but it may span episodes.
    With `online`, each stream's new rows also queue up as back-to-back windows, which go first.
    """

    def __init__(
        self, storage: Storage, length: int, online: bool, seed: int, recency: float = 1
    ) -> None:
        self.storage, self.length, self.online = storage, length, online
        self._recency = recency
        self._random = np.random.default_rng(seed)
        self._queue: deque[tuple[int, int]] = deque(
            maxlen=storage.streams * storage.length // length
        )
        self._unqueued = np.zeros(storage.streams, np.int64)

    def windows_per_stream(self) -> np.ndarray:
        return np.maximum(0, self.storage.cursor - self.storage.oldest - self.length + 1)

    def queue_new_windows(self) -> None:
        while self.online and (full := self._unqueued + self.length <= self.storage.cursor).any():
            self._queue.extend((int(s), int(self._unqueued[s])) for s in np.flatnonzero(full))
            self._unqueued[full] += self.length

    def forget_queue(self) -> None:
        """For when rows have moved, or gone."""
        self._queue.clear()
        self._unqueued = self.storage.cursor.copy()

    def draw(self, count: int) -> RowIndex:
        """[count, length]"""
        windows = self.windows_per_stream()
        ends = windows.cumsum()
        if not ends[-1]:
            raise ValueError(f"No stream holds a window of {self.length} rows yet.")
        picks = self._random.integers(ends[-1], size=count)
        streams = ends.searchsorted(picks, side="right")
        offsets = picks - (ends - windows)[streams]
        if self._recency != 1:
            shares = self._random.random(count) ** (1 / self._recency)
            offsets = (shares * windows[streams]).astype(np.int64).clip(max=windows[streams] - 1)
        starts = self.storage.oldest[streams] + offsets
        queued = 0
        while self._queue and queued < count:
            stream, start = self._queue.popleft()
            if start >= self.storage.oldest[stream]:
                streams[queued], starts[queued] = stream, start
                queued += 1
        serials = starts[:, None] + np.arange(self.length)
        return RowIndex(np.broadcast_to(streams[:, None], serials.shape), serials)

    def state_dict(self) -> dict[str, Any]:
        return {
            "random": self._random.bit_generator.state,
            "queue": list(self._queue),
            "unqueued": self._unqueued.tolist(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._random.bit_generator.state = state["random"]
        self._queue.clear()
        # The window may have grown since the state was saved.
        cursor = self.storage.cursor
        self._queue.extend(
            (s, start) for s, start in state["queue"] if start + self.length <= cursor[s]
        )
        self._unqueued = np.array(state["unqueued"], np.int64)
