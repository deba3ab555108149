"""The evaluations of a training run: whose weights play, and who hears of the result."""

import functools
import statistics
from collections import deque
from collections.abc import Callable

from torch import Tensor

from dreamer.collection.evaluation import Evaluator
from dreamer.collection.stepper import Episode
from dreamer.learning.learner import Learner
from dreamer.loggers.monitor import Monitor
from dreamer.settings.config import Config
from dreamer.system.signals import StopSignal
from dreamer.training.best import Best

Hearer = Callable[[list[Episode]], None]


class Evaluations:
    def __init__(
        self,
        config: Config,
        evaluator: Evaluator,
        best: Best,
        learner: Learner,
        monitor: Monitor,
        stop: StopSignal,
    ) -> None:
        self._enabled = config.eval.episodes > 0 and config.env.suite != "none"
        self._evaluator, self._best, self._learner = evaluator, best, learner
        self._monitor, self._stop = monitor, stop
        self._waiting: deque[tuple[Tensor, Hearer]] = deque()
        self._hearer: Hearer  # Of the episodes under way.

    @property
    def busy(self) -> bool:
        return self._evaluator.busy or bool(self._waiting)

    @property
    def outdated(self) -> bool:
        """Whether the present weights are yet to be evaluated."""
        counters = self._monitor.counters
        return self._enabled and counters.evaluated_at != counters.frames

    def start(self) -> None:
        """Takes the present weights, which `advance` lets play."""
        if not self._enabled:
            return
        if (rival := self._best.rival) is not None:
            self._waiting.append((rival, lambda played: self._best.score_rival(_mean(played))))
        self._best.nominate(self._monitor.state_dict())
        record = functools.partial(self._record, self._monitor.counters.frames)
        self._waiting.append((self._learner.policy().cpu(), record))

    def advance(self) -> None:
        self._collect()
        while self._waiting and not self._evaluator.busy:
            weights, self._hearer = self._waiting.popleft()
            with self._monitor.timers("reporting"), self._stop.interruptible():
                self._evaluator.start(weights)  # Inline, it plays here.
            self._collect()

    def _collect(self) -> None:
        if episodes := self._evaluator.result():
            self._hearer(episodes)

    def _record(self, frames: int, episodes: list[Episode]) -> None:
        try:
            self._best.judge(_mean(episodes))
        finally:
            self._monitor.evaluated(frames, episodes)


def _mean(episodes: list[Episode]) -> float:
    return statistics.fmean(episode.total_reward for episode in episodes)
