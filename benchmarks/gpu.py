"""Check and time the CUDA path, and print a report to paste into an issue.

It exits with 1 if a check fails. With --device cpu it rehearses all that does not need CUDA.
"""

import argparse
import json
import logging
import platform
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch.utils.flop_counter import FlopCounterMode
from updates import RECIPES, make_learner, median_seconds, random_batch

from dreamer.errors import DreamerError
from dreamer.kernels.compilation import CompileSchedule
from dreamer.kernels.pipeline import make_pipeline
from dreamer.learning.learner import Learner
from dreamer.runs.metrics import read_metrics
from dreamer.system.devices import Placement, available_cores, choose_placement
from dreamer.system.profiling import Timers

GPU_WORK = ("kernel", "gpu_memcpy", "gpu_memset")  # Categories in a profiler trace.
RUN_SECONDS = 300
BURST = 10


class Failing(logging.Handler):
    """A failed capture only warns, and would pass for a slow one."""

    def emit(self, record: logging.LogRecord) -> None:
        raise AssertionError(record.getMessage())


def gradient_error(recipe: str, device: torch.device) -> float:
    """Of a float32 update on `device` against the CPU's, on a small batch. Raises on a sync."""
    host, other = (
        make_learner(recipe, Placement(d), batch_size=4, length=8)
        for d in (torch.device("cpu"), device)
    )
    other.load_state_dict(host.state_dict())
    batch, noise = random_batch(host), host.noise(0)
    host.update(batch, noise)
    batch, noise = (
        {key: value.to(device) for key, value in batch.items()},
        noise._make(each.to(device) for each in noise),
    )
    watch = torch.cuda.set_sync_debug_mode if device.type == "cuda" else lambda mode: None
    watch("error")
    try:
        other.update(batch, noise)
    finally:
        watch("default")
    expected, actual = (learner.optimisers["model"].gradient.cpu() for learner in (host, other))
    return float((actual - expected).norm() / expected.norm())


def update_seconds(learner: Learner) -> float:
    """From a host batch to host latents, with weights published after every update."""
    pipeline, batch = make_pipeline(learner, Timers()), random_batch(learner)

    def burst() -> None:
        for update in range(BURST):
            pipeline.submit(batch, update, None)
            pipeline.weights(update)
        pipeline.flush()

    seconds = median_seconds(burst, budget=1)[0] / BURST
    assert not learner.skips, "An update was not finite."
    return seconds


def check_gradient(recipe: str, placement: Placement) -> str:
    error = gradient_error(recipe, placement.device)
    assert error < 1e-2, f"It differs from the CPU's by {error:.1e}."
    return f"within {error:.1e} of the CPU's"


def time_update(recipe: str, placement: Placement, compile_mode: str) -> str:
    device, start = placement.device, time.monotonic()
    learner = make_learner(recipe, placement)
    batch = {key: value.to(device) for key, value in random_batch(learner).items()}
    with FlopCounterMode(display=False) as counter:
        learner.backward(batch, learner.noise(0))
    torch.compiler.reset()
    CompileSchedule(learner, compile_mode).advance(0)
    ready, seconds = time.monotonic() - start, update_seconds(learner)
    side = 8192 if device.type == "cuda" else 512
    matrix = torch.randn(side, side, device=device, dtype=placement.dtype)
    (matmul,) = median_seconds(lambda: (matrix @ matrix)[0, 0].item(), budget=0.2)
    share = counter.get_total_flops() / seconds / (2 * side**3 / matmul)
    return f"{seconds * 1e3:.1f} ms, {share:.1%} of the matmul rate, ready in {ready:.0f} s"


def train(run_dir: Path, device: str, *overrides: str) -> str:
    quick = ("env=walker", "eval.episodes=1", "wandb.mode=disabled", "log.every_frames=500")
    command = [sys.executable, "-m", "dreamer.train", *quick, f"device={device}", *overrides]
    result = subprocess.run(
        [*command, f"run_dir={run_dir}"], capture_output=True, text=True, timeout=RUN_SECONDS
    )
    assert result.returncode == 0, result.stderr[-1000:]
    assert "without a CUDA graph" not in result.stderr, result.stderr[-1000:]
    last = [row for row in read_metrics(run_dir) if "loss/total" in row][-1]
    assert not last["learner/skipped_updates"], "An update was not finite."
    facts = [" ".join(line.split()) for line in result.stdout.splitlines() if "renderer" in line]
    return "; ".join([f"{last['updates']} updates by {last['frames']} frames", *facts])


def idle_share(trace: Path) -> float:
    """Of the time from the GPU's first work in `trace` to its last."""
    events = json.loads(trace.read_text())["traceEvents"]
    spans = sorted((e["ts"], e["ts"] + e["dur"]) for e in events if e.get("cat") in GPU_WORK)
    assert spans, "The trace has no work on a GPU."
    idle, busy_until = 0.0, spans[0][0]
    for start, end in spans:
        idle, busy_until = idle + max(0, start - busy_until), max(busy_until, end)
    return idle / (busy_until - spans[0][0])


def profile_v3(run_dir: Path, device: str, compile_mode: str) -> str:
    settings = ("recipe=v3", "size=12m", "frames=2400", "profile.enabled=true", "profile.warmup=60")
    outcome = train(run_dir, device, *settings, f"compile={compile_mode}")
    return f"{outcome}; the GPU is idle {idle_share(run_dir / 'profile/learner.json'):.1%}"


def describe(placement: Placement) -> None:
    print(f"Python {platform.python_version()} on {platform.platform()}, {available_cores()} cores")
    print(f"torch {torch.__version__}, CUDA {torch.version.cuda}, {placement}", flush=True)
    if shutil.which("nvidia-smi"):
        subprocess.run(
            ["nvidia-smi", "--query-gpu=name,driver_version,memory.total", "--format=csv"]
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "recipes", nargs="*", default=["fast", "v3 12m"], help=f"from {list(RECIPES)}"
    )
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--compile", action="store_true", help="takes minutes more")
    parser.add_argument("--no-compile", action="store_false", dest="compile", help="the default")
    options = parser.parse_args()
    try:
        placement = choose_placement(options.device, "auto")
    except DreamerError as error:
        sys.exit(f"Error: {error}")
    describe(placement)
    logging.getLogger("dreamer").addHandler(Failing(logging.WARNING))
    device, mode, start = options.device, str(options.compile).lower(), time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        state, pixels, v3 = (Path(folder, name) for name in ("state", "pixels", "v3"))
        checks: dict[str, Callable[[], str]] = {}
        for recipe in options.recipes:
            checks[f"{recipe} gradient"] = partial(check_gradient, recipe, placement)
            checks[f"{recipe} update"] = partial(time_update, recipe, placement, mode)
        checks |= {
            "a run from state": partial(train, state, device, "frames=3000"),
            "resumed on the CPU": partial(train, state, "cpu", "frames=4000"),
            "resumed again": partial(train, state, device, "frames=5000"),
            "a run from pixels": partial(train, pixels, device, "env.obs=pixels", "frames=2500"),
        }
        if placement.device.type == "cuda":
            checks["a profiled V3 run"] = partial(profile_v3, v3, device, mode)
        failures = 0
        for name, check in checks.items():
            try:
                print(f"{name}: {check()}", flush=True)
            except Exception as error:  # The later checks may still tell something.
                failures += 1
                print(f"{name}: FAILED. {type(error).__name__}: {error}", flush=True)
    print(f"{failures} of {len(checks)} checks failed, in {time.monotonic() - start:.0f} s.")
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
