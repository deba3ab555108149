"""Workers that run in the trainer's own process, so that a run repeats bit for bit."""

from tensordict import TensorDict

from dreamer.collection.protocol import SLOTS, Event, Job, Order, Ready, Rollout, Weights
from dreamer.collection.stepper import Stepper
from dreamer.errors import DreamerError
from dreamer.records import allocate


class InlineWorkers:
    def __init__(self) -> None:
        self._steppers: dict[int, Stepper] = {}
        self._slots: dict[int, list[TensorDict]] = {}
        self._events: list[Event] = []

    def start(self, job: Job) -> None:
        self._steppers[job.worker] = job.stepper()
        self._slots[job.worker] = [allocate(job.layout, job.slot_shape) for _ in range(SLOTS)]
        self._events.append((job.worker, Ready()))

    def order(self, worker: int, order: Order, weights: Weights) -> None:
        stepper, slot = self._steppers[worker], self._slots[worker][order.serial % SLOTS]
        stepper.load(*weights)
        try:
            summary = stepper.fill(slot, order.behaviour)
        except SystemExit as exit:  # Its status could pass for a finished run's.
            raise DreamerError(f"An environment called sys.exit({exit.code!r}).") from None
        self._events.append((worker, Rollout(order.serial, slot, summary)))

    def poll(self, timeout: float) -> list[Event]:
        events, self._events = self._events, []
        return events

    def kill(self, worker: int) -> None:
        self._steppers.pop(worker).close()

    def close(self) -> None:
        for worker in list(self._steppers):
            self.kill(worker)
