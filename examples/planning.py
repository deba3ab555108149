"""Ask the learnt model what would happen, and then let it choose actions without the policy."""

import gymnasium as gym
import numpy as np
import torch

import dreamer

run = dreamer.fit("Pendulum-v1", settings={"frames": 8000})
model, env = dreamer.load_world_model(run.path), gym.make("Pendulum-v1")
torch.set_num_threads(1)  # The model is too small to gain from more.

# What if one torque were held for ten steps?
for torque in (-2, 0, 2):
    observation, _ = env.reset(seed=0)
    actions = np.full((10, 1), torque, np.float32)
    future = model.imagine(model.observe([observation], []), actions)
    truth = [env.step(action)[0] for action in actions]
    print(f"Torque {torque:+}: speed {future.observations[-1, 2]:.2f}, truly {truth[-1][2]:.2f}")

# At each step, imagine 200 plans and take the first action of the best.
generator, total = np.random.default_rng(0), 0.0
state = model.observe([env.reset(seed=0)[0]], [])
for _ in range(200):
    plans = generator.uniform(-2, 2, (4, 200, 1)).repeat(4, axis=0)  # [steps, plans, torque]
    action = plans[0, model.imagine(state, plans).rewards.sum(0).argmax()]
    observation, reward, *_ = env.step(action)
    state, total = model.observe([observation], [action], state), total + reward
print(f"Planning earns {total:.0f}.")
