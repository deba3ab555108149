"""When and how the objective is compiled."""

import logging
import os
import shutil
import time
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

import torch

from dreamer.config import LearnerConfig, ModelConfig
from dreamer.devices import Placement, configure_process
from dreamer.errors import DreamerError
from dreamer.learning.learner import Learner
from dreamer.processes import Child, Failure
from dreamer.spaces import Spaces

log = logging.getLogger(__name__)

TIMED_UPDATES = 20
# Compiling saves about a third of each update, and loading from a full cache takes about 10 s.
WORTH_STARTING_SECONDS = 90
WORTH_LOADING_SECONDS = 30
# Where timing may not decide, this many updates repay a cold compile.
WORTH_WAITING_UPDATES = 5000


def compile_learner(learner: Learner) -> None:
    """Compile now. If that fails or is interrupted, the learner stays eager."""
    # On a CPU, one C++ file per stage builds in half the time of one per kernel, and calls faster.
    options: dict[str, Any] = {"cpp_wrapper": learner.placement.device.type == "cpu"}
    options["cpp.use_decompose_tanh"] = True  # One exp costs a fraction of a vectorised tanh.
    # With `fullgraph`, a graph break or reaching the recompile limit is an error.
    learner.use_compiler(partial(torch.compile, fullgraph=True, dynamic=False, options=options))
    try:
        learner.rehearse()
    except BaseException:
        learner.use_compiler(None)
        raise


def resolve_mode(mode: str) -> str:
    """Without a C++ compiler `auto` becomes `false`, and `true` is an error."""
    candidates = [os.environ["CXX"]] if "CXX" in os.environ else ["g++", "clang++"]
    if mode == "false" or any(map(shutil.which, candidates)):
        return mode
    fix = "install one with apt-get install g++, or set CXX"
    if mode == "true":
        raise DreamerError(f"compile=true needs a C++ compiler: {fix}; or use compile=auto.")
    log.warning("Not compiling, as there is no C++ compiler: %s.", fix)
    return "false"


class CompileSchedule:
    """`auto` trains eagerly while another process fills torch's cache, then loads from it.

    In a `repeatable` run the moment of the switch may not depend on the clock, so `auto` decides
    at the first update, by the number of updates to come.
    """

    def __init__(self, learner: Learner, mode: str, repeatable: bool) -> None:
        self._learner, self._mode, self._repeatable = learner, mode, repeatable
        self.settled = mode == "false"
        self._child: Child | None = None
        self._times: list[float] = []

    def advance(self, updates_left: float) -> None:
        """Call before each update."""
        if self.settled:
            return
        if self._mode == "true" or self._repeatable:
            self.settled = True
            if self._mode == "true" or updates_left >= WORTH_WAITING_UPDATES:
                self._compile(
                    "Compiling the update. This takes minutes, or seconds once it is cached."
                )
        elif self._child is None:
            self._times.append(time.monotonic())
            if len(self._times) == TIMED_UPDATES:
                self._start_if_worthwhile(updates_left)
        elif (result := self._child.receive()) is not None:
            self.close()
            if isinstance(result, Failure):
                log.warning(
                    "Training on without compiling, which failed: %s", _cause(result.reason)
                )
            elif self._eager_seconds(updates_left) > WORTH_LOADING_SECONDS:
                self._compile("Compiled. Switching to the compiled update.")

    def close(self) -> None:
        self.settled = True
        if self._child:
            self._child.stop()

    def _eager_seconds(self, updates: float) -> float:
        gaps = sorted(
            after - before for before, after in zip(self._times, self._times[1:], strict=False)
        )
        return updates * gaps[len(gaps) // 2]

    def _start_if_worthwhile(self, updates_left: float) -> None:
        if self._eager_seconds(updates_left) < WORTH_STARTING_SECONDS:
            log.info("Not compiling: the run ends sooner without.")
            return self.close()
        log.info("Compiling the update in the background; training goes on meanwhile.")
        learner = self._learner
        arguments = (
            learner.model,
            learner.config,
            learner.spaces,
            learner.placement,
            torch.get_num_threads(),
        )
        self._child = Child("dreamer.learning.compilation:_fill_cache", *arguments)

    def _compile(self, announcement: str) -> None:
        log.info(announcement)
        try:
            compile_learner(self._learner)
        except torch._dynamo.exc.TorchDynamoException as error:
            if self._mode == "true":
                raise DreamerError(
                    f"Compiling failed; use compile=false. {_cause(str(error))}"
                ) from None
            log.warning("Training on without compiling, which failed: %s", _cause(str(error)))


def _cause(report: str) -> str:
    lines = report.strip().splitlines()
    return next((line for line in reversed(lines) if "rror" in line), lines[-1])


def _fill_cache(
    connection: Connection,
    model: ModelConfig,
    config: LearnerConfig,
    spaces: Spaces,
    placement: Placement,
    threads: int,
) -> None:
    os.nice(10)  # Training comes first.
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", str(threads))
    configure_process(threads)  # The thread count is part of the cache key.
    compile_learner(Learner(model, config, spaces, placement))
    connection.send(True)
