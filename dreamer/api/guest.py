"""Training inside someone else's program, which has to find its process as it left it."""

import logging
import os
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from dreamer.envs.lifetime import generators_kept

log = logging.getLogger(__name__)

_TRAINING = threading.RLock()


@contextmanager
def one_at_a_time() -> Iterator[None]:
    """Random generators, Hydra's state and the environment's variables are the whole process's."""
    if not _TRAINING.acquire(blocking=False):
        log.warning("Waiting for the fit in another thread. To train side by side, use processes.")
        _TRAINING.acquire()
    try:
        yield
    finally:
        _TRAINING.release()


@contextmanager
def process_restored() -> Iterator[None]:
    """Also sets aside the caller's modes of torch, such as `no_grad`, for the time being."""
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_available() else ()
    with ExitStack() as stack:
        stack.callback(_restore_variables, dict(os.environ))
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        if gpus:
            stack.callback(torch.cuda.set_device, torch.cuda.current_device())
        for logger in logging.getLogger(), logging.getLogger("absl"):  # dm_control changes both.
            stack.callback(setattr, logger, "handlers", list(logger.handlers))
            stack.callback(logger.setLevel, logger.level)
        stack.enter_context(generators_kept())
        stack.enter_context(torch.random.fork_rng(gpus))
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        torch.set_default_dtype(torch.float32)
        yield


def _restore_variables(before: dict[str, str]) -> None:
    for name in os.environ.keys() - before.keys():
        del os.environ[name]
    os.environ.update(before)
