"""The loop where collection, replay and learning meet."""

import logging
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from dreamer.collection.collector import Collector
from dreamer.collection.limiter import Limiter
from dreamer.collection.protocol import Weights
from dreamer.config import Config
from dreamer.errors import DreamerError
from dreamer.learning.compilation import CompileSchedule
from dreamer.learning.pipeline import Finished, Pipeline
from dreamer.learning.ranks import Ranks
from dreamer.models.acting import Behaviour
from dreamer.profiling import Timers, Trace
from dreamer.replay.buffer import ReplayBuffer
from dreamer.runs.monitor import Monitor
from dreamer.signals import Interrupted, StopSignal
from dreamer.training.reports import Reports
from dreamer.training.snapshots import Snapshots

log = logging.getLogger(__name__)

IDLE_SECONDS = 0.05


@dataclass
class Trainer:
    config: Config
    collector: Collector
    limiter: Limiter
    replay: ReplayBuffer
    pipeline: Pipeline
    compilation: CompileSchedule
    ranks: Ranks
    monitor: Monitor
    snapshots: Snapshots
    reports: Reports | None  # The leading rank's.
    timers: Timers
    trace: Trace | None
    stop: StopSignal

    def run(self) -> bool:
        """Train until `config.frames` (True) or a signal (False), and save either way."""
        try:
            complete = self._loop()
            if complete and self.reports:
                with self.stop.interruptible():
                    self.reports.finish()
        except Interrupted:
            complete = False
        except DreamerError:
            if self.ranks.count == 1:  # The other ranks are not here to add their part.
                self._save()
            raise
        if problem := self._save():
            raise DreamerError(
                f"The final checkpoint was not saved: {problem}. Free some space, then resume."
            )
        return complete

    def _loop(self) -> bool:
        while True:
            self._order_rollouts()
            self._store_rollouts()
            # Every decision from here on rests on shared facts, so all ranks take it together.
            facts = (self.stop.requested, self.snapshots.due(), self.collector.steps_under_way)
            stop, save, collecting = map(any, zip(*self.ranks.share(facts), strict=True))
            if stop:
                return False
            if self.limiter.may_update():
                self._update()
            elif self.monitor.counters.frames >= self.config.frames and not collecting:
                return True
            if self.reports:
                self.reports.poll()
            if save:
                self._save()

    def _order_rollouts(self) -> None:
        config, counters = self.config, self.monitor.counters
        behaviour: Behaviour = (
            "explore" if config.collector.policy == "agent" else config.collector.policy
        )
        while self.collector.has_free_slot():
            under_way = self.collector.steps_under_way * self.ranks.count
            frames = counters.frames + under_way * config.env.action_repeat
            if frames >= config.frames or not self.limiter.may_collect(under_way):
                return
            with self.timers("transfer"):
                weights = Weights(*self.pipeline.weights(counters.updates))
            blind = config.prefill.random and counters.steps + under_way < config.prefill.steps
            self.collector.order(weights, "random" if blind else behaviour)

    def _store_rollouts(self) -> None:
        with self.timers("waiting"):
            rollouts = self.collector.receive(0 if self.limiter.may_update() else IDLE_SECONDS)
        for first_stream, (_, rows, summary) in rollouts:
            with self.timers("storing"):
                self.replay.append(first_stream, rows)
            for name, seconds in summary.seconds.items():
                self.timers.add(name, seconds)
        can_sample = bool(self.replay.sampler.windows_per_stream().any())
        news = self.ranks.share(
            ([r.summary for _, r in rollouts], self.collector.take_restarts(), can_sample)
        )
        counters, steps_before = self.monitor.counters, self.monitor.counters.steps
        for summaries, restarts, _ in news:
            counters.restarts += restarts
            for s in summaries:
                self.monitor.collected(s.steps, s.frames, s.version, s.episodes, s.faults)
        self.limiter.collected(
            counters.steps - steps_before, counters.steps, all(can for *_, can in news)
        )

    def _update(self) -> None:
        config, counters = self.config, self.monitor.counters
        steps_left = (config.frames - counters.frames) / config.env.action_repeat
        with suppress(Interrupted), self.stop.interruptible(), self.timers("compiling"):
            self.compilation.advance(self.limiter.owed + steps_left * self.limiter.updates_per_step)
        if self.trace and self.compilation.settled:
            self.trace.step()
        with self.timers("sampling"):
            batch, index = self.replay.sample(config.learner.batch_size)
        finished = self.pipeline.submit(dict(batch.items()), counters.updates, index)
        counters.updates += 1
        self.limiter.updated()
        self._write_back(finished)
        if any(result.skips_in_a_row >= config.learner.max_skips for result in finished):
            raise DreamerError(
                f"The loss or gradient was not finite in {config.learner.max_skips} updates "
                "in a row (learner.max_skips); none of them was applied. Check the scale of "
                "observations and rewards, or lower the learning rates."
            )

    def _write_back(self, finished: list[Finished]) -> None:
        with self.timers("storing"):
            for index, latents, skipped in finished:
                if not skipped:
                    self.replay[index.select(np.s_[:, -self.config.learner.length :])] = latents

    def _save(self) -> str | None:
        self._write_back(self.pipeline.flush())
        with self.timers("saving"):
            problem = self.snapshots.save(self.monitor)
        if problem:
            log.warning("Cannot save a checkpoint: %s. The previous one stands.", problem)
        return problem
