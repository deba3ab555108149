"""Checks for test_rendering.py. They choose their process's renderer, so they need a new one."""

import gc
import pickle
from unittest import mock

import gymnasium as gym
import numpy as np
from support import small_config

from dreamer.envs.cameras import Cameras
from dreamer.envs.opening import make_environment

SIZE = ("env.kwargs.width=64", "env.kwargs.height=64")
TASKS = [
    ("env=gym", "env.id=Reacher-v5", *SIZE),
    ("env=gym", "env.id=InvertedPendulum-v5", *SIZE),
    ("env=cartpole",),
]


def opened(task):
    """An instance, and its first picture."""
    env = make_environment(small_config(*task, "env.obs=pixels").env, 0)
    seen = env.reset()
    assert np.std(seen["image"] if isinstance(seen, dict) else seen) > 10
    return env, env.render().copy()


def no_instance_changes_the_picture_of_another():
    instances = [opened(task) for task in TASKS]
    for task in TASKS:
        other = opened(task)[0]
        for env, picture in instances:
            np.testing.assert_equal(env.render(), picture)
        other.close()
        for _ in range(2):  # What it holds may be freed only later, while another is current.
            for env, picture in reversed(instances):
                np.testing.assert_equal(env.render(), picture)
            other = None
            gc.collect()
    for env, _ in instances:
        env.close()


def short(env):
    return gym.wrappers.TimeLimit(env, 6)


def stacked(env):
    return gym.wrappers.FrameStackObservation(env, 2)


class Late(gym.Wrapper):
    """Gives each observation a frame late, without looking at it."""

    def reset(self, **options):
        self.kept, info = self.env.reset(**options)
        return self.kept, info

    def step(self, action):
        observation, *rest = self.env.step(action)
        observation, self.kept = self.kept, observation
        return {**observation}, *rest


def a_wrapped_task_draws_only_the_frames_that_are_looked_at():
    def play(steps, *settings):
        """The pictures, and how many were drawn for them."""
        config = small_config("env=cartpole", "env.obs=pixels", *settings).env
        env = make_environment(config, 0)
        env.reset()
        real = Cameras._picture
        with mock.patch.object(Cameras, "_picture", autospec=True, side_effect=real) as draw:
            seen = [pickle.loads(pickle.dumps(env.step(np.ones(1))[0])) for _ in range(steps)]
        env.close()
        return np.array([each["image"] for each in seen]), draw.call_count

    frames = play(8, "env.action_repeat=1")[0]
    assert len({frame.tobytes() for frame in frames}) == 8
    for wrapper, shown, drawn in [
        ("short", [3, 5], 2),
        ("stacked", [[2, 3], [6, 7]], 8),
        ("Late", [2, 6], 7),
    ]:
        played = play(2, "env.action_repeat=4", f"env.wrappers=[gl_checks:{wrapper}]")
        np.testing.assert_equal(played, (frames[shown], drawn))


if __name__ == "__main__":
    make_environment(small_config("env=cartpole").env, 0).close()  # From state, with no GL.
    no_instance_changes_the_picture_of_another()
    a_wrapped_task_draws_only_the_frames_that_are_looked_at()
