"""Train tasks x seeds, then print the table of final evaluations and draw the curves.

Stop it at any time; the same command continues. Arguments of the form key=value go to training.
"""

import argparse
import signal
import subprocess
import sys
import time
from pathlib import Path

import known_answers

from dreamer.errors import DreamerError
from dreamer.plots.scores import Row, score_of
from dreamer.plots.tables import as_markdown, table_cells
from dreamer.runs.metrics import METRICS, read_metrics

EASY = "walker-walk walker-run cheetah-run cartpole-swingup reacher-easy ball_in_cup-catch"
HARD = "acrobot-swingup cartpole-swingup_sparse hopper-hop hopper-stand quadruped-walk walker-run"
PIXELS = "walker-walk cartpole-swingup ball_in_cup-catch cheetah-run"
ARM = "push door-open peg-insert-side bin-picking box-close"
# The frames of each task.
SUITES = {
    "easy": dict.fromkeys(EASY.split(), 100_000),
    "hard": dict.fromkeys(HARD.split(), 100_000),
    "pixels": dict.fromkeys(PIXELS.split(), 100_000),
    "bodies": {"humanoid-stand": 200_000, "dog-stand": 100_000},
    "gymnasium": {
        **dict.fromkeys(["Hopper-v5", "HalfCheetah-v5", "LunarLander-v3"], 50_000),
        "minatar-breakout": 100_000,
    },
    "metaworld": {f"metaworld-{task}": 100_000 for task in ARM.split()},
    "games": {
        **dict.fromkeys(["atari-boxing", "atari-pong", "atari-breakout"], 400_000),
        "crafter": 200_000,
    },
    "known": {task.__name__: steps for task, steps in known_answers.TASKS.items()},
    # A dense reward, a sparse one, a fall that ends the episode, and discrete actions.
    "quick": {
        "walker-run": 40_000,
        "cartpole-swingup_sparse": 40_000,
        "Hopper-v5": 25_000,
        "LunarLander-v3": 20_000,
    },
}
# A good return counts as 1,000, as on dm_control, so that tasks weigh alike in a summary.
GOOD_RETURNS = {
    "Hopper-v5": 3_500,
    "Ant-v5": 6_000,
    "HalfCheetah-v5": 10_000,
    "LunarLander-v3": 280,
    "minatar-breakout": 30,
    "atari-boxing": 100,
    "atari-pong": 21,
    "atari-breakout": 30,
    "crafter": 14,
}


def metric_of(task: str) -> str:
    if task in SUITES["known"]:
        return "eval/skill"
    return "eval/success" if task.startswith("metaworld-") else "eval/return"


def good_score(task: str) -> float:
    return GOOD_RETURNS.get(task, 1000) if metric_of(task) == "eval/return" else 1


def is_evaluated(run_dir: Path, frames: int) -> bool:
    rows = read_metrics(run_dir) if (run_dir / METRICS).exists() else []
    return any(row.get("eval/frames", -1) >= frames for row in rows)


def curve_metric(runs: list[Path]) -> str:
    """A short run may end no episode in training, but it has the evaluation that scores it."""
    ended = (any(row.get("episode/return") is not None for row in read_metrics(r)) for r in runs)
    return "episode/return" if all(ended) else "eval/return"


def launch(run_dir: Path, task: str, seed: int, overrides: list[str]) -> subprocess.Popen[bytes]:
    domain, _, name = task.partition("-")
    if task in SUITES["known"]:
        env = ["env=gym", f"env.factory=benchmarks.known_answers:{task}"]
        env += ["log.info=[skill]", "eval.episodes=100"]
    elif task[0].isupper():
        env = ["env=gym", f"env.id={task}"]
    else:
        env = [f"env={domain}", *[f"env.task={name}"] * bool(name)]
        env += ["eval.episodes=50"] * (domain == "metaworld")  # Each gives only a 0 or a 1.
    print(f"Training {run_dir}", flush=True)
    with run_dir.with_suffix(".log").open("a") as log:
        command = [sys.executable, "-m", "dreamer.train", *env, f"seed={seed}", *overrides]
        return subprocess.Popen(
            [*command, f"run_dir={run_dir}"], stdout=log, stderr=log, start_new_session=True
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--suite", choices=SUITES, default="easy")
    parser.add_argument("--tasks", help="in place of a suite: domain-task or Gymnasium ids")
    parser.add_argument("--seeds", default="1,2,3")
    parser.add_argument("--frames", type=lambda text: int(float(text)), help="for every task")
    parser.add_argument("--jobs", type=int, default=1, help="runs at a time, on a core each")
    parser.add_argument("--out", type=Path, help="runs/scores, or runs/pixels for that suite")
    parser.add_argument("--reference", help="a CSV of published scores to draw")
    options = parser.parse_intermixed_args()
    pixels = options.suite == "pixels"
    options.out = options.out or Path("runs/pixels" if pixels else "runs/scores")
    suite, seeds = SUITES[options.suite], [int(seed) for seed in options.seeds.split(",")]
    tasks = options.tasks.split(",") if options.tasks else list(suite)
    frames = {task: options.frames or suite.get(task, 100_000) for task in tasks}
    runs = {(task, seed): options.out / f"{task}-{seed}" for seed in seeds for task in tasks}
    overrides = [*["env.obs=pixels"] * pixels, *["threads=1"] * (options.jobs > 1)]
    overrides += options.overrides
    options.out.mkdir(parents=True, exist_ok=True)

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    waiting = [key for key, run_dir in runs.items() if not is_evaluated(run_dir, frames[key[0]])]
    running: list[subprocess.Popen[bytes]] = []
    try:
        while waiting or running:
            if waiting and len(running) < options.jobs:
                task, seed = waiting.pop(0)
                settings = [f"frames={frames[task]}", *overrides]
                running.append(launch(runs[task, seed], task, seed, settings))
            time.sleep(0.5)
            running = [process for process in running if process.poll() is None]
    except KeyboardInterrupt:
        for process in running:
            process.terminate()
        for process in running:
            process.wait()
        sys.exit("Stopped. The same command continues.")

    if failed := [run for key, run in runs.items() if not is_evaluated(run, frames[key[0]])]:
        logs = ", ".join(str(run.with_suffix(".log")) for run in failed)
        sys.exit(f"Some runs gave no score. See {logs}.")
    rows = []
    for task in tasks:
        scores = [score_of(runs[task, s], "frames", metric_of(task), frames[task]) for s in seeds]
        print(f"{task}, seeds {options.seeds}: {', '.join(f'{score:.4g}' for score in scores)}")
        rows.append(Row(task, "pixels" if pixels else "state", frames[task], {"Score": scores}))
    thousandths = {task: good_score(task) / 1000 for task in tasks}
    print(f"\n{as_markdown(table_cells(rows, 'frames', thousandths))}", flush=True)
    plot = [f"runs=[{','.join(map(str, runs.values()))}]", f"out={options.out / 'curves.png'}"]
    arms = all(metric_of(task) == "eval/success" for task in tasks)
    plot.append(f"metric={'eval/success' if arms else curve_metric(list(runs.values()))}")
    reference = [f"reference={options.reference}"] if options.reference else []
    sys.exit(subprocess.call([sys.executable, "-m", "dreamer.plot", *plot, *reference]))


if __name__ == "__main__":
    try:
        main()
    except DreamerError as error:
        sys.exit(f"Error: {error}")
