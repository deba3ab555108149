"""Orders rollouts from workers, and replaces those that die or hang."""

import logging
from collections import deque
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from dreamer.collection.inline import InlineWorkers
from dreamer.collection.pool import ProcessWorkers
from dreamer.collection.protocol import SLOTS, Job, Order, Ready, Rollout, Weights, Workers
from dreamer.collection.stepper import Activity
from dreamer.errors import DreamerError
from dreamer.settings.config import Config
from dreamer.spaces import Spaces
from dreamer.system.clock import Stopwatch
from dreamer.system.processes import Failure

log = logging.getLogger(__name__)

# Where episodes never end, this many steps of each environment show that a worker is healthy.
PROVING_STEPS = 10_000


@dataclass
class WorkerStatus:
    """What the collector knows of one worker. It carries over to the worker's replacement."""

    first_stream: int
    envs: int
    lives: int = 0
    failures: int = 0  # Since it last finished an episode.
    steps: int = 0  # Of each environment, in this life.
    ready: bool = False
    next_serial: int = 0
    open_orders: deque[int] = field(default_factory=deque)
    waiting_since: float = 0.0


def make_workers(config: Config, weights_size: int) -> Workers:
    if config.collector.kind == "ray":
        from dreamer.collection.ray_workers import RayWorkers

        return RayWorkers(config)
    return InlineWorkers() if config.collector.kind == "inline" else ProcessWorkers(weights_size)


class Collector:
    """Workers act only on orders, so collection pauses within `SLOTS` rollouts of the last one.

    `entropy` tells this collector's seeds from those of other ranks and earlier launches.
    """

    def __init__(
        self,
        config: Config,
        spaces: Spaces,
        workers: Workers,
        entropy: list[int],
        traces: Path | None = None,
    ) -> None:
        self._config, self._spaces, self._entropy, self._traces = config, spaces, entropy, traces
        self._settings, self.workers = config.collector, workers
        self.frames_per_step = spaces.frames_per_action(config.env.action_repeat)
        shares = np.array_split(np.arange(self._settings.envs), self._settings.worker_count)
        self._statuses = [WorkerStatus(int(streams[0]), len(streams)) for streams in shares]
        self._restarts, self._clock = 0, Stopwatch()
        for worker in range(len(self._statuses)):
            self._start(worker)

    @property
    def steps_under_way(self) -> int:
        return self._settings.rollout_length * sum(
            s.envs * len(s.open_orders) for s in self._statuses
        )

    def has_free_slot(self) -> bool:
        return any(len(status.open_orders) < SLOTS for status in self._statuses)

    def order(self, weights: Weights, behaviour: Activity) -> None:
        """Ask the least busy worker, and among those the one furthest behind, for a rollout."""
        worker, status = min(
            enumerate(self._statuses), key=lambda p: (len(p[1].open_orders), p[1].next_serial)
        )
        if not status.open_orders:
            status.waiting_since = self._clock.read()
        status.open_orders.append(status.next_serial)
        status.next_serial += 1
        self.workers.order(worker, Order(status.open_orders[-1], behaviour), weights)

    def receive(self, timeout: float) -> list[tuple[int, Rollout]]:
        """Finished rollouts, each with its first stream. Use them before ordering again."""
        rollouts, lost = [], {}
        events, now = self.workers.poll(timeout), self._clock.read()
        for worker, event in events:
            status = self._statuses[worker]
            status.waiting_since = now
            if isinstance(event, Failure):
                lost[worker] = event
            elif isinstance(event, Ready):
                status.ready = True
            elif status.open_orders and event.serial == status.open_orders[0]:
                status.open_orders.popleft()
                status.steps += self._settings.rollout_length
                if event.summary.episodes or status.steps > PROVING_STEPS:
                    status.failures = 0
                rollouts.append((status.first_stream, event))
        for worker, status in enumerate(self._statuses):
            if failure := lost.get(worker) or self._overdue(status, now):
                self._replace(worker, failure)
        return rollouts

    def take_restarts(self) -> int:
        restarts, self._restarts = self._restarts, 0
        return restarts

    def _overdue(self, status: WorkerStatus, now: float) -> Failure | None:
        key = "rollout_timeout" if status.ready else "handshake_timeout"
        limit = getattr(self._settings, key)
        if status.open_orders and now - status.waiting_since > limit:
            return Failure(f"It did not answer within collector.{key}={limit:g} s.")
        return None

    def _replace(self, worker: int, failure: Failure) -> None:
        status = self._statuses[worker]
        self.workers.kill(worker)
        status.failures += 1
        if failure.fatal:
            raise DreamerError(failure.reason)
        if status.failures >= self._settings.max_failures:
            raise DreamerError(
                f"Worker {worker} failed {status.failures} times in a row "
                "(collector.max_failures), with no episode finished in between. The last came "
                f"after {status.steps} steps or a few more:\n{failure.reason}"
            )
        log.warning("Replacing worker %d. %s", worker, failure.reason.splitlines()[-1])
        self._restarts += 1
        self._start(worker)

    def _start(self, worker: int) -> None:
        status = self._statuses[worker]
        seed = int(
            np.random.SeedSequence([*self._entropy, worker, status.lives]).generate_state(1)[0]
        )
        status.lives += 1
        status.ready, status.steps = False, 0
        status.open_orders.clear()
        inline = self._settings.kind == "inline"  # The learner's trace already covers it.
        trace = self._traces / f"worker{worker}.json" if self._traces and not inline else None
        self.workers.start(Job(self._config, self._spaces, worker, status.envs, seed, trace))
