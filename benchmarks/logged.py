"""Learning from demonstrations and offline, beside behaviour cloning and beside no data.

It makes its own data, once for all seeds. Stop it at any time; the same command continues.
Arguments of the form key=value go to the runs that are scored, not to those that make data.
"""

import argparse
import fcntl
import json
import os
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import demonstrators
import numpy as np
from behaviour_cloning import cloned_score

import dreamer
from dreamer.data.loading import open_source, read_source
from dreamer.data.recording import EpisodeFolder, Recorded
from dreamer.envs.opening import make_environment
from dreamer.replay.logged import LoggedRows
from dreamer.runs.metrics import METRICS, read_metrics
from dreamer.training.run_settings import load_config

QUIET = "threads=1 collector=inline log.report_every_frames=0 wandb.mode=disabled"
OFFLINE = "frames=0 data.updates=10000"
TREMOR = 0.2  # The deviation of the noise on scripted actions.
METHODS = ("logged", "cloning", "none")
TEACHER_STEP, TEACHER_LIMIT = 20_000, 1_000_000  # Frames.


def run(command: str, folder: Path, *settings: str) -> None:
    print(f"{command}: {folder}", flush=True)
    folder.parent.mkdir(parents=True, exist_ok=True)
    with (log := folder.with_name(f"{folder.name}.log")).open("a") as output:
        words = [sys.executable, "-m", f"dreamer.{command}", *" ".join(settings).split()]
        if subprocess.call([*words, f"run_dir={folder}"], stdout=output, stderr=output):
            sys.exit(f"{command} failed. See {log}.")


