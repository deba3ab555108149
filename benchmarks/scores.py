"""Train tasks x seeds, then print the table of final evaluations and draw the curves.

Stop it at any time; the same command continues. Arguments of the form key=value go to training.
"""

import argparse
import signal
import statistics
import subprocess
import sys
import time
from pathlib import Path

from dreamer.runs.metrics import METRICS, read_metrics

TASKS = "walker-walk walker-run cheetah-run cartpole-swingup reacher-easy ball_in_cup-catch"


def score(run_dir: Path, frames: int) -> float | None:
    """The first evaluation from `frames` on."""
    rows = read_metrics(run_dir) if (run_dir / METRICS).exists() else []
    return next((row["eval/return"] for row in rows if row.get("eval/frames", -1) >= frames), None)


def launch(run_dir: Path, task: str, seed: int, overrides: list[str]) -> subprocess.Popen[bytes]:
    domain, _, name = task.partition("-")
    env = (
        ["env=gym", f"env.id={task}"]
        if task[0].isupper()
        else [f"env={domain}", f"env.task={name}"]
    )
    print(f"Training {run_dir}", flush=True)
    with run_dir.with_suffix(".log").open("a") as log:
        command = [sys.executable, "-m", "dreamer.train", *env, f"seed={seed}", *overrides]
        return subprocess.Popen(
            [*command, f"run_dir={run_dir}"], stdout=log, stderr=log, start_new_session=True
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument(
        "--tasks", default=",".join(TASKS.split()), help="domain-task or a Gymnasium id"
    )
    parser.add_argument("--seeds", default="1,2,3")
    parser.add_argument("--frames", type=lambda text: int(float(text)), default=100_000)
    parser.add_argument("--jobs", type=int, default=1, help="runs at a time, on a core each")
    parser.add_argument("--out", type=Path, default=Path("runs/scores"))
    parser.add_argument("--reference", help="a CSV of published scores to draw")
    options = parser.parse_intermixed_args()
    tasks, seeds = options.tasks.split(","), [int(seed) for seed in options.seeds.split(",")]
    runs = {(task, seed): options.out / f"{task}-{seed}" for seed in seeds for task in tasks}
    overrides = [
        f"frames={options.frames}",
        *["threads=1"] * (options.jobs > 1),
        *options.overrides,
    ]
    options.out.mkdir(parents=True, exist_ok=True)

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    waiting = [key for key, run_dir in runs.items() if score(run_dir, options.frames) is None]
    running: list[subprocess.Popen[bytes]] = []
    try:
        while waiting or running:
            if waiting and len(running) < options.jobs:
                running.append(launch(runs[waiting[0]], *waiting.pop(0), overrides))
            time.sleep(0.5)
            running = [process for process in running if process.poll() is None]
    except KeyboardInterrupt:
        for process in running:
            process.terminate()
        for process in running:
            process.wait()
        sys.exit("Stopped. The same command continues.")

    scores = {key: score(run_dir, options.frames) for key, run_dir in runs.items()}
    if failed := [
        str(runs[key].with_suffix(".log")) for key, value in scores.items() if value is None
    ]:
        sys.exit(f"Some runs gave no score. See {', '.join(failed)}.")
    print(
        f"| Task | {' | '.join(f'Seed {seed}' for seed in seeds)} | Mean "
        f"|\n{'|---' * (len(seeds) + 2)}|"
    )
    for task in tasks:
        row = [scores[task, seed] for seed in seeds]
        print(
            f"| {task} | {' | '.join(f'{value:.0f}' for value in [*row, statistics.fmean(row)])} |"
        )
    print(f"| mean {'| ' * len(seeds)}| {statistics.fmean(scores.values()):.0f} |", flush=True)
    plot = [f"runs=[{','.join(map(str, runs.values()))}]", f"out={options.out / 'curves.png'}"]
    reference = [f"reference={options.reference}"] if options.reference else []
    sys.exit(subprocess.call([sys.executable, "-m", "dreamer.plot", *plot, *reference]))


if __name__ == "__main__":
    main()
