"""How much room replay needs, and the memory or file that gives it."""

import errno
import math
import mmap
import os
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from tqdm import tqdm

from dreamer.errors import DreamerError
from dreamer.records import Layout, block_bytes, row_layout
from dreamer.replay.storage import Storage
from dreamer.settings.config import Config
from dreamer.spaces import Spaces

HEADROOM = 1.1  # Reset rows come on top of agent steps.
MAP_NORESERVE = 0x4000 if sys.platform == "linux" else 0


class ReplayPlan(NamedTuple):
    """The size of a buffer that is yet to be allocated."""

    layout: Layout
    shape: tuple[int, int]  # Streams, and rows in each.
    expected_rows: int  # At the end of the run. Only rows in use take memory.
    added_rows: int  # Over the whole run, evicted ones included.
    on_disk: bool

    @property
    def expected_bytes(self) -> int:
        return block_bytes(self.layout, (self.expected_rows,))

    @property
    def reserved_bytes(self) -> int:
        return block_bytes(self.layout, self.shape)

    def allocate(self, run_dir: Path) -> Storage:
        if self.on_disk:
            return Storage(self.layout, *self.shape, reserve_on_disk(run_dir, self.reserved_bytes))
        return in_memory(self.layout, self.shape)

    def __str__(self) -> str:
        where = "on disk" if self.on_disk else "in memory"
        return f"about {self.expected_rows:,} rows, {readable_size(self.expected_bytes)} {where}"


def in_memory(layout: Layout, shape: tuple[int, int]) -> Storage:
    """Only the rows that are written take any."""
    memory = mmap.mmap(-1, block_bytes(layout, shape), mmap.MAP_PRIVATE | MAP_NORESERVE)
    return Storage(layout, *shape, memory)


def plan_replay(config: Config, spaces: Spaces, ranks: int, stored_per_stream: int) -> ReplayPlan:
    """Streams share `replay.capacity` evenly, but are no longer than the run could make them."""
    collector, capacity = config.collector, config.replay.capacity
    steps = math.ceil(config.frames / spaces.frames_per_action(config.env.action_repeat))
    # At the most, one worker collects everything, in episodes of one step and so of two rows.
    most = 2 * steps // (collector.envs // collector.worker_count)
    most += 4 * collector.rollout_length + config.learner.window
    length = max(stored_per_stream, min(capacity // collector.envs, most))
    added = math.ceil(HEADROOM * steps / ranks)
    return ReplayPlan(
        row_layout(spaces, config.model.rssm),
        (collector.envs, length),
        min(capacity, added),
        added,
        config.replay.storage == "disk",
    )


def reserve_on_disk(directory: Path, nbytes: int) -> mmap.mmap:
    """Memory backed by a nameless file. A sparse one would turn a full disk into SIGBUS later."""
    with tempfile.TemporaryFile(dir=directory) as file:
        try:
            if hasattr(os, "posix_fallocate"):
                os.posix_fallocate(file.fileno(), 0, nbytes)
            else:
                for _ in range(0, nbytes, 2**20):
                    file.write(bytes(2**20))
                file.flush()
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise
            raise DreamerError(
                f"Cannot reserve {readable_size(nbytes)} for replay in {directory}. "
                "Lower replay.capacity, or free some space."
            ) from None
        return mmap.mmap(file.fileno(), nbytes)


def readable_size(nbytes: float) -> str:
    return str(tqdm.format_sizeof(nbytes, "B"))
