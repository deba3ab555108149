"""Train on a simulated device that paces itself, and report the longest gap between commands.

Arguments of the form key=value go to training. The run updates, saves, reports and evaluates
while the device goes on.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from dreamer.runs.metrics import read_metrics


class Paced(gym.Wrapper):
    """Takes a command once a period at most, and notes when each came."""

    def __init__(self, task: str, hertz: float, log: str) -> None:
        super().__init__(gym.make(task))
        self._period, self._log, self._times = 1 / hertz, Path(log), list[float]()

    def step(self, action: Any) -> Any:
        if self._times:
            time.sleep(max(0, self._times[-1] + self._period - time.monotonic()))
        self._times.append(time.monotonic())
        return super().step(action)

    def close(self) -> None:
        with self._log.open("a") as log:
            print(json.dumps(self._times), file=log)
        super().close()


gym.register("Paced-v0", lambda **kwargs: Paced(**kwargs))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--task", default="Pendulum-v1")
    parser.add_argument("--hertz", type=float, default=30)
    parser.add_argument("--frames", type=int, default=8000)
    parser.add_argument("overrides", nargs="*")
    options = parser.parse_intermixed_args()
    with tempfile.TemporaryDirectory() as folder:
        log, run_dir = Path(folder, "commands.jsonl"), Path(folder, "run")
        settings = {
            "env": "gym",
            "env.id": "realtime:Paced-v0",
            "env.kwargs.task": options.task,
            "env.kwargs.hertz": options.hertz,
            "env.kwargs.log": log,
            "collector.realtime": "true",
            "frames": options.frames,
            "eval.every_frames": options.frames // 2,
            "eval.episodes": 3,
            "log.report_every_frames": options.frames // 4,
            "checkpoint.every_seconds": 30,
            "wandb.mode": "disabled",
            "run_dir": run_dir,
        }
        train = [sys.executable, "-m", "dreamer.train", *(f"{k}={v}" for k, v in settings.items())]
        paths = os.pathsep.join([str(Path(__file__).parent), os.environ.get("PYTHONPATH", "")])
        subprocess.run(
            [*train, *options.overrides], env=os.environ | {"PYTHONPATH": paths}, check=True
        )
        rows, connections = (
            read_metrics(run_dir),
            list(map(json.loads, log.read_text().splitlines())),
        )
    gaps = np.diff(connections[-1]) * 1e3
    returns = [row["episode/return"] for row in rows if "episode/return" in row]
    ratio = next(
        row["learner/train_ratio"] for row in reversed(rows) if "learner/train_ratio" in row
    )
    print(f"Commands per connection: {list(map(len, connections))}, over {gaps.sum() / 1e3:.0f} s")
    print(f"Gaps: median {np.median(gaps):.1f} ms, longest {np.sort(gaps)[:-4:-1].round(1)} ms")
    print(f"Return: {np.mean(returns[:5]):.4g} at first, {np.mean(returns[-5:]):.4g} at the end")
    print(f"Train ratio achieved: {ratio:.3g}")


if __name__ == "__main__":
    main()
