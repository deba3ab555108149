"""Periodic looks at the agent: status rows, evaluations and open-loop predictions."""

import logging
from pathlib import Path

import numpy as np
import torch

from dreamer.collection.evaluation import Evaluator
from dreamer.config import Config
from dreamer.learning.learner import Learner
from dreamer.learning.open_loop import OBSERVED_ROWS, PREDICTED_ROWS, predict_open_loop
from dreamer.learning.pipeline import Pipeline
from dreamer.profiling import Timers
from dreamer.replay.sampler import SliceSampler
from dreamer.replay.storage import Storage
from dreamer.runs.monitor import Monitor
from dreamer.runs.video import write_dream_video, write_traces
from dreamer.spaces import Spaces

log = logging.getLogger(__name__)

WINDOWS, CANDIDATES = 4, 32


class Every:
    """True once for each multiple of `period` that a count passes; never for a period of 0."""

    def __init__(self, period: int, start: int) -> None:
        self._period, self._last = period, start

    def __call__(self, count: int) -> bool:
        last, self._last = self._last, count
        return self._period > 0 and count // self._period > last // self._period


class Reports:
    def __init__(
        self,
        config: Config,
        run_dir: Path,
        learner: Learner,
        pipeline: Pipeline,
        storage: Storage,
        monitor: Monitor,
        timers: Timers,
    ) -> None:
        self._config, self._videos, self._learner, self._pipeline = (
            config,
            run_dir / "videos",
            learner,
            pipeline,
        )
        self._storage, self._monitor, self._timers = storage, monitor, timers
        self._evaluator = Evaluator(config, learner.spaces)
        self._evaluating_at = self._status_at = self._dreamt_at = frames = monitor.counters.frames
        self._status_due = Every(config.log.every_frames, frames)
        self._evaluation_due = Every(config.eval.every_frames, frames)
        self._dream_due = Every(config.log.report_every_frames, frames)

    def poll(self) -> None:
        frames = self._monitor.counters.frames
        self._monitor.show_progress()
        if frames < self._config.frames:  # `finish` covers the end, once the last updates are in.
            if self._status_due(frames):
                self._write_status()
            if self._dream_due(frames):
                self._write_dream()
            if not self._evaluator.busy and self._evaluation_due(frames):
                self._start_evaluation()
        self._collect_evaluation()

    def finish(self) -> None:
        counters = self._monitor.counters
        if counters.frames != self._status_at:
            self._write_status()
            self._monitor.show_progress(final=True)
        if self._config.log.report_every_frames and counters.frames != self._dreamt_at:
            self._write_dream()
        self._await_evaluation()
        if counters.evaluated_at != counters.frames:
            self._start_evaluation()
            self._await_evaluation()

    def close(self) -> None:
        self._evaluator.close()

    def _write_status(self) -> None:
        self._status_at, learner = self._monitor.counters.frames, self._learner
        metrics = {name: float(value) for name, value in self._pipeline.metrics.items()}
        metrics |= {
            "learner/skipped_updates": int(learner.skips),
            "learner/compiled": int(learner.compiled),
        }
        self._monitor.write_status(
            metrics | {"replay/rows": len(self._storage)}, self._timers.take()
        )

    def _start_evaluation(self) -> None:
        if self._config.eval.episodes:
            self._evaluating_at = self._monitor.counters.frames
            with self._timers("reporting"):
                self._evaluator.start(torch.cat(self._learner.agent.acting_tensors()).cpu())

    def _collect_evaluation(self, timeout: float = 0.0) -> None:
        if episodes := self._evaluator.result(timeout):
            self._monitor.evaluated(self._evaluating_at, episodes)

    def _await_evaluation(self) -> None:
        self._collect_evaluation()
        while self._evaluator.busy:
            self._collect_evaluation(timeout=1.0)

    def _write_dream(self) -> None:
        self._dreamt_at = frames = self._monitor.counters.frames
        sampler = SliceSampler(
            self._storage, OBSERVED_ROWS + PREDICTED_ROWS, online=False, seed=frames
        )
        if not sampler.windows_per_stream().any():
            return
        with self._timers("reporting"):
            index = sampler.draw(CANDIDATES)
            resets = self._storage.read(index, ("is_first",))["is_first"][:, 1:].sum(1)
            batch = self._storage.read(index.select(resets.argsort(stable=True)[:WINDOWS].numpy()))
            truth, prediction, error = predict_open_loop(self._learner.agent, batch)
            media, stem = {}, self._videos / f"open_loop_{frames:09d}"
            try:
                if "image" in truth:
                    media["report/open_loop_video"] = path = stem.with_suffix(".mp4")
                    write_dream_video(path, truth["image"], prediction["image"])
                if keys := [key for key in ("vector", "category") if key in truth]:
                    media["report/open_loop_traces"] = path = stem.with_suffix(".png")
                    real, predicted = (
                        np.concatenate([side[key][0] for key in keys], -1)
                        for side in (truth, prediction)
                    )
                    write_traces(
                        path, _trace_names(self._learner.spaces), real, predicted, OBSERVED_ROWS
                    )
            except (OSError, RuntimeError) as problem:  # A full disk, or no ffmpeg.
                log.warning(
                    "Cannot write the open-loop report: %s", str(problem).strip().splitlines()[0]
                )
                media = {}
            self._monitor.write({"report/open_loop_error": error}, media)


def _trace_names(spaces: Spaces) -> list[str]:
    widths = [(f, f.size) for f in spaces.observed("vector")] + [
        (f, sum(f.classes)) for f in spaces.observed("category")
    ]
    return [f"{field.name()}[{index}]" for field, width in widths for index in range(width)]
