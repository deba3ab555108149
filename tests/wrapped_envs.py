"""Environments under Gymnasium's wrappers that keep statistics or write files."""

import functools
import os

import gymnasium as gym
import numpy as np
from gymnasium import wrappers
from toy_envs import Counter


class Lamp(Counter):
    """As bright as its episode's tag says."""

    def __init__(self, render_mode=None):
        super().__init__(length=3)
        self.render_mode = render_mode

    def render(self):
        return np.full((16, 16, 3), self.observation[0] % 256, np.uint8)


def recorded(env):
    """Every episode, into the folder $FILMS."""
    vector = isinstance(env, gym.vector.VectorEnv)
    recorder = wrappers.vector.RecordVideo if vector else wrappers.RecordVideo
    return recorder(env, os.environ["FILMS"], episode_trigger=lambda _: True, gc_trigger=None)


def recorded_lamp(render_mode=None):
    return recorded(Lamp(render_mode))


def recorded_lamps(kind, render_mode=None):
    return getattr(gym.vector, kind)([functools.partial(recorded_lamp, render_mode)] * 2)
