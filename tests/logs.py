"""Logged episodes with known contents, and ways to read them."""

from dataclasses import replace

import gymnasium as gym
import numpy as np
from support import small_config

from dreamer.data.loading import open_source, read_source
from dreamer.envs.opening import make_environment

PENDULUM = ("env=gym", "env.id=Pendulum-v1")


def play(env_id, seed, policy=None, **kwargs):
    """One episode with Minari's names, logged by hand from a plain Gymnasium loop."""
    env = gym.make(env_id, **kwargs)
    env.action_space.seed(seed)
    log = {key: [] for key in ("actions", "rewards", "terminations", "truncations")}
    seen = [np.array(env.reset(seed=seed)[0])]
    while not (log["rewards"] and (log["terminations"][-1] or log["truncations"][-1])):
        action = policy(seen[-1]) if policy else env.action_space.sample()
        observation, *rest, _ = env.step(action)
        seen.append(np.array(observation))
        for values, value in zip(log.values(), (action, *rest), strict=True):
            values.append(value)
    return {key: np.array(values) for key, values in (log | {"observations": seen}).items()}


def save(folder, episodes):
    folder.mkdir(parents=True, exist_ok=True)
    for number, episode in enumerate(episodes):
        np.savez(folder / f"{number}.npz", **episode)
    return folder


def read(path, *overrides):
    """The rows as training would hold them, and the spaces."""
    config = small_config("data.path=anywhere", *overrides)  # Composing is slow, and cached.
    config = replace(config, data=replace(config.data, path=str(path)))
    source, limit = open_source(config), None
    if config.env.suite == "none":
        spaces = source.describe()[0]
    else:
        env = make_environment(config.env, 0)
        spaces, limit = env.spaces, env.time_limit
    return read_source(source, config, spaces, time_limit=limit), spaces


def columns(path, *overrides):
    rows = read(path, *overrides)[0]
    return {key: rows.column(key) for key in rows.storage.columns}
