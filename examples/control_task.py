"""Train on a dm_control task of your own, built from a MuJoCo XML file."""

from pathlib import Path

import numpy as np
from dm_control import mujoco
from dm_control.rl import control
from dm_control.suite import base

import dreamer

MODEL = Path(__file__).with_name("puck.xml").read_text()


class Centre(base.Task):
    """Slide the puck onto the red spot."""

    def initialize_episode(self, physics):
        physics.data.qpos[:] = self.random.uniform(-0.45, 0.45, 2)

    def get_observation(self, physics):
        return {"position": physics.position(), "velocity": physics.velocity()}

    def get_reward(self, physics):
        return np.exp(-10 * np.linalg.norm(physics.position()))


def make_env(seed):  # A factory that asks for `seed` or `random` gets one for each instance.
    physics = mujoco.Physics.from_xml_string(MODEL)
    return control.Environment(physics, Centre(random=seed), time_limit=2)


run = dreamer.fit(make_env, settings={"frames": 12_000, "env.action_repeat": 2})

env, policy = make_env(seed=0), run.policy()
step = env.reset()
while not step.last():
    action = policy(step.observation)
    for _ in range(policy.action_repeat):
        step = env.step(action)
print(f"The puck ends {100 * np.linalg.norm(step.observation['position']):.1f} cm from the spot.")
