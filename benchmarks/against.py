"""Time the update in turns with that of another checkout, each in its own kernels and recipe.

Make the other with `git worktree add ../before COMMIT`. Only CPU time holds on a busy machine.
"""

import argparse
import importlib
import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

HERE = Path(__file__).resolve().parents[1]
TURN_SECONDS = 0.3
PATCHES = "fast patches"  # With a convolutional encoder and decoder.


def serve(recipe: str, cores: int, cpu_time: bool, recipes: str | None) -> None:
    """Take a turn for each line of input, with the code of the checkout that it runs in.

    `recipes` is the recipes.json of an earlier checkout, to use in place of its own.
    """
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])
    sys.path[:0] = [".", "benchmarks"]
    from updates import RECIPES, Placement, make_learner, random_batch

    if recipes:
        from dreamer.settings.upgrade import upgrade

        for name, config in json.loads(Path(recipes).read_text()).items():
            RECIPES[name] = upgrade({"config": config})["config"]
    if recipe == PATCHES:
        RECIPES["fast"]["model"]["image"] |= {"network": "patch", "objective": "reconstruction"}
        recipe = "fast pixels"
    devices = sys.modules[Placement.__module__]  # Wherever that checkout keeps them.
    package = "kernels" if Path("dreamer/kernels").exists() else "learning"
    execution = importlib.import_module(f"dreamer.{package}.execution")
    devices.configure_process(1)  # As in training, where a worker has the other core.
    learner = make_learner(recipe, devices.choose_placement("cpu", "auto"))
    learner.execute_with(execution.Fused(cores))
    batch, clock = random_batch(learner), time.process_time if cpu_time else time.perf_counter
    for _ in sys.stdin:
        start, count = clock(), 0
        while clock() - start < TURN_SECONDS:
            learner.update(batch, learner.noise(0))
            count += 1
        print((clock() - start) / count, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("others", type=Path, nargs="+", help="the other checkouts")
    parser.add_argument("--recipe", default="fast", help=f"as in updates.py, or '{PATCHES}'")
    parser.add_argument("--same", action="store_true", help="in the first other's sizes and terms")
    parser.add_argument("--cores", type=int, default=1)
    parser.add_argument("--cpu-time", action="store_true", help="in place of the clock's")
    parser.add_argument("--rounds", type=int, default=20)
    options = parser.parse_args()
    trees, theirs = [HERE, *options.others], options.others[0].resolve() / "benchmarks/recipes.json"

    def start(tree: Path) -> subprocess.Popen[str]:
        recipes = str(theirs) if options.same and tree == HERE else None
        arguments = (options.recipe, options.cores, options.cpu_time, recipes)
        script = f"import runpy; runpy.run_path({os.path.abspath(__file__)!r})['serve']{arguments}"
        command, pipe = [sys.executable, "-c", script], subprocess.PIPE
        return subprocess.Popen(command, cwd=tree, stdin=pipe, stdout=pipe, text=True)

    children = [*map(start, trees)]

    def turn(child: subprocess.Popen[str]) -> float:
        assert child.stdin
        assert child.stdout
        print(file=child.stdin, flush=True)
        return float(child.stdout.readline())

    rounds = [[turn(child) for child in children] for _ in range(options.rounds + 2)][2:]
    for child in children:
        child.communicate()
    for index, tree in enumerate(trees):
        seconds = statistics.median(times[index] for times in rounds)
        ratio = statistics.median(times[index] / times[0] for times in rounds)
        print(f"{seconds * 1e3:8.1f} ms, {ratio:.2f} times as long as the first: {tree}")


if __name__ == "__main__":
    main()
