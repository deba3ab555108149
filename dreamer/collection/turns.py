"""Collection from an environment of which only one instance can be open."""

from typing import Any

import torch

from dreamer.collection.collector import Collector
from dreamer.collection.protocol import Rollout, Weights
from dreamer.collection.stepper import Activity, Episode
from dreamer.envs.mistakes import RemoteError
from dreamer.errors import DreamerError
from dreamer.system.clock import POLL_SECONDS


class TakingTurns(Collector):
    """Lends its one worker to evaluations, and keeps up with one that runs in real time."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._held: list[tuple[int, Rollout]] = []
        self._last_order: tuple[Weights, Activity] | None = None
        self._evaluations = 0
        self._failure: DreamerError | None = None

    @property
    def steps_under_way(self) -> int:
        return super().steps_under_way + sum(rollout.summary.steps for _, rollout in self._held)

    def has_free_slot(self) -> bool:
        return not self._failure and super().has_free_slot()

    def order(self, weights: Weights, behaviour: Activity) -> None:
        self._last_order = (weights, behaviour)
        super().order(weights, behaviour)

    def receive(self, timeout: float) -> list[tuple[int, Rollout]]:
        if self._failure:
            raise self._failure
        arrived = self._take(timeout)
        # Orders come once per update, which may be slower than the device.
        while self._last_order and arrived and arrived[-1].summary.backlog:
            super().order(*self._last_order)
            arrived = self._take(POLL_SECONDS)
        held, self._held = self._held, []
        return held

    def evaluate(self, flat: torch.Tensor) -> list[Episode]:
        """Cuts the episode under way, and plays `eval.episodes` whole ones with these weights."""
        self._evaluations += 1
        # No number of updates is negative, so training has no weights of this version.
        weights, played = Weights(-1 - self._evaluations, flat), list[Episode]()
        try:
            while len(played) < self._config.eval.episodes:
                while self.has_free_slot():
                    super().order(weights, "evaluate")
                for _, _, summary in self._take(POLL_SECONDS):
                    if summary.version != weights.version:
                        continue
                    played += summary.episodes
                    if summary.faults and len(played) < self._config.eval.episodes:
                        raise RemoteError(summary.faults[0])  # It might recur in every episode.
        except DreamerError as error:
            self._failure = error  # A run survives a failed evaluation, but not a lost worker.
            raise
        return played[: self._config.eval.episodes]

    def _take(self, timeout: float) -> list[Rollout]:
        """All that has arrived. Training's rollouts are held for `receive`."""
        arrived = super().receive(timeout)
        for stream, rollout in arrived:
            if not rollout.summary.evaluating:
                self._held.append((stream, rollout._replace(rows=rollout.rows.clone())))
        return [rollout for _, rollout in arrived]
