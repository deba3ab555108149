"""Periodic looks at the agent: status rows, evaluations and open-loop predictions."""

import functools
import logging
import time
import traceback
from collections import Counter
from collections.abc import Callable

import numpy as np

from dreamer.errors import explain
from dreamer.learning.open_loop import OBSERVED_ROWS, PREDICTED_ROWS, predict_open_loop
from dreamer.loggers.monitor import Monitor
from dreamer.models.world import WorldModel
from dreamer.plots.traces import write_traces
from dreamer.plots.video import write_dream_video
from dreamer.replay.sampler import SliceSampler
from dreamer.replay.storage import Storage
from dreamer.runs.files import HeldFolder, own_folder, replacing
from dreamer.settings.config import Config
from dreamer.spaces import Spaces
from dreamer.system.clock import POLL_SECONDS
from dreamer.system.signals import StopSignal
from dreamer.training.evaluations import Evaluations
from dreamer.training.updates import Updates

log = logging.getLogger(__name__)

WINDOWS, CANDIDATES = 4, 32


class Every:
    """True once for each multiple of `period` that a count passes; never for a period of 0."""

    def __init__(self, period: int, start: int) -> None:
        self._period, self._last = period, start

    def __call__(self, count: int) -> bool:
        last, self._last = self._last, count
        return self._period > 0 and count // self._period > last // self._period


def _optional(report: Callable[["Reports"], None]) -> Callable[["Reports"], None]:
    """A report changes no training state, so the run can do without one that fails."""

    @functools.wraps(report)
    def attempt(self: "Reports") -> None:
        try:
            report(self)
        except Exception as error:
            self._failures[report] += 1
            count = self._failures[report]
            if count.bit_count() == 1:  # Ever more rarely.
                cause = explain(error) if isinstance(error, OSError) else traceback.format_exc()
                log.warning("A report failed (%d so far); training goes on. %s", count, cause)

    return attempt


class Reports:
    def __init__(
        self,
        config: Config,
        folder: HeldFolder,
        updates: Updates,
        storage: Storage,
        monitor: Monitor,
        evaluations: Evaluations,
        stop: StopSignal,
    ) -> None:
        self._config, self._evaluations = config, evaluations
        self._folder, self._stop, self._failures = folder, stop, Counter[object]()
        self._learner, self._pipeline = updates.learner, updates.pipeline
        self._storage, self._monitor, self._timers = storage, monitor, monitor.timers
        self._status_at = self._dreamt_at = self._now
        self._status_due = Every(config.log.every_frames, frames := monitor.counters.frames)
        self._evaluation_due = Every(config.eval.every_frames, frames)
        self._dream_due = Every(config.log.report_every_frames, frames)
        self.dreamt_from = storage  # Of open-loop predictions.
        self.measures: list[Callable[[WorldModel], dict[str, float]]] = []  # For status rows.
        self.status: dict[str, float] = {}  # The latest.

    @property
    def _now(self) -> tuple[int, int]:
        return self._monitor.counters.frames, self._monitor.counters.updates

    def poll(self) -> None:
        frames = self._monitor.counters.frames
        self._show_progress()
        if frames < self._config.frames:  # `finish` covers the end, once the last updates are in.
            if self._status_due(frames):
                self.write_status()
            if self._dream_due(frames):
                self._write_dream()
            if not self._evaluations.busy and self._evaluation_due(frames):
                self._start_evaluation()
        self._collect_evaluation()

    def finish(self) -> None:
        if self._now != self._status_at:
            self.write_status()
            self._show_total()
        if self._config.log.report_every_frames and self._now != self._dreamt_at:
            self._write_dream()

    @property
    def evaluation_remains(self) -> bool:
        return self._evaluations.busy or self._evaluations.outdated

    def evaluate_last(self) -> None:
        self._await_evaluation()
        if self._evaluations.outdated:
            self._start_evaluation()
            self._await_evaluation()

    @_optional
    def _show_progress(self) -> None:
        self._monitor.show_progress()

    @_optional
    def _show_total(self) -> None:
        self._monitor.show_progress(final=True)

    @_optional
    def write_status(self) -> None:
        self._status_at, learner, counters = self._now, self._learner, self._monitor.counters
        rows = learner.config.batch_size * learner.config.length * learner.ranks.count
        metrics = {name: float(value) for name, value in self._pipeline.metrics.items()}
        metrics |= {
            "learner/skipped_updates": int(learner.skips),
            "learner/compiled": int(learner.compiled),
            "learner/train_ratio": counters.updates * rows / max(1, counters.steps),
        }
        for measure in self.measures:
            with self._timers("reporting"):
                metrics |= measure(learner.agent.world)
        self.status = metrics | {"replay/rows": len(self._storage)}
        self._monitor.write_status(self.status)

    @_optional
    def _start_evaluation(self) -> None:
        self._evaluations.start()

    @_optional
    def _collect_evaluation(self) -> None:
        self._evaluations.advance()

    def _await_evaluation(self) -> None:
        self._collect_evaluation()
        while self._evaluations.busy:
            with self._stop.interruptible():
                time.sleep(POLL_SECONDS)
            self._collect_evaluation()

    @_optional
    def _write_dream(self) -> None:
        self._dreamt_at, storage = self._now, self.dreamt_from
        frames = self._monitor.counters.frames
        sampler = SliceSampler(storage, OBSERVED_ROWS + PREDICTED_ROWS, online=False, seed=frames)
        if not sampler.windows_per_stream().any():
            return
        with self._timers("reporting"), self._stop.interruptible():
            index = sampler.draw(CANDIDATES)
            resets = storage.read(index, ("is_first",))["is_first"][:, 1:].sum(1)
            batch = storage.read(index.select(resets.argsort(stable=True)[:WINDOWS].numpy()))
            truth, prediction, errors = predict_open_loop(self._learner.agent.world, batch)
            media, stem = {}, own_folder(self._folder.path / "videos") / f"open_loop_{frames:09d}"
            if "image" in truth:
                media["report/open_loop_video"] = path = stem.with_suffix(".mp4")
                with replacing(path, path.suffix) as partial:
                    write_dream_video(partial, truth["image"], prediction["image"])
            if keys := [key for key in ("vector", "category") if key in truth]:
                media["report/open_loop_traces"] = path = stem.with_suffix(".png")
                real, predicted = (
                    np.concatenate([side[key][0] for key in keys], -1)
                    for side in (truth, prediction)
                )
                names = _trace_names(self._learner.spaces)
                with replacing(path, path.suffix) as partial:
                    write_traces(partial, names, real, predicted, OBSERVED_ROWS)
        self._monitor.write({"report/open_loop_error": float(errors.mean())}, media)


def _trace_names(spaces: Spaces) -> list[str]:
    widths = [(f, f.size) for f in spaces.observed("vector")] + [
        (f, sum(f.classes)) for f in spaces.observed("category")
    ]
    return [f"{field.name()}[{index}]" for field, width in widths for index in range(width)]
