"""An environment that spends 20 ms a step asleep, as on a remote simulator."""

import time
from typing import Any

import gymnasium as gym


class Slow(gym.Wrapper):
    def step(self, action: Any) -> Any:
        time.sleep(0.02)
        return super().step(action)


gym.register("Slow-v0", lambda: Slow(gym.make("Pendulum-v1")))
