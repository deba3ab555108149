"""How much of a maze reward-free exploration reaches, beside a random policy.

The same command continues after a stop. Arguments of the form key=value go to training.
"""

import argparse
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

PLAN = [
    "#############",
    "#.....#.....#",
    "#.###.#.###.#",
    "#.#...#...#.#",
    "#.#.#####.#.#",
    "#.#...S...#.#",
    "#.#####.###.#",
    "#.....#.#...#",
    "#####.#.#.###",
    "#.....#.#...#",
    "#.#####.###.#",
    "#.......#...#",
    "#############",
]
OPEN = np.array([[mark != "#" for mark in line] for line in PLAN])
START = np.argwhere(np.array([list(line) for line in PLAN]) == "S")[0] + 0.5
SPEED = 0.3  # Cells per step.
POLICIES = {
    "Random": ["collector.policy=random", "train_ratio=0"],
    "Plan2Explore": ["learner.rewards.task=0", "learner.rewards.disagreement=1"],
}


class Maze(gym.Env[np.ndarray, np.ndarray]):
    """A point that sees its position and sets its velocity. There is no reward."""

    observation_space = gym.spaces.Box(0, len(PLAN), (2,))
    action_space = gym.spaces.Box(-1, 1, (2,))

    def reset(self, **options: Any) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(**options)
        self.position = START.astype(np.float32)
        return self.position, {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        for move in np.diag(SPEED * action):
            if OPEN[tuple((self.position + move).astype(int))]:
                self.position = self.position + move
        return self.position, 0.0, False, False, {}


def coverage(run_dir: Path) -> float:
    """The share of open cells that the run's replay has a row in."""
    from dreamer.runs.checkpoints import load_newest
    from dreamer.runs.journal import read_segments

    segments = read_segments(run_dir / "replay", load_newest(run_dir).content["replay"][0])
    positions = np.concatenate([each["vector"] for each in segments if "vector" in each])
    return len(np.unique(positions.astype(int), axis=0)) / OPEN.sum()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--seeds", default="1,2,3")
    parser.add_argument("--out", type=Path, default=Path("runs/maze"))
    options = parser.parse_intermixed_args()
    seeds = options.seeds.split(",")
    folders = [str(Path(__file__).parent), *filter(None, [os.environ.get("PYTHONPATH")])]
    command = [sys.executable, "-m", "dreamer.train", "env=gym", "env.id=maze:Maze-v0"]
    command += ["frames=10000", "collector=inline", "eval.episodes=0", "wandb.mode=disabled"]
    print(f"| Cells reached | {' | '.join(f'Seed {seed}' for seed in seeds)} |")
    print("|---" * (len(seeds) + 1) + "|")
    for name, settings in POLICIES.items():
        runs = {seed: options.out / f"{name}-{seed}" for seed in seeds}
        for seed, run_dir in runs.items():
            subprocess.run(
                [*command, *settings, *options.overrides, f"seed={seed}", f"run_dir={run_dir}"],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(folders)},
                stdout=subprocess.DEVNULL,
                check=True,
            )
        print(f"| {name} | {' | '.join(f'{coverage(run):.0%}' for run in runs.values())} |")


if __name__ == "__main__":
    main()
else:
    gym.register("Maze-v0", Maze, max_episode_steps=200)
