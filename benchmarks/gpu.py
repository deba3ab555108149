"""Check and time the CUDA path, with only torch and tensordict installed.

Run PYTHONPATH=. python benchmarks/gpu.py. It exits with 1 if a check fails. With --device cpu it
rehearses all that does not need CUDA.
"""

import argparse
import logging
import sys

import torch
from updates import RECIPES, make_learner, median_seconds, random_batch

from dreamer.devices import Placement, choose_placement
from dreamer.errors import DreamerError
from dreamer.learning.compilation import compile_learner
from dreamer.learning.learner import Learner
from dreamer.learning.pipeline import make_pipeline
from dreamer.profiling import Timers

BURST = 10


class Warnings(logging.Handler):
    """A failed capture only warns, and would pass for a slow one."""

    count = 0

    def emit(self, record: logging.LogRecord) -> None:
        self.count += 1
        print(f"  FAILED: {record.getMessage()}")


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
    if device.type == "cuda":
        torch.cuda.set_sync_debug_mode("error")
    other.update(batch, noise)
    if device.type == "cuda":
        torch.cuda.set_sync_debug_mode("default")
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

    return median_seconds(burst)[0] / BURST


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "recipes", nargs="*", default=["fast", "v3 12m"], help=f"from {list(RECIPES)}"
    )
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--no-compile", action="store_true")
    options = parser.parse_args()
    try:
        placement = choose_placement(options.device, "auto")
    except DreamerError as error:
        sys.exit(f"Error: {error}")
    logging.getLogger("dreamer").addHandler(warnings := Warnings(logging.WARNING))
    failures = 0
    for recipe in options.recipes:
        error = gradient_error(recipe, placement.device)
        failures += not error < 1e-2
        print(f"{recipe} on {placement}: the gradient is within {error:.1e} of the CPU's")
        for compiled in [False] if options.no_compile else [False, True]:
            for graph in (False, True):
                torch._dynamo.reset()
                learner = make_learner(recipe, placement, cuda_graph=graph)
                if compiled:
                    compile_learner(learner)
                print(
                    f"  compiled {compiled}, CUDA graph {graph}: "
                    f"{update_seconds(learner) * 1e3:.1f} ms",
                    flush=True,
                )
                failures += int(learner.skips)
    sys.exit(1 if failures or warnings.count else 0)


if __name__ == "__main__":
    main()
