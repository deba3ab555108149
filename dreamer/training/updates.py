"""The learner as the loop sees it: fed through a pipeline, compiled when due, and traced."""

import torch

from dreamer.kernels.compilation import CompileSchedule
from dreamer.kernels.pipeline import make_pipeline
from dreamer.learning.learner import Learner
from dreamer.system.devices import kernel_threads
from dreamer.system.profiling import Timers, Trace
from dreamer.training.plan import Plan

ANNEALED = 0.6  # The last part of the updates on logged data.


class Updates:
    def __init__(self, plan: Plan, learner: Learner, timers: Timers, trace: Trace | None) -> None:
        self.learner, self.pipeline = learner, make_pipeline(learner, timers)
        # A device that sets the pace keeps a core to itself.
        threads = torch.get_num_threads() if plan.config.collector.realtime else kernel_threads()
        self._schedule = CompileSchedule(learner, plan.compile, plan.config.threads or threads)
        self._timers, self._trace, self._data = timers, trace, plan.config.data

    def prepare(self, updates_left: float, on_logs: int) -> None:
        """Call before each update. It changes no training state, so it may be interrupted.

        `on_logs` of the updates that are left come before any collection.
        """
        if self._data.path:
            # No new rows will correct the noise of the last steps, so the rates fall to 0.
            pace = min(1, on_logs / (ANNEALED * self._data.first_updates)) if on_logs else 1
            for optimiser in self.learner.optimisers.values():
                optimiser.pace.fill_(pace)
        with self._timers("compiling"):
            self._schedule.advance(updates_left)
        if self._trace and self._schedule.settled:
            self._trace.step()
