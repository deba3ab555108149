"""The learner as the loop sees it: fed through a pipeline, compiled when due, and traced."""

import torch

from dreamer.learning.compilation import CompileSchedule
from dreamer.learning.learner import Learner
from dreamer.learning.pipeline import make_pipeline
from dreamer.system.devices import kernel_threads
from dreamer.system.profiling import Timers, Trace
from dreamer.training.plan import Plan


class Updates:
    def __init__(self, plan: Plan, learner: Learner, timers: Timers, trace: Trace | None) -> None:
        self.learner, self.pipeline = learner, make_pipeline(learner, timers)
        # A device that sets the pace keeps a core to itself.
        threads = torch.get_num_threads() if plan.config.collector.realtime else kernel_threads()
        self._schedule = CompileSchedule(learner, plan.compile, plan.config.threads or threads)
        self._timers, self._trace = timers, trace

    def prepare(self, updates_left: float) -> None:
        """Call before each update. It changes no training state, so it may be interrupted."""
        with self._timers("compiling"):
            self._schedule.advance(updates_left)
        if self._trace and self._schedule.settled:
            self._trace.step()
