"""The loop where collection, replay and learning meet."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import numpy as np

from dreamer.collection.acting import Behaviour
from dreamer.collection.collector import Collector
from dreamer.collection.limiter import Limiter
from dreamer.collection.protocol import Weights
from dreamer.collection.stepper import Summary
from dreamer.errors import DreamerError
from dreamer.kernels.pipeline import Finished
from dreamer.loggers.monitor import Monitor
from dreamer.replay.buffer import ReplayBuffer
from dreamer.replay.logged import MixedReplay
from dreamer.system.signals import Interrupted, StopSignal
from dreamer.training.plan import Plan
from dreamer.training.reports import Reports
from dreamer.training.snapshots import Snapshots
from dreamer.training.updates import Updates

log = logging.getLogger(__name__)

IDLE_SECONDS = 0.05


@dataclass
class Trainer:
    """Collects, stores and learns in turn, as far as the limiter lets each go."""

    plan: Plan
    collector: Collector
    limiter: Limiter
    replay: ReplayBuffer
    batches: ReplayBuffer | MixedReplay  # `replay`, with any logged rows.
    updates: Updates
    monitor: Monitor
    snapshots: Snapshots
    reports: Reports | None  # The leading rank's.

    def __post_init__(self) -> None:
        self.config, self.ranks = self.plan.config, self.plan.ranks
        self.pipeline, self.timers = self.updates.pipeline, self.monitor.timers
        self._failure: BaseException | None = None
        self._can_sample = False  # On every rank.

    def run(self, stop: StopSignal) -> bool:
        """Train until `config.frames` (True), a signal (False) or an error. Each of them saves."""
        self.stop, alone, complete = stop, self.ranks.count == 1, False
        self.stop.when_stuck(self._save if alone else None)
        try:
            complete = self._loop()
        except BaseException as error:
            if not alone:  # The other ranks are not here to add their part.
                raise
            self._failure = error
        self.stop.when_stuck(None)
        problem = self._save()
        if self._failure and not isinstance(self._failure, Interrupted):
            raise self._failure
        if problem:
            raise DreamerError(f"The final checkpoint was not saved: {problem} Then resume.")
        return complete and not self._failure

    def _loop(self) -> bool:
        self._count([])
        while True:
            summaries: list[Summary] = []
            with self._failing_together():
                self._order_rollouts()
                self._store_rollouts(summaries)
            self._count(summaries)
            # Every decision from here on rests on shared facts, so all ranks take it together.
            facts = (
                self.stop.requested or self._failure is not None,
                self.stop.save_requested or self.snapshots.due(),
                self.collector.steps_under_way,
            )
            stop, save, collecting = map(any, zip(*self.ranks.share(facts), strict=True))
            if stop:
                return False
            if save:
                self._save()
            if self._may_update():
                self._update()
            elif self.monitor.counters.frames >= self.config.frames and not collecting:
                break
            if self.reports:
                with self._failing_together(), self.ranks.busy():
                    self.reports.poll()
        if self.reports:
            with self._failing_together(), self.ranks.busy():
                self.reports.finish()
        if self.ranks.share(bool(self.reports and self.reports.evaluation_remains))[0]:
            self._save()  # An evaluation can take hours, and the training must not depend on it.
        if self.reports and not self._failure:
            with self._failing_together(), self.ranks.busy():
                self.reports.evaluate_last()
        return True

    @contextmanager
    def _failing_together(self) -> Iterator[None]:
        """For one rank's own work. An error in it becomes a stop, which all ranks can save for."""
        try:
            yield
        except (Exception, Interrupted) as error:
            self._failure = self._failure or error

    def _may_update(self) -> bool:
        return self._updates_on_logs() > 0 or (self._can_sample and self.limiter.may_update())

    def _updates_on_logs(self) -> int:
        """How many are still to come before any collection."""
        counters = self.monitor.counters
        return 0 if counters.steps else max(0, self.config.data.first_updates - counters.updates)

    def _order_rollouts(self) -> None:
        config, counters = self.config, self.monitor.counters
        behaviour: Behaviour = (
            "explore" if config.collector.policy == "agent" else config.collector.policy
        )
        while self.collector.has_free_slot() and not self._updates_on_logs():
            under_way = self.collector.steps_under_way * self.ranks.count
            frames = counters.frames + under_way * config.env.action_repeat
            # After a loss of replay, updates may be owed that only new rows make possible.
            wanted = self.limiter.may_collect(under_way) or not self._can_sample
            if frames >= config.frames or not wanted:
                return
            with self.timers("transfer"):
                weights = Weights(*self.pipeline.weights(counters.updates))
            at_random = config.prefill.random and counters.steps + under_way < config.prefill.steps
            with self.stop.interruptible():  # Inline, this runs the environments.
                self.collector.order(weights, "random" if at_random else behaviour)

    def _store_rollouts(self, stored: list[Summary]) -> None:
        with self.timers("waiting"):
            rollouts = self.collector.receive(0 if self._may_update() else IDLE_SECONDS)
        for first_stream, (_, rows, summary) in rollouts:
            with self.timers("storing"):
                self.replay.append(first_stream, rows, summary.kept)
            stored.append(summary)
            for name, seconds in summary.seconds.items():
                self.timers.add(name, seconds)

    def _count(self, stored: list[Summary]) -> None:
        can_sample = bool(self.replay.sampler.windows_per_stream().any())
        news = self.ranks.share((stored, self.collector.take_restarts(), can_sample))
        counters, steps_before = self.monitor.counters, self.monitor.counters.steps
        self._can_sample = all(can for *_, can in news)
        for summaries, restarts, _ in news:
            counters.restarts += restarts
            for s in summaries:
                with self._failing_together():  # It counts first, and then logs.
                    self.monitor.collected(s.steps, s.frames, s.version, s.episodes, s.faults)
        self.limiter.collected(counters.steps - steps_before, counters.steps, self._can_sample)

    def _update(self) -> None:
        config, counters = self.config, self.monitor.counters
        steps_left = (config.frames - counters.frames) / config.env.action_repeat
        owed = self.limiter.owed + (on_logs := self._updates_on_logs())
        with suppress(Interrupted), self.stop.interruptible():
            self.updates.prepare(owed + steps_left * self.limiter.updates_per_step, on_logs)
        with self.timers("sampling"):
            batch, index = self.batches.sample(config.learner.batch_size)
        finished = self.pipeline.submit(dict(batch.items()), counters.updates, index)
        counters.updates += 1
        if on_logs:
            counters.evaluated_at = -1  # The weights have changed, though the frames have not.
        else:
            self.limiter.updated()
        self._write_back(finished)
        if any(result.skips_in_a_row >= config.learner.max_skips for result in finished):
            self._failure = DreamerError(
                f"The loss or gradient was not finite in {config.learner.max_skips} updates "
                "in a row (learner.max_skips); none of them was applied. Check the scale of "
                "observations and rewards, or lower the learning rates."
            )

    def _write_back(self, finished: list[Finished]) -> None:
        with self.timers("storing"):
            for index, latents, skipped in finished:
                if not skipped:
                    trained = index.select(np.s_[:, -self.config.learner.length :])
                    self.batches[trained] = latents

    def _save(self) -> str | None:
        """Returns what went wrong. It does not raise, which could hide why the run is ending."""
        asked, self.stop.save_requested = self.stop.save_requested, False
        try:
            self._write_back(self.pipeline.flush())
            failed = self._failure is not None and not isinstance(self._failure, Interrupted)
            with self.timers("saving"):
                problem = self.snapshots.save(self.monitor, distrust=failed)
        except Exception as error:
            if self.ranks.count > 1:  # The ranks would be out of step from here on.
                raise
            problem = f"{type(error).__name__}: {error}."
        if problem:
            log.warning("Cannot save a checkpoint, so the previous one stands: %s", problem)
        elif asked or self._failure:
            log.info("Saved at %s frames.", f"{self.monitor.counters.frames:,}")
        return problem
