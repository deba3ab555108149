"""Train on your own Gymnasium environment, log its success rate, and use the best policy."""

import gymnasium as gym
import numpy as np

import dreamer


class Cart(gym.Env):
    """Push a cart to the origin. Nothing needs scaling, and nothing needs registering."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (2,))  # mm, mm per step
    action_space = gym.spaces.Box(-20, 20, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position, self.speed, self.steps = self.np_random.uniform(-500, 500), 0.0, 0
        return np.float32([self.position, self.speed]), {}

    def step(self, action):
        self.speed += action[0] - 0.2 * self.speed
        self.position, self.steps = self.position + self.speed, self.steps + 1
        distance = abs(self.position)
        info = {"is_success": distance < 50, "distance": distance}
        return np.float32([self.position, self.speed]), -distance, False, self.steps == 50, info


settings = {"frames": 8000, "eval.every_frames": 2000, "log.info": ["distance"]}
run = dreamer.fit(Cart, settings=settings)
for row in run.metrics():
    if "eval/return" in row:
        print(f"{row['eval/frames']} frames: success rate {row['eval/is_success']:.0%}")

env, policy = Cart(), run.policy("best")
observation, _ = env.reset(seed=0)
for _ in range(50):
    observation, *_, info = env.step(policy(observation))
print(f"The cart ends {info['distance']:.1f} mm from the origin.")
