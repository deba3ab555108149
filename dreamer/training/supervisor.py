"""What every phase of a run shares: stopping, saving, and the one way out."""

import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from dreamer.errors import DreamerError
from dreamer.learning.ranks import Ranks
from dreamer.loggers.monitor import Monitor
from dreamer.system.signals import Interrupted, StopSignal
from dreamer.training.reports import Reports
from dreamer.training.snapshots import Snapshots
from dreamer.training.updates import Diverged, Updates

log = logging.getLogger(__name__)

Phase = Callable[[], bool]  # Returns whether it reached its end.


@dataclass
class Supervisor:
    ranks: Ranks
    stop: StopSignal
    updates: Updates
    monitor: Monitor
    snapshots: Snapshots
    reports: Reports | None  # The leading rank's.
    _failure: BaseException | None = None

    def run(self, phases: Iterable[Phase]) -> bool:
        """Until the last phase ends (True), a signal (False) or an error. Each of them saves."""
        alone, complete = self.ranks.count == 1, False
        self.stop.when_stuck(self._save if alone else None)
        try:
            if complete := all(phase() for phase in phases):
                self._finish()
        except BaseException as error:
            if not (alone or isinstance(error, Diverged)):
                raise  # The other ranks are not here to add their part.
            self._failure = error
        self.stop.when_stuck(None)
        problem = self._save()
        if self._failure and not isinstance(self._failure, Interrupted):
            raise self._failure
        if problem:
            raise DreamerError(f"The final checkpoint was not saved: {problem} Then resume.")
        return complete and not self._failure

    def may_go_on(self) -> bool:
        """Saves, if that is due. All ranks call it together, and get the same answer."""
        stop = self.stop.requested or self._failure is not None
        save = self.stop.save_requested or self.snapshots.due()
        stop, save = map(any, zip(*self.ranks.share((stop, save)), strict=True))
        if save and not stop:
            self._save()
        return not stop

    @contextmanager
    def failing_together(self) -> Iterator[None]:
        """For one rank's own work. An error in it becomes a stop, which all ranks can save for."""
        try:
            yield
        except (Exception, Interrupted) as error:
            self._failure = self._failure or error

    def report(self, work: Callable[[Reports], None]) -> None:
        """On the leading rank. The others wait at their next `share`, however long it takes."""
        if self.reports and not self._failure:
            with self.failing_together(), self.ranks.busy():
                work(self.reports)

    def _finish(self) -> None:
        self.report(Reports.finish)
        evaluations = self.reports and self.reports.evaluations
        if self.ranks.share(bool(evaluations and (evaluations.busy or evaluations.outdated)))[0]:
            self._save()  # An evaluation can take hours, and the training must not depend on it.
        self.report(Reports.evaluate_last)

    def _save(self) -> str | None:
        """Returns what went wrong. It does not raise, which could hide why the run is ending."""
        asked, self.stop.save_requested = self.stop.save_requested, False
        try:
            self.updates.flush()
            failed = self._failure is not None and not isinstance(self._failure, Interrupted)
            with self.monitor.timers("saving"):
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
