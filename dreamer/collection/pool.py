"""Workers in processes on this machine, writing into shared slots."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import closing
from multiprocessing.connection import Connection, wait
from typing import TYPE_CHECKING, TypeVar

from dreamer.collection.mailbox import Mailbox, open_boxes
from dreamer.collection.protocol import SLOTS, Event, Job, Order, Ready, Rollout, Weights
from dreamer.collection.realtime import FreeRunning
from dreamer.collection.stepper import Stepper
from dreamer.envs.lifetime import dismiss, dismissible
from dreamer.records import allocate, allocate_columns, block_bytes
from dreamer.system.devices import configure_process
from dreamer.system.processes import Child, Failure, map_file, shared_file

if TYPE_CHECKING:
    from tensordict import TensorDict

T = TypeVar("T")

SHUTDOWN_SECONDS = 2.0


class ProcessWorkers:
    def __init__(self, weights_size: int) -> None:
        self._mailbox = Mailbox(weights_size)
        self.children: dict[int, Child] = {}
        self._slots: dict[int, list[TensorDict]] = {}
        self._boxes_in_use: dict[int, dict[int, int]] = {}  # By worker, then by serial.
        self._closing_seconds = 0.0

    def start(self, job: Job) -> None:
        # New memory for each life of a worker, so that nothing half-written is ever read.
        fd = shared_file(SLOTS * block_bytes(job.layout, job.slot_shape))
        try:
            self._slots[job.worker] = _open_slots(job, fd, allocate)
            fds = (fd, self._mailbox.fd)
            child = Child(f"{__name__}:_work", job, *fds, fds=fds, keyboard=True)
        finally:
            os.close(fd)
        self.children[job.worker], self._boxes_in_use[job.worker] = child, {}
        self._closing_seconds = max(self._closing_seconds, job.closing_seconds)

    def order(self, worker: int, order: Order, weights: Weights) -> None:
        in_use = {box for boxes in self._boxes_in_use.values() for box in boxes.values()}
        box, version = self._mailbox.publish(weights, in_use)
        self._boxes_in_use[worker][order.serial] = box
        self.children[worker].send((order, box, version))

    def poll(self, timeout: float) -> list[Event]:
        readable = wait([child.connection for child in self.children.values()], timeout)
        events: list[Event] = []
        for worker, child in self.children.items():
            while child.connection in readable and (message := child.receive()) is not None:
                if not isinstance(message, Ready | Failure):
                    serial, summary = message
                    del self._boxes_in_use[worker][serial]
                    message = Rollout(serial, self._slots[worker][serial % SLOTS], summary)
                events.append((worker, message))
                if isinstance(message, Failure):
                    break
        return events

    def kill(self, worker: int) -> None:
        dismiss([self.children.pop(worker)], self._closing_seconds)
        del self._boxes_in_use[worker]

    def close(self) -> None:
        for child in self.children.values():
            child.send(None)
        dismiss(list(self.children.values()), self._closing_seconds, patience=SHUTDOWN_SECONDS)
        self.children.clear()
        os.close(self._mailbox.fd)


def _open_slots(job: Job, fd: int, lay_out: Callable[..., T]) -> list[T]:
    memory, size = map_file(fd), block_bytes(job.layout, job.slot_shape)
    return [lay_out(job.layout, job.slot_shape, memory[i * size :]) for i in range(SLOTS)]


def _work(connection: Connection, job: Job, slots_fd: int, mailbox_fd: int) -> None:
    configure_process(threads=1)
    slots, boxes = _open_slots(job, slots_fd, allocate_columns), open_boxes(mailbox_fd)

    def serve(stepper: Stepper | FreeRunning) -> None:
        for count, (order, box, version) in enumerate(iter(connection.recv, None)):
            stepper.load(version, boxes[box])
            if count == 0:
                connection.send(Ready())
            summary = stepper.fill(slots[order.serial % SLOTS], order.behaviour)
            connection.send((order.serial, summary))

    with dismissible(connection), closing(job.stepper()) as stepper:
        if job.config.collector.realtime:
            FreeRunning(stepper, job).run(serve)
        else:
            serve(stepper)
