"""Keeps the weights that evaluated best."""

import dataclasses
import logging
import math
from typing import Any

from torch import Tensor

from dreamer.errors import DreamerError
from dreamer.learning.learner import Learner
from dreamer.runs.checkpoints import Checkpoints, weights_of
from dreamer.training.plan import Plan

log = logging.getLogger(__name__)


class Best:
    """An evaluation runs beside training, so its weights wait here until its return is known."""

    def __init__(self, plan: Plan, learner: Learner) -> None:
        self._learner, self._checkpoints = learner, Checkpoints(plan.path, "best")
        self._about = {"config": dataclasses.asdict(plan.config), "spaces": plan.spaces.to_json()}
        self._candidate: tuple[dict[str, Any], dict[str, Tensor]] = ({}, {})
        self._return = -math.inf
        if not plan.checkpoint:  # Any that is there belongs to a start that came to nothing.
            self._checkpoints.keep_newest(0)
        try:
            if stored := self._checkpoints.newest_intact():
                self._return = stored.content["return"]
        except DreamerError:
            log.warning("The best checkpoint is damaged; the next evaluation will replace it.")

    def nominate(self, counters: dict[str, Any]) -> None:
        """Call as an evaluation takes the learner's weights."""
        weights = weights_of(self._learner.state_dict()).items()
        self._candidate = counters, {key: live.to("cpu", copy=True) for key, live in weights}

    def judge(self, mean_return: float) -> None:
        """Of equals, the later one has learnt more."""
        (counters, weights), self._candidate = self._candidate, ({}, {})
        if mean_return >= self._return:
            about = self._about | {"counters": counters, "return": mean_return}
            self._checkpoints.write(about, weights)
            self._return = mean_return
            self._checkpoints.keep_newest(1)
