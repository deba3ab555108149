"""Factories and wrappers, as a user would write them. Nothing here is registered."""

import os

import dm_env
import gymnasium as gym
import numpy as np
from dm_env import specs
from toy_envs import Counter


class Reporting(Counter):
    """Ends after `length` steps, with the reward of its last in `info`."""

    def __init__(self, length=4, bonus=0.0):
        super().__init__(length)
        self.bonus = bonus

    def step(self, action):
        observation, reward, terminated, truncated, _ = super().step(action)
        info = {"is_success": truncated, "at": {"step": np.float32(reward)}, "note": lambda: 0}
        return observation, reward + self.bonus, terminated, truncated, info


class Billed(Reporting):
    """Pays the tariff of hour 7 at each step, to whoever has the key."""

    def __init__(self, key, tariff):
        super().__init__(bonus=tariff.get(7, 0) * (key == os.environ["MY_SECRET"]))


class Doubled(gym.RewardWrapper):
    def reward(self, reward):
        return 2 * reward


def plus_one(env):
    return gym.wrappers.TransformReward(env, lambda reward: reward + 1)


class Corridor(dm_env.Environment):
    """Walk right from 0. It terminates at 3, and is cut off after 5 steps."""

    def __init__(self, seed):
        self.tag = seed % 1000

    def observation_spec(self):
        lamp = specs.DiscreteArray(2)
        return {"z": specs.Array((), np.int64), "a": (lamp, specs.Array((1,), np.float32))}

    def action_spec(self):
        return specs.DiscreteArray(2)

    def reset(self):
        self.place = self.steps = 0
        return dm_env.restart(self.observe())

    def step(self, action):
        self.place, self.steps = self.place + int(action), self.steps + 1
        if self.place == 3:
            return dm_env.termination(10.0, self.observe())
        return (dm_env.truncation if self.steps == 5 else dm_env.transition)(1.0, self.observe())

    def observe(self):
        return {"z": self.place, "a": (self.place % 2, np.float32([self.tag]))}


class Braked(dm_env.Environment):
    """A dm_env wrapper that ignores the action."""

    def __init__(self, env):
        self.env = env

    def __getattr__(self, name):
        return getattr(self.env, name)

    def reset(self):
        return self.env.reset()

    def step(self, action):
        return self.env.step(0 * action)

    def observation_spec(self):
        return self.env.observation_spec()

    def action_spec(self):
        return self.env.action_spec()


def cartpole():
    from dm_control import suite

    return suite.load("cartpole", "swingup", {"random": 0})


def composed():
    from dm_control import composer, mjcf
    from dm_control.composer.observation import observable

    ball = "<worldbody><body><joint name='j' type='slide'/><geom size='1'/></body></worldbody>"
    motor = "<actuator><motor joint='j' ctrlrange='-1 1'/></actuator>"
    place = observable.Generic(lambda physics: physics.data.qpos.copy())
    place.enabled = True

    class Slide(composer.NullTask):
        task_observables = property(lambda _: {"place": place})

        def initialize_episode(self, physics, random_state):
            physics.data.qpos[:] = random_state.uniform()

    model = mjcf.from_xml_string(f"<mujoco>{ball}{motor}</mujoco>")
    return composer.Environment(Slide(composer.ModelWrapperEntity(model)))


def nothing(*_):
    return None


def batch(num_envs, mode):
    makers = [lambda copy=copy: Reporting(copy + 2) for copy in range(num_envs)]
    return gym.vector.SyncVectorEnv(makers, autoreset_mode=gym.vector.AutoresetMode[mode])


def two_choices(env):
    return gym.wrappers.TransformAction(env, lambda a: np.float32([a]), gym.spaces.Discrete(2))
