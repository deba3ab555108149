"""Checks for test_rendering.py. They choose their process's renderer, so they need a new one."""

import gc

import numpy as np
from support import small_config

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


if __name__ == "__main__":
    make_environment(small_config("env=cartpole").env, 0).close()  # From state, with no GL.
    no_instance_changes_the_picture_of_another()
