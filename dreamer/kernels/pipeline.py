"""Feeds host batches to the learner, and brings its results and weights back to the host."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from dreamer.kernels.capture import UpdateFunction, captured_update
from dreamer.kernels.publishing import PolicyCheck
from dreamer.kernels.transfer import Download, Pinned, Upload
from dreamer.learning.learner import Learner
from dreamer.system.profiling import Timers


class Finished(NamedTuple):
    """One update's results, on the host."""

    tag: Any  # As submitted with its batch.
    latents: dict[str, Tensor]
    skips_in_a_row: int


class Pipeline(Protocol):
    metrics: dict[str, Tensor]  # Of the latest update, on the learner's device.

    def submit(self, batch: Mapping[str, Tensor], update: int, tag: Any) -> list[Finished]:
        """Start the run's `update`-th update. Results may come with a later call."""

    def flush(self) -> list[Finished]: ...

    def weights(self, version: int) -> tuple[int, Tensor]:
        """The newest flat acting weights that can be had without waiting, and their version."""


class HostPipeline:
    def __init__(self, learner: Learner, timers: Timers) -> None:
        self._learner, self._timers = learner, timers
        self._check_policy = PolicyCheck(learner.agent)
        self._weights = (-1, torch.empty(0))
        self.metrics: dict[str, Tensor] = {}

    def submit(self, batch: Mapping[str, Tensor], update: int, tag: Any) -> list[Finished]:
        with self._timers("update"):
            latents, self.metrics, skips = self._learner.update(batch, self._learner.noise(update))
            self._check_policy(batch)
        return [Finished(tag, latents, int(skips))]

    def flush(self) -> list[Finished]:
        return []

    def weights(self, version: int) -> tuple[int, Tensor]:
        if version != self._weights[0]:
            self._weights = (version, self._learner.weights())
        return self._weights


class CudaPipeline:
    """Runs one update ahead: the host reads update n's results while the GPU runs n + 1."""

    def __init__(self, learner: Learner, timers: Timers) -> None:
        self._learner, self._timers = learner, timers
        self._upload, self._results, self._publish = (
            Upload(learner.placement.device),
            Download(),
            Download(),
        )
        self._update: UpdateFunction = learner.update
        self._to_capture = learner.config.cuda_graph
        self._pending: list[tuple[Any, Pinned]] = []
        self._check_policy = PolicyCheck(learner.agent)
        self._arrived: tuple[int, Pinned] | None = None
        self._travelling: tuple[int, Pinned] | None = None
        self.metrics: dict[str, Tensor] = {}

    def submit(self, batch: Mapping[str, Tensor], update: int, tag: Any) -> list[Finished]:
        learner = self._learner
        with self._timers("transfer"):
            batch = self._upload(batch)
        with self._timers("update"):
            noise = learner.noise(update)
            if self._to_capture:
                self._update, self._to_capture = captured_update(learner, batch, noise), False
            latents, self.metrics, skips = self._update(batch, noise)
            results = self._results.start(latents | {"skips": skips})
            self._check_policy(batch)
            finished = self.flush()
        self._pending.append((tag, results))
        return finished

    def flush(self) -> list[Finished]:
        if not self._pending:
            return []
        tag, results = self._pending.pop()
        results.copied.synchronize()
        latents = dict(results.tensors)
        skips = int(latents.pop("skips"))
        return [Finished(tag, latents, skips)]

    def weights(self, version: int) -> tuple[int, Tensor]:
        if self._travelling and self._travelling[1].copied.query():
            self._arrived, self._travelling = self._travelling, None
        if self._travelling is None and (self._arrived is None or self._arrived[0] != version):
            self._travelling = (version, self._publish.start({"flat": self._learner.weights()}))
        if self._arrived is None:  # Only the very first weights are waited for.
            assert self._travelling
            self._travelling[1].copied.synchronize()
            self._arrived, self._travelling = self._travelling, None
        return self._arrived[0], self._arrived[1].tensors["flat"]


def make_pipeline(learner: Learner, timers: Timers) -> Pipeline:
    return (CudaPipeline if learner.placement.device.type == "cuda" else HostPipeline)(
        learner, timers
    )
