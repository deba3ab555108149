"""Read one observation key with your own network: here a set of points, in any order."""

import gymnasium as gym
import numpy as np
from torch import nn

import dreamer


class Flock(gym.Env):
    """Fly to the middle of six birds, which are seen in a new order at each step."""

    observation_space = gym.spaces.Dict(
        birds=gym.spaces.Box(-np.inf, np.inf, (6, 2)), speed=gym.spaces.Box(-1, 1, (2,))
    )
    action_space = gym.spaces.Box(-1, 1, (2,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.birds = self.np_random.uniform(-1, 1, 2) + self.np_random.normal(0, 0.1, (6, 2))
        self.speed, self.steps = np.zeros(2), 0
        return self.observe(), {}

    def step(self, action):
        self.speed, self.steps = (self.speed + action) / 2, self.steps + 1
        self.birds -= 0.1 * self.speed
        return self.observe(), -np.linalg.norm(self.birds.mean(0)), False, self.steps == 40, {}

    def observe(self):
        return {"birds": self.np_random.permutation(self.birds), "speed": self.speed}


class SetEncoder(nn.Module):
    """Made from the shape of its key. Maps [N, points, 2] to [N, 32]."""

    def __init__(self, shape):
        super().__init__()
        self.point = nn.Sequential(nn.Linear(shape[-1], 32), nn.SiLU(), nn.Linear(32, 32))

    def forward(self, points):
        return self.point(points).mean(1)


run = dreamer.fit(Flock, settings={"frames": 5000, "model.encoders.birds": SetEncoder})

observation, _ = Flock().reset(seed=0)
print("The flock is at", observation["birds"].mean(0).round(2))
print("The policy heads for", run.policy()(observation).round(2))
