"""What passes between the collector and its workers, wherever they run."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Protocol

import torch

from dreamer.collection.batch_stepper import BatchStepper
from dreamer.collection.stepper import Activity, Stepper, Summary
from dreamer.records import Layout, row_layout
from dreamer.settings.config import Config
from dreamer.spaces import Spaces
from dreamer.system.devices import choose_device
from dreamer.system.processes import Failure
from dreamer.system.profiling import Trace

if TYPE_CHECKING:
    from tensordict import TensorDict

SLOTS = 2  # Per worker: it fills one while the trainer reads the other.


class Job(NamedTuple):
    """All that a worker needs to start."""

    config: Config
    spaces: Spaces
    worker: int
    envs: int
    seed: int
    trace_path: Path | None

    @property
    def layout(self) -> Layout:
        return row_layout(self.spaces, self.config.model.rssm)

    @property
    def slot_shape(self) -> tuple[int, int]:
        rows_per_step = 2 if self.config.env.batched else 1
        return rows_per_step * self.config.collector.rollout_length, self.envs

    @property
    def device_name(self) -> str:
        devices = self.config.collector.devices
        return devices[self.worker % len(devices)]

    @property
    def closing_seconds(self) -> float:
        """The longest that closing its environments may take."""
        return self.config.env.close_timeout * (1 if self.config.env.batched else self.envs)

    def stepper(self) -> Stepper:
        device = choose_device(self.device_name, "collector.devices")
        profile = self.config.profile
        trace = Trace(self.trace_path, profile.warmup, profile.steps) if self.trace_path else None
        kind = BatchStepper if self.config.env.batched else Stepper
        return kind(self.config, self.spaces, self.envs, self.seed, device, trace)


class Weights(NamedTuple):
    version: int  # The number of updates behind them.
    flat: torch.Tensor


class Order(NamedTuple):
    """Asks a worker for one rollout."""

    serial: int  # Never reused, so that a second delivery is recognised.
    behaviour: Activity


class Ready(NamedTuple):
    """The handshake: the worker has its environments and its first weights."""


class Rollout(NamedTuple):
    """A filled order."""

    serial: int
    rows: TensorDict  # [steps, envs], valid until the worker's next order
    summary: Summary


Event = tuple[int, Ready | Rollout | Failure]  # With the worker's index.


class Workers(Protocol):
    """Where workers run. Each fills its orders in turn, and holds at most `SLOTS` of them."""

    def start(self, job: Job) -> None: ...

    def order(self, worker: int, order: Order, weights: Weights) -> None: ...

    def poll(self, timeout: float) -> list[Event]:
        """Everything that has arrived, after waiting up to `timeout` seconds for the first."""

    def kill(self, worker: int) -> None: ...

    def close(self) -> None: ...
