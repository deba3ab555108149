"""Timers and profiler ranges. Both vanish inside compiled code."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path

import torch
from torch.profiler import ProfilerActivity, profile, record_function


def span(name: str) -> AbstractContextManager[object]:
    """A named range in a profiler trace."""
    if torch.compiler.is_compiling() or not torch.autograd._profiler_enabled():
        return nullcontext()
    return record_function(name)


class Timers:
    """Seconds spent per name: `with timers("update"): ...`. Each is also a `span`."""

    def __init__(self) -> None:
        self._seconds: defaultdict[str, float] = defaultdict(float)

    def __call__(self, name: str) -> AbstractContextManager[object]:
        return nullcontext() if torch.compiler.is_compiling() else self._timed(name)

    def add(self, name: str, seconds: float) -> None:
        self._seconds[name] += seconds

    def take(self) -> dict[str, float]:
        """The totals since the last call."""
        seconds = dict(self._seconds)
        self._seconds.clear()
        return seconds

    @contextmanager
    def _timed(self, name: str) -> Iterator[None]:
        with span(name):
            start = time.perf_counter()
            yield
            self.add(name, time.perf_counter() - start)


class Trace:
    """Writes a Chrome trace of `steps` steps, after `warmup` steps, and prints the top costs."""

    def __init__(self, path: Path, warmup: int, steps: int) -> None:
        self._path, self._first, self._last = path, warmup, warmup + steps
        self._step = 0
        self._profile: profile | None = None

    def step(self) -> None:
        """Call before each step."""
        if self._step == self._first:
            gpu = [ProfilerActivity.CUDA] if torch.cuda.is_initialized() else []
            self._profile = profile(activities=[ProfilerActivity.CPU, *gpu])
            self._profile.start()
        elif self._step == self._last:
            self.close()
        self._step += 1

    def close(self) -> None:
        if self._profile is None:
            return
        finished, self._profile = self._profile, None
        finished.stop()
        self._path.parent.mkdir(parents=True, exist_ok=True)
        self._path.unlink(missing_ok=True)  # Or the profiler might write through a link.
        finished.export_chrome_trace(str(self._path))
        costs = sorted(finished.key_averages(), key=lambda event: -event.self_cpu_time_total)
        lines = [
            f"{e.self_cpu_time_total / 1e3:10.1f} ms {e.count:7d}x  {e.key[:70]}" for e in costs
        ]
        print(f"Top costs in {self._path.resolve()}:", *lines[:10], sep="\n", flush=True)
