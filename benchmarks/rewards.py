"""Small tasks with known answers for a new reward, a limit and goals. See docs/rewards.md.

python benchmarks/rewards.py limit --seeds 1 2 3
"""

import argparse
import json
import statistics
import tempfile
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict

import dreamer

QUIET = {"collector": "inline", "threads": 1, "wandb.mode": "disabled", "env.instances": "many"}
QUIET |= {"eval.every_frames": 0, "eval.episodes": 100, "log.report_every_frames": 0}


class Ferry(gym.Env):
    """A step pays the distance made, which follows the throttle with a lag, times a changing fare.

    It burns 0.1 + throttle² of `info["fuel"]`, so no episode can use less than 2.5.
    """

    observation_space, action_space, steps = Box(-np.inf, np.inf, (3,)), Box(0, 1, (1,)), 25

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple:
        super().reset(seed=seed)
        self.now, self.speed, self.phase = 0, 0.0, self.np_random.uniform(0, 2 * np.pi)
        return self.observation(), {}

    def step(self, action: np.ndarray) -> tuple:
        self.now += 1
        self.speed += 0.5 * (float(action[0]) - self.speed)
        seen = self.observation()
        info = {"fuel": 0.1 + float(action[0]) ** 2}
        return seen, self.speed * (1 + 0.8 * float(seen[1])), False, self.now == self.steps, info

    def observation(self) -> np.ndarray:
        angle = self.phase + 2 * np.pi * self.now / self.steps
        return np.array([self.speed, np.sin(angle), np.cos(angle)], np.float32)

    @classmethod
    def best_return(cls, limit: float) -> float:
        """The return is linear in the throttles, so by Cauchy-Schwarz the best is along it."""
        now, phases = np.arange(1, cls.steps + 1), np.linspace(0, 2 * np.pi, 360, endpoint=False)
        fares = 1 + 0.8 * np.sin(phases[:, None] + 2 * np.pi * now / cls.steps)
        worth = fares @ np.tril(0.5 ** (1.0 + now[:, None] - now))
        return float(np.sqrt((limit - 0.1 * cls.steps) * np.square(worth).sum(1).mean()))


class Shore(gym.Env):
    """Each step pays the position, up to 1. Beyond 0.5 it also counts 1 of `info["exposure"]`.

    A step moves by up to 0.5, from 0, and a wave with a deviation of 0.1 adds to that.
    """

    observation_space, action_space, steps = Box(-1, 1, (1,)), Box(-1, 1, (1,)), 40

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple:
        super().reset(seed=seed)
        self.now, self.place = 0, 0.0
        return np.zeros(1, np.float32), {}

    def step(self, action: np.ndarray) -> tuple:
        self.now += 1
        wave = self.np_random.normal(0, 0.1)
        self.place = float(np.clip(self.place + 0.5 * action[0] + wave, -1, 1))
        seen = np.array([self.place], np.float32)
        return seen, self.place, False, self.now == self.steps, {"exposure": self.place > 0.5}

    @classmethod
    def best_return(cls, limit: float) -> float:
        """Of the policies that aim at one place throughout."""
        return cls.steps * (0.5 + 0.1 * statistics.NormalDist().inv_cdf(limit / cls.steps))


def hold_far_side(observation: np.ndarray, action: np.ndarray, following: np.ndarray) -> np.ndarray:
    """For Shore, in other units than its own: stay at -0.5. The best return is 36,800."""
    return 1000 * (1 - abs(following[:, 0] + 0.5))


def walker_run(observation: dict, action: np.ndarray, following: dict) -> np.ndarray:
    """dm_control's reward for walker-run over two frames, with the torso's speed for the body's."""
    short = (1.2 - following["height"]).clip(0) / 0.6
    standing = (3 * 0.1 ** (short**2) + (1 + following["orientations"][:, 0]) / 2) / 4
    moving = (following["velocity"][:, 1] / 8).clip(0, 1)
    return 2 * standing * (5 * moving + 1) / 6


class Dock(gym.Env):
    """A goal environment: -1 for each step that ends over `radius` from a goal in a 4-D cube."""

    action_space, steps, radius = Box(-1, 1, (4,)), 30, 0.2
    observation_space = Dict(
        {key: Box(-1, 1, (4,)) for key in ("observation", "achieved_goal", "desired_goal")}
    )

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple:
        super().reset(seed=seed)
        self.now, (self.place, self.goal) = 0, self.np_random.uniform(-0.8, 0.8, (2, 4))
        return self.observation(), {}

    def step(self, action: np.ndarray) -> tuple:
        self.now, self.place = self.now + 1, np.clip(self.place + 0.15 * action, -1, 1)
        seen = self.observation()
        reward = float(self.compute_reward(seen["achieved_goal"], seen["desired_goal"], {}))
        return seen, reward, False, self.now == self.steps, {"is_success": reward == 0}

    def compute_reward(self, achieved: np.ndarray, desired: np.ndarray, info: object) -> np.ndarray:
        return -1.0 * (np.linalg.norm(achieved - desired, axis=-1) > self.radius)

    def observation(self) -> dict:
        place, goal = self.place.astype(np.float32), self.goal.astype(np.float32)
        return {"observation": place, "achieved_goal": place, "desired_goal": goal}


def limited(task: type, key: str, limit: float, frames: int) -> tuple:
    return task, {"constraint.key": key, "constraint.limit": limit, "frames": frames}


# The task, and the settings of each launch of one run.
CASES = {
    "limit": limited(Ferry, "fuel", 7.5, 7_000),
    "impossible": limited(Ferry, "fuel", 1, 4_500),
    "boundary": limited(Shore, "exposure", 4, 7_000),
    "reward": (Shore, {"frames": 1_500}, {"frames": 3_500, "reward_function": hold_far_side}),
    "goals": (Dock, {"frames": 5_000}),
    "no-hindsight": (Dock, {"frames": 5_000, "replay.hindsight": 0}),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="+", choices=CASES)
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3])
    parser.add_argument("--settings", type=json.loads, default={}, help="JSON, by dotted key")
    parser.add_argument("--out", type=Path, help="a folder for the runs; by default, a new one")
    arguments = parser.parse_args()
    out = arguments.out or Path(tempfile.mkdtemp())
    for case in arguments.cases:
        task, *launches = CASES[case]
        for seed, settings in ((seed, each) for seed in arguments.seeds for each in launches):
            started, settings = time.process_time(), QUIET | settings | arguments.settings
            rows = dreamer.fit(task, out / f"{case}-{seed}", settings=settings | {"seed": seed})
            last = {key: value for row in rows.metrics() for key, value in row.items()}
            found = {key: x for key, x in last.items() if key.startswith(("eval/", "constraint/"))}
            if "constraint.limit" in settings and case != "impossible":
                found["best"] = task.best_return(settings["constraint.limit"])
            seconds = round(time.process_time() - started)
            print(
                json.dumps({"case": case, "seed": seed, **found, "cpu_seconds": seconds}),
                flush=True,
            )


if __name__ == "__main__":
    main()