@contextmanager
def alone_at(path: Path) -> Iterator[None]:
    """Several of these commands may share an output folder. The second finds the work done."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.with_name(f"{path.name}.lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def logged_values(run_dir: Path, key: str) -> list[float]:
    rows = read_metrics(run_dir) if (run_dir / METRICS).exists() else []
    return [row[key] for row in rows if key in row]


def scripted(policy: Callable[[Any], Any], count: int) -> Callable[[str, Path], None]:
    """With an unsteady hand: a script alone would repeat nearly the same episode."""

    def make(env: str, out: Path) -> None:
        config = load_config(env.split())
        for seed in range(len(list(out.glob("*.npz"))), count):
            plain = make_environment(config.env, seed)
            recorded = Recorded(plain, EpisodeFolder(str(out), config, plain.spaces))
            observation, is_last, random = recorded.reset(), False, np.random.default_rng(seed)
            while not is_last:
                action = policy(observation)
                action += random.normal(0, TREMOR, action.shape)
                observation, _, is_last, *_ = recorded.step(action.clip(-1, 1))
            recorded.close()

    return make


def taught(least_return: float, played: int, kept: int) -> Callable[[str, Path], None]:
    """The best `kept` episodes of an agent trained for 100k frames, and on to `least_return`."""

    def make(env: str, out: Path) -> None:
        teacher = out.with_name(f"{out.name}-teacher")
        frames = max([100_000 - TEACHER_STEP, *logged_values(teacher, "eval/frames")])
        while logged_values(teacher, "eval/return")[-1:] < [least_return]:
            if (frames := (frames // TEACHER_STEP + 1) * TEACHER_STEP) > TEACHER_LIMIT:
                sys.exit(f"{teacher} has not reached a return of {least_return}.")
            run("train", teacher, env, QUIET, f"frames={frames} eval.every_frames=0")
        for file in out.glob("*.npz"):  # Of an attempt that was stopped.
            file.unlink()
        run("evaluate", teacher, f"episodes={played} seed=1 video=false save_episodes={out}")
        for file in sorted(out.glob("*.npz"), key=lambda f: -np.load(f)["rewards"].sum())[kept:]:
            file.unlink()

    return make


def half_way(env: str, out: Path) -> None:
    """Stops once the latest episodes of the four environments average 450."""
    returns = logged_values(out, "episode/return")

    def reached(row: dict[str, float]) -> bool:
        returns.extend([row["episode/return"]] if "episode/return" in row else [])
        return len(returns) % 4 == 0 and sum(returns[-4:]) >= 4 * 450

    settings = dict(word.split("=") for word in f"{QUIET} eval.episodes=0".split())
    if not reached({}):
        dreamer.fit(env.removeprefix("env="), out, settings=settings, on_metrics=reached)


def at_random(env: str, out: Path) -> None:
    run(
        "train", out, env, QUIET, "frames=1e5 collector.policy=random train_ratio=0 eval.episodes=0"
    )


class Row(NamedTuple):
    env: str
    make_data: Callable[[str, Path], None]
    length: str
    metric: str = "return"


DEMONSTRATED = "frames=30000 eval.every_frames=10000"
ROWS = {
    "cartpole": Row(
        "env=cartpole env.task=swingup_sparse", scripted(demonstrators.swing_up, 5), DEMONSTRATED
    ),
    "hopper": Row("env=hopper env.task=stand", taught(800, 20, 5), DEMONSTRATED),
    "fetch": Row(
        "env=gym env.factory=demonstrators:fetch_push env.instances=many",
        scripted(demonstrators.push, 10),
        "frames=40000 eval.every_frames=10000 eval.episodes=50",
        "is_success",
    ),
    "walker-replay": Row("env=walker", half_way, OFFLINE),
    "cheetah-expert": Row("env=cheetah", taught(0, 100, 100), OFFLINE),
    "walker-random": Row("env=walker", at_random, OFFLINE),
}


def whole_returns(rows: LoggedRows) -> np.ndarray:
    starts, ends = rows.episodes()
    return np.add.reduceat(rows.column("reward"), starts)[rows.column("is_last")[ends - 1]]


def measure(name: str, method: str, seed: int, out: Path, overrides: list[str]) -> float:
    row, data, folder = ROWS[name], out / "data" / name, out / f"{name}-{method}-{seed}"
    settings = " ".join([row.env, QUIET, row.length, f"seed={seed}", *overrides])
    result, with_data = folder.with_suffix(".json"), f"{settings} data.path={data}"
    with alone_at(folder):
        if result.exists() and (stored := json.loads(result.read_text()))["settings"] == settings:
            return stored["score"]
        if method == "cloning":
            score = cloned_score(load_config(with_data.split()), row.metric)
        else:
            without = " ".join(word for word in settings.split() if not word.startswith("data."))
            run("train", folder, with_data if method == "logged" else without)
            score = logged_values(folder, f"eval/{row.metric}")[-1]
        result.write_text(json.dumps({"settings": settings, "score": score}))
    return score


def prepare_data(row: Row, data: Path) -> None:
    with alone_at(data):
        if not (done := data.with_suffix(".done")).exists():
            row.make_data(row.env, data)
            done.touch()


def table_line(name: str, options: argparse.Namespace) -> str:
    row, data = ROWS[name], options.out / "data" / name
    prepare_data(row, data)
    config = load_config([*row.env.split(), f"data.path={data}"])
    source = open_source(config)
    returns = whole_returns(read_source(source, config, source.describe()[0]))
    cells = [name, f"{len(returns)}", f"{returns.mean():.0f}"]
    for method in options.methods:
        if method == "none" and row.length == OFFLINE:  # Offline, no data is no learning.
            cells.append("")
            continue
        scores = [measure(name, method, s, options.out, options.overrides) for s in options.seeds]
        listed = ", ".join(f"{score:.3g}" for score in scores)
        cells.append(f"{statistics.fmean(scores):.3g} ({listed})" if len(scores) > 1 else listed)
        if method == "logged":
            runs = (options.out / f"{name}-logged-{seed}" for seed in options.seeds)
            lowest = (min(logged_values(each, f"eval/{row.metric}")) for each in runs)
            cells[-1] += f"; at worst {', '.join(f'{score:.3g}' for score in lowest)}"
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--rows", type=lambda text: text.split(","), default=list(ROWS))
    parser.add_argument("--methods", type=lambda text: text.split(","), default=list(METHODS))
    parser.add_argument("--seeds", type=lambda t: list(map(int, t.split(","))), default=[1, 2, 3])
    parser.add_argument("--out", type=Path, default=Path("runs/logged"))
    options = parser.parse_intermixed_args()
    for given, valid in ((options.rows, ROWS), (options.methods, METHODS)):
        if unknown := set(given) - set(valid):
            parser.error(f"{', '.join(unknown)}: choose from {', '.join(valid)}")
    here = str(Path(__file__).parent.absolute())  # Runs import the FetchPush factory from here.
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.getenv("PYTHONPATH"), here]))
    try:
        lines = [table_line(name, options) for name in options.rows]
    except KeyboardInterrupt:
        sys.exit("Stopped. The same command continues.")
    titles = ["Row", "Episodes", "Their return", *options.methods]
    print(f"| {' | '.join(titles)} |", "|---" * len(titles) + "|", *lines, sep="\n")


if __name__ == "__main__":
    main()
