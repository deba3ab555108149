"""Saving one consistent snapshot of all ranks."""

import dataclasses
import time
from pathlib import Path

from dreamer.collection.limiter import Limiter
from dreamer.config import Config
from dreamer.learning.learner import Learner
from dreamer.replay.buffer import ReplayBuffer
from dreamer.runs.checkpoints import Checkpoint, Checkpoints
from dreamer.runs.journal import Entry, read_segments, write_entry
from dreamer.runs.monitor import Monitor


class Snapshots:
    def __init__(
        self,
        config: Config,
        run_dir: Path,
        learner: Learner,
        replay: ReplayBuffer,
        limiter: Limiter,
    ) -> None:
        self._config, self._learner, self._replay, self._limiter = config, learner, replay, limiter
        self._checkpoints, self._ranks = Checkpoints(run_dir), learner.ranks
        self._entry: Entry | None = None
        self._tried_at = time.monotonic()

    def due(self) -> bool:
        return time.monotonic() - self._tried_at >= self._config.checkpoint.every_seconds

    def restore(self, checkpoint: Checkpoint) -> None:
        self._learner.load_state_dict(checkpoint.tensors())
        self._limiter.load_state_dict(checkpoint.content["limiter"])
        self._entry = entry = checkpoint.content["replay"][self._ranks.index]
        self._replay.load_state_dict(entry["state"], read_segments(self._checkpoints.replay, entry))

    def save(self, monitor: Monitor) -> str | None:
        """Call on every rank. Returns what went wrong, in which case earlier checkpoints stand."""
        mine: Entry | str
        try:
            mine = write_entry(self._checkpoints.replay, self._replay, self._entry)
        except OSError as error:
            mine = error.strerror or str(error)
        entries = self._ranks.share(mine)
        problem = next((entry for entry in entries if isinstance(entry, str)), None)
        if self._ranks.leads:
            problem = problem or self._commit(monitor, entries)
            self._checkpoints.prune()
        problem = self._ranks.share(problem)[0]
        if problem is None and not isinstance(mine, str):
            self._entry = mine
            self._replay.mark_saved()
        self._tried_at = time.monotonic()
        return problem

    def _commit(self, monitor: Monitor, entries: list[Entry | str]) -> str | None:
        assert monitor.metrics
        try:
            content = {
                "config": dataclasses.asdict(self._config),
                "spaces": self._learner.spaces.to_json(),
                "counters": monitor.state_dict(),
                "limiter": self._limiter.state_dict(),
                "metrics_bytes": monitor.metrics.sync(),
                "replay": entries,
            }
            self._checkpoints.write(content, self._learner.state_dict())
        except OSError as error:
            return error.strerror or str(error)
        return None
