"""Our shortcuts through dm_control change nothing that it reports."""

import numpy as np
import pytest
from support import small_config

from dreamer.envs.opening import make_environment


@pytest.mark.parametrize(
    "name",
    ["walker-walk", "humanoid_CMU-stand", "quadruped-walk", "cartpole-swingup", "cheetah-run"],
)
def test_observations_and_rewards_are_dm_controls_own(name):
    domain, task = name.split("-")
    config = small_config("env=dmc", f"env.domain={domain}", f"env.task={task}").env
    ours = make_environment(config, 3)
    from dm_control import suite  # After ours has chosen the GL backend.

    theirs = suite.load(domain, task, task_kwargs={"random": 3})
    rng, shape = np.random.default_rng(0), theirs.action_spec().shape
    for _ in range(2):
        np.testing.assert_equal(dict(ours.reset()), dict(theirs.reset().observation))
        for action in rng.uniform(-0.8, 0.8, (10, *shape)):
            frames, step = [theirs.step(action) for _ in range(2)], ours.step(action)
            np.testing.assert_equal(dict(step.observation), dict(frames[-1].observation))
            assert step.reward == sum(frame.reward for frame in frames)


def test_a_simulation_that_diverges_raises():
    env = make_environment(small_config("env=walker").env, 0)
    from dm_control.rl.control import PhysicsError

    env.reset()
    with pytest.raises(PhysicsError, match="BADCTRL"):
        env.step(np.full(6, np.nan))
