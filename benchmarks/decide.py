"""Error bars, novelty and planning on the tank of examples/tank.py: the figures of docs/decide.md.

Run it from the repository's root, as `python -m benchmarks.decide`. Finished runs are reused.
"""

import argparse
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch

import dreamer
from dreamer.api.world import LoadedWorldModel
from examples.tank import Tank

STEPS, AHEAD, STARTS, SAMPLES = 60, [0, 4, 14], (0, 15, 30, 45), 100
TRIP = 53
QUIET = {"collector": "inline", "threads": 1, "wandb.mode": "disabled", "eval.episodes": 0}
QUIET |= {"log.report_every_frames": 0}

Episodes = tuple[np.ndarray, np.ndarray, np.ndarray]  # Observations, actions, rewards: [T, N, ...]


class Tripping(Tank):
    """It shuts down once the water passes `TRIP` °C from below. Each step until then earns 20."""

    def step(self, action: np.ndarray) -> tuple:
        before = self.water
        seen, reward, _, truncated, info = super().step(action)
        return seen, reward + 20, before < TRIP <= self.water, truncated, info


def trained(run_dir: Path, seed: int, frames: int, task: type = Tank, **tank: float) -> Path:
    if not run_dir.exists():
        own = {"seed": seed, "frames": frames} | {f"env.kwargs.{k}": v for k, v in tank.items()}
        dreamer.fit(task, run_dir, settings=QUIET | own)
    return run_dir


def play(policy: Callable, count: int, **tank: float) -> Episodes:
    envs = [Tank(**tank) for _ in range(count)]
    seen = [np.stack([env.reset(seed=5000 + i)[0] for i, env in enumerate(envs)])]
    actions, rewards = [], []
    for _ in range(STEPS):
        actions.append(policy(seen[-1]))
        after, paid, *_ = zip(*map(Tank.step, envs, actions[-1]), strict=True)
        seen.append(np.stack(after))
        rewards.append(paid)
    return np.stack(seen), np.stack(actions), np.array(rewards)


def bands(model: LoadedWorldModel, episodes: Episodes) -> str:
    (seen, actions, rewards), inside, widths, novelty = episodes, [], [], []
    for t in STARTS:
        state, ahead = model.observe(seen[: t + 1], actions[:t]), slice(t, t + 15)
        future = model.imagine(state, actions[ahead], samples=SAMPLES)
        drawn = np.concatenate([future.observations, future.rewards[..., None]], -1)
        real = np.concatenate([seen[1:][ahead], rewards[ahead, :, None]], -1)
        low, high = np.quantile(drawn, [0.05, 0.95], axis=1)
        inside.append(((low <= real) & (real <= high))[AHEAD])
        widths.append((high - low)[4, :, 0])
        novelty.append(future.novelty)
    held = 100 * np.mean(inside, (0, 2))
    return (
        f"observations {held[:, :-1].mean(1).round()}%, rewards {held[:, -1].round()}%, "
        f"width {np.median(widths):.2f} °C, novel {np.mean(np.array(novelty) > 1):.1%}"
    )


def endings(model: LoadedWorldModel, episodes: Episodes) -> str:
    """For groups of like predictions, the chance of an ending beside the real share of them."""
    (seen, actions, _), chances, real = episodes, [], []
    trips = (seen[:-1, :, 0] < TRIP) & (seen[1:, :, 0] >= TRIP)
    for t in range(0, STEPS - 15, 3):
        if (on := ~trips[:t].any(0)).any():
            state = model.observe(seen[: t + 1, on], actions[:t, on])
            future = model.imagine(state, actions[t : t + 15, on], samples=SAMPLES)
            chances.append(1 - future.continues.mean(1)[AHEAD])
            real.append(trips[t : t + 15, on].cumsum(0)[AHEAD] > 0)
    chance, ended = np.concatenate(chances, 1), np.concatenate(real, 1)
    groups = (np.digitize(chance, [0.05, 0.5, 0.95]) == group for group in range(4))
    return ", ".join(
        f"{chance[x].mean():.0%} and {ended[x].mean():.0%} of {x.sum()}" for x in groups
    )


def far(model: LoadedWorldModel, episodes: Episodes) -> str:
    seen, actions, _ = episodes
    shares = {}
    cases = {
        "60 °C colder": ([-60, 0, 0], 0),
        "3 l/min more": ([0, 0, 3], 0),
        "25 kW more": (0, 25),
    }
    for name, (shift, power) in cases.items():
        future = model.imagine(model.observe(seen[:1] + shift, []), actions[:15] + power)
        shares[name] = f"{np.mean(future.novelty > 1):.0%}"
    return str(shares)


def error(policy: dreamer.Policy, count: int, **tank: float) -> str:
    return f"{-play(policy, count, **tank)[2].mean():.2f} °C"


def latency(policy: dreamer.Policy) -> str:
    observation, seconds = Tank().reset(seed=0)[0], []
    for _ in range(30):
        start = time.process_time()
        policy(observation)
        seconds.append(time.process_time() - start)
    return f"{1000 * np.median(seconds):.1f} ms"


def measure(out: Path, seed: int, count: int) -> None:
    def at_random(seen: np.ndarray) -> np.ndarray:
        return generator.uniform(0, 12, (len(seen), 1))

    def warmer(observation: np.ndarray, action: np.ndarray, following: np.ndarray) -> np.ndarray:
        return -abs(following[:, 0] - 58)

    generator = np.random.default_rng(seed)
    for name, noise in (("still", 0), ("noisy", 1)):
        run = trained(out / f"{name}_{seed}", seed, 6000, noise=noise)
        model = dreamer.load_world_model(run)
        own, random = (play(p, count, noise=noise) for p in (dreamer.load_policy(run), at_random))
        print(f"{name}, its own actions: {bands(model, own)}")
        print(f"{name}, random actions: {bands(model, random)}")
        print(f"{name}, novel far from the data: {far(model, random)}")
        planned = error(dreamer.load_policy(run, plan=True), count, noise=noise)
        print(f"{name}, error of the actor {-own[2].mean():.2f} °C, planning {planned}")
    early = dreamer.load_world_model(trained(out / f"early_{seed}", seed, 1500))
    print(f"noisy at 1,500 frames, random actions: {bands(early, random)}")
    tripping = dreamer.load_world_model(trained(out / f"tripping_{seed}", seed, 6000, Tripping))
    print(f"endings, predicted and real: {endings(tripping, play(at_random, 3 * count))}")
    other = dreamer.load_policy(trained(out / f"other_{seed}", seed, 6000, set_point=58))
    pair = (error(p, 5, set_point=58) for p in (other, dreamer.load_policy(run, reward=warmer)))
    print("58 °C: error if trained on it {}, and planning with no training {}".format(*pair))
    ways = ({}, {"plan": True}, {"reward": warmer})
    print("A step:", *(latency(dreamer.load_policy(run, **way)) for way in ways))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/decide"))
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--episodes", type=int, default=30)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    for each in arguments.seeds:
        print(f"Seed {each}")
        measure(arguments.out, each, arguments.episodes)
