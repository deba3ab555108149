"""Whether, and when, the update leaves plain torch."""

import logging
from typing import Any

import torch

from dreamer.errors import DreamerError
from dreamer.kernels.execution import Compiled, Fused, uncompiled
from dreamer.kernels.fusion.build import build_problem
from dreamer.learning.learner import Learner

log = logging.getLogger(__name__)

# An estimate, not yet measured on a GPU: minutes of compiling against milliseconds per update.
WORTH_COMPILING_UPDATES = 10_000


def uses_kernels(device: torch.device) -> bool:
    return device.type == "cpu"


def resolve_mode(mode: str, device: torch.device) -> str:
    """Build the kernels for a CPU. If that fails, `auto` becomes `false`, and `true` an error."""
    if mode == "false" or not uses_kernels(device) or not (problem := build_problem()):
        return mode
    fix = "They need g++ or clang++ (apt-get install g++, or set CXX), and a writable cache folder"
    if mode == "true":
        raise DreamerError(f"Cannot build the CPU kernels: {problem}. {fix}; or use compile=auto.")
    log.warning("Training in plain torch, without the fast CPU kernels: %s. %s.", problem, fix)
    return "false"


def compile_learner(learner: Learner, backend: Any = "inductor") -> None:
    """Compile now. If that fails or is interrupted, the learner stays plain."""
    from torch._functorch import config

    try:
        learner.execute_with(Compiled(learner.placement, backend))
        with config.patch(backward_pass_autocast="off"):  # As `Learner.backward` calls it.
            learner.rehearse()
    except BaseException:
        learner.execute_with(uncompiled(learner.placement))
        raise


class CompileSchedule:
    """Decides once, before the first update, so that no result depends on the clock."""

    def __init__(self, learner: Learner, mode: str, kernel_threads: int = 1) -> None:
        self._learner, self._mode = learner, mode
        self.settled = mode == "false"
        if not self.settled and uses_kernels(learner.placement.device):
            learner.execute_with(Fused(kernel_threads))
            self.settled = True
        else:
            learner.execute_with(uncompiled(learner.placement))

    def advance(self, updates_left: float) -> None:
        """Call before each update."""
        if self.settled:
            return
        self.settled = True
        if self._mode == "auto" and updates_left < WORTH_COMPILING_UPDATES:
            return
        log.info("Compiling the update. This takes minutes, or seconds once it is cached.")
        try:
            compile_learner(self._learner)
        except Exception as error:  # Also where a later torch has changed its private parts.
            if self._mode == "true":
                raise DreamerError(
                    f"Compiling failed; use compile=false. {_cause(error)}"
                ) from None
            log.warning("Training on without compiling, which failed: %s", _cause(error))


def _cause(error: Exception) -> str:
    lines = f"{type(error).__name__}: {error}".strip().splitlines()
    return next((line for line in reversed(lines) if "rror" in line), lines[-1])
