"""Keeps a device going while nobody orders its rollouts."""

import gc
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future

import torch
from torch import Tensor

from dreamer.collection.protocol import Job, Weights
from dreamer.collection.stepper import Activity, Stepper, Summary
from dreamer.records import OBSERVATION_KEYS, allocate_columns


class FreeRunning:
    """From the first order on, the device fills rollouts into a queue, with the newest weights.

    `load` and `fill` stand in for the stepper's on a second thread, and take from that queue.
    """

    def __init__(self, stepper: Stepper, job: Job) -> None:
        self._stepper, self._job = stepper, job
        self._weights = Weights(-1, torch.empty(0))
        self._wanted: tuple[Weights, Activity] | None = None
        self._woken = threading.Event()
        self._finished: queue.SimpleQueue[tuple[dict[str, Tensor], Summary]] = queue.SimpleQueue()
        # The policy's first step is slow, and after a random prefill would fall between commands.
        blank = allocate_columns(job.layout, (job.envs,))
        observation = {key: blank[key] for key in OBSERVATION_KEYS if key in job.layout}
        stepper.acting(observation, ~blank["is_first"], "explore")
        gc.freeze()  # Or a full collection would walk all that the environment has imported.

    def load(self, version: int, weights: torch.Tensor) -> None:
        if version != self._weights.version:  # Copied: their box is free once the order is filled.
            self._weights = Weights(version, weights.clone())

    def fill(self, slot: dict[str, Tensor], behaviour: Activity) -> Summary:
        self._wanted = (self._weights, behaviour)
        self._woken.set()
        rows, summary = self._finished.get()
        for key, column in rows.items():
            slot[key].copy_(column)
        summary.backlog = self._finished.qsize()
        return summary

    def run(self, serve: Callable[["FreeRunning"], None]) -> None:
        """Drive the device until `serve` returns. It stays on this thread, as drivers expect."""
        served: Future[None] = Future()

        def serve_and_tell() -> None:
            try:
                serve(self)
                served.set_result(None)
            except Exception as error:
                served.set_exception(error)
            self._woken.set()

        threading.Thread(target=serve_and_tell, daemon=True).start()
        self._woken.wait()
        while self._wanted and not served.done():
            weights, behaviour = self._wanted
            self._stepper.load(*weights)
            rows = allocate_columns(self._job.layout, self._job.slot_shape)
            self._finished.put((rows, self._stepper.fill(rows, behaviour)))
        served.result()
