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
class Post:
    """The place of one worker, which outlasts the worker."""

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
        shares = np.array_split(np.arange(self._settings.envs), self._settings.worker_count)
        self._posts = [Post(int(streams[0]), len(streams)) for streams in shares]
        self._restarts, self._clock = 0, Stopwatch()
        for worker in range(len(self._posts)):
            self._start(worker)

    @property
    def steps_under_way(self) -> int:
        return self._settings.rollout_length * sum(p.envs * len(p.open_orders) for p in self._posts)

    def has_free_slot(self) -> bool:
        return any(len(post.open_orders) < SLOTS for post in self._posts)

    def order(self, weights: Weights, behaviour: Activity) -> None:
        """Ask the least busy worker, and among those the one furthest behind, for a rollout."""
        worker, post = min(
            enumerate(self._posts), key=lambda p: (len(p[1].open_orders), p[1].next_serial)
        )
        if not post.open_orders:
            post.waiting_since = self._clock.read()
        post.open_orders.append(post.next_serial)
        post.next_serial += 1
        self.workers.order(worker, Order(post.open_orders[-1], behaviour), weights)

    def receive(self, timeout: float) -> list[tuple[int, Rollout]]:
        """Finished rollouts, each with its first stream. Use them before ordering again."""
        rollouts, lost = [], {}
        events, now = self.workers.poll(timeout), self._clock.read()
        for worker, event in events:
            post = self._posts[worker]
            post.waiting_since = now
            if isinstance(event, Failure):
                lost[worker] = event
            elif isinstance(event, Ready):
                post.ready = True
            elif post.open_orders and event.serial == post.open_orders[0]:
                post.open_orders.popleft()
                post.steps += self._settings.rollout_length
                if event.summary.episodes or post.steps > PROVING_STEPS:
                    post.failures = 0
                rollouts.append((post.first_stream, event))
        for worker, post in enumerate(self._posts):
            if failure := lost.get(worker) or self._overdue(post, now):
                self._replace(worker, failure)
        return rollouts

    def take_restarts(self) -> int:
        restarts, self._restarts = self._restarts, 0
        return restarts

    def _overdue(self, post: Post, now: float) -> Failure | None:
        key = "rollout_timeout" if post.ready else "handshake_timeout"
        limit = getattr(self._settings, key)
        if post.open_orders and now - post.waiting_since > limit:
            return Failure(f"It did not answer within collector.{key}={limit:g} s.")
        return None

    def _replace(self, worker: int, failure: Failure) -> None:
        post = self._posts[worker]
        self.workers.kill(worker)
        post.failures += 1
        if failure.fatal:
            raise DreamerError(failure.reason)
        if post.failures >= self._settings.max_failures:
            raise DreamerError(
                f"Worker {worker} failed {post.failures} times in a row (collector.max_failures), "
                f"with no episode finished in between. The last came after {post.steps} steps "
                f"or a few more:\n{failure.reason}"
            )
        log.warning("Replacing worker %d. %s", worker, failure.reason.splitlines()[-1])
        self._restarts += 1
        self._start(worker)

    def _start(self, worker: int) -> None:
        post = self._posts[worker]
        seed = int(
            np.random.SeedSequence([*self._entropy, worker, post.lives]).generate_state(1)[0]
        )
        post.lives += 1
        post.ready, post.steps = False, 0
        post.open_orders.clear()
        inline = self._settings.kind == "inline"  # The learner's trace already covers it.
        trace = self._traces / f"worker{worker}.json" if self._traces and not inline else None
        self.workers.start(Job(self._config, self._spaces, worker, post.envs, seed, trace))
