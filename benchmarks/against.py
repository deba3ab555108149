"""Time the update in turns with the eager update of another checkout, on one core and on two.

Make the other with `git worktree add ../before COMMIT`. Run it on a quiet machine.
"""

import argparse
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

HERE = Path(__file__).resolve().parents[1]
TURN_SECONDS = 0.3


def serve(recipe: str, precision: str, cores: int, fused: bool) -> None:
    """Take a turn for each line of input, with the code of the checkout that it runs in."""
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])
    sys.path[:0] = [".", "benchmarks"]
    from updates import Placement, make_learner, random_batch

    devices = sys.modules[Placement.__module__]  # Wherever that checkout keeps it.
    devices.configure_process(
        1 if fused else cores
    )  # As in training, where a worker has the other core.
    learner = make_learner(recipe, devices.choose_placement("cpu", precision))
    if fused:
        from dreamer.kernels.execution import Fused

        learner.execute_with(Fused(cores))
    batch = random_batch(learner)
    for _ in sys.stdin:
        start, count = time.perf_counter(), 0
        while time.perf_counter() - start < TURN_SECONDS:
            learner.update(batch, learner.noise(0))
            count += 1
        print((time.perf_counter() - start) / count, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other", type=Path, help="the other checkout")
    parser.add_argument("--recipe", default="fast", help="a key of recipes.json")
    parser.add_argument("--rounds", type=int, default=20)
    options = parser.parse_args()
    variants = {
        "other, eager, float32, 1 core": (options.other, "float32", 1, False),
        "other, eager, default precision, 1 core": (options.other, "auto", 1, False),
        "fused, 1 core": (HERE, "auto", 1, True),
        "fused, 2 cores": (HERE, "auto", 2, True),
    }
    children = [
        subprocess.Popen(
            [
                sys.executable,
                "-c",
                f"import runpy; runpy.run_path({str(HERE / 'benchmarks/against.py')!r})"
                f"['serve'](*{(options.recipe, *arguments)!r})",
            ],
            cwd=tree,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        for tree, *arguments in variants.values()
    ]

    def turn(child: subprocess.Popen[str]) -> float:
        assert child.stdin
        assert child.stdout
        print(file=child.stdin, flush=True)
        return float(child.stdout.readline())

    rounds = [[turn(child) for child in children] for _ in range(options.rounds + 1)][1:]
    for child in children:
        child.communicate()
    for index, name in enumerate(variants):
        seconds = statistics.median(times[index] for times in rounds)
        ratio = statistics.median(times[0] / times[index] for times in rounds)
        print(f"{name:<42}{seconds * 1e3:8.1f} ms, {ratio:.2f} times as fast as the first")


if __name__ == "__main__":
    main()
