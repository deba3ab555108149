"""`env.factory`, `env.wrappers` and the numbers in `info`."""

from contextlib import closing

import numpy as np
import pytest
from support import make_stepper, probed, python, require_gl, small_config

from dreamer.envs.info import info_of_copy
from dreamer.envs.isolated import Isolated
from dreamer.envs.opening import make_environment
from dreamer.envs.rendering import select_backend
from dreamer.errors import DreamerError
from dreamer.loggers.monitor import mean_info


def opened(*overrides, seed=0):
    select_backend(needed=False)
    return make_environment(small_config(*overrides).env, seed)


def played(env, action, steps):
    env.reset()
    return [env.step(action) for _ in range(steps)]


def test_a_factory_gets_its_arguments_and_wrappers_apply_from_the_first_on():
    env = opened(
        "env.factory=own_envs:Reporting",
        "env.kwargs.bonus=10",
        "env.wrappers=[own_envs:Doubled,own_envs:plus_one]",
    )
    assert [step.reward for step in played(env, np.float32([0]), 2)] == [23, 25]


def test_a_dm_env_environment_keeps_its_structure_and_its_two_endings():
    env = opened("env.factory=own_envs:Corridor", seed=1007)
    read = [(field.name(), field.kind) for field in env.spaces.observations]
    assert read == [("z", "vector"), ("a.0", "category"), ("a.1", "vector")]
    assert (env.spaces.action_classes, env.reset()["a"][1]) == ((2,), 7)
    assert played(env, 1, 3)[-1][1:5] == (10, True, True, 1)
    assert played(env, 0, 5)[-1][1:5] == (1, True, False, 1)


def test_each_instance_of_a_dm_control_factory_has_its_own_repeatable_seed():
    starts = [opened("env.factory=own_envs:cartpole", seed=s).reset() for s in (1, 1, 2)]
    assert starts[0]["position"].tolist() == starts[1]["position"].tolist()
    assert starts[0]["position"].tolist() != starts[2]["position"].tolist()


@pytest.mark.parametrize(
    ("wrappers", "action", "factor"),
    [
        ("own_envs:Braked", 0, 1),
        ("own_envs:Doubled", 1, 2),
        ("own_envs:Braked,own_envs:Doubled", 0, 2),
    ],
)
def test_a_suite_task_takes_wrappers_of_either_kind(wrappers, action, factor):
    bare = opened("env=cartpole", seed=2**32 - 1)
    wrapped = opened("env=cartpole", f"env.wrappers=[{wrappers}]", seed=2**32 - 1)
    assert wrapped.spaces == bare.spaces
    ours, right = played(wrapped, np.ones(1), 9)[-1], played(bare, np.full(1, action), 9)[-1]
    assert (ours.reward, ours.frames) == (pytest.approx(factor * right.reward), 2)
    np.testing.assert_allclose(ours.observation["velocity"], right.observation["velocity"])


def test_a_composer_task_is_seeded_and_closes_quietly():
    envs = [opened("env.factory=own_envs:composed", seed=seed) for seed in (1, 1, 2)]
    first, same, other = (env.reset()["place"].item() for env in envs)
    assert first == same != other
    for env in envs:
        env.close()


def test_the_manuals_noise_wrapper_disturbs_a_task():
    noise = "env.wrappers=[dm_control.suite.wrappers.action_noise:Wrapper]"
    bare, noisy = (played(opened("env=walker", *more), np.zeros(6), 1)[0] for more in ([], [noise]))
    assert 0 < abs(noisy.observation["velocity"] - bare.observation["velocity"]).max() < 5


def test_a_wrapped_task_and_a_factory_give_the_suites_own_pixels():
    require_gl()
    script = """
from dreamer.envs.opening import make_environment
from dreamer.training.run_settings import load_config
tasks = ["env=cartpole"], ["env=cartpole", "env.wrappers=[own_envs:Doubled]"]
tasks += (["env.factory=own_envs:cartpole"],)
envs = [make_environment(load_config([*task, "env.obs=pixels"]).env, 3) for task in tasks]
images = [env.reset()["image"] for env in envs]
assert images[0].std() > 10 and all((image == images[0]).all() for image in images)
assert envs[1].spaces == envs[0].spaces and envs[2].render().shape == (256, 256, 3)
for env in envs:
    env.close()
"""
    result = python("-c", script)
    assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("env.factory=own_envs", "Write module:callable"),
        ("env.factory=own_env:Reporting", "no module 'own_env'"),
        ("env.factory=own_envs:Reportin", "Did you mean 'Reporting'"),
        ("env.factory=own_envs:nothing", "must return a gymnasium.Env or a dm_env"),
        ("env.factory=own_envs:Reporting env.kwargs.size=1", "env.kwargs do not suit Reporting"),
        ("env.factory=own_envs:Reporting env=cheetah", "use env=gym"),
        ("env.wrappers=own_envs:nothing", "own_envs:nothing in env.wrappers must return"),
        ("env.wrappers=gymnasium.wrappers:TimeLimit", "given only the environment"),
        ("log.info=[return]", "log.info cannot name"),
    ],
)
def test_mistakes_are_named(overrides, message):
    with pytest.raises(DreamerError, match=message):
        probed(*overrides.split())


def test_an_episode_carries_the_numbers_of_its_last_info_from_any_process():
    numbers = {"is_success": 1, "at.step": 4}
    stepper, slot = make_stepper("env.factory=own_envs:Reporting", steps=5)
    assert stepper.fill(slot, "random").episodes == [(10, 4, numbers)]
    with closing(Isolated(small_config("env.factory=own_envs:Reporting").env, 0)) as env:
        assert played(env, np.float32([0]), 4)[-1].info == numbers


@pytest.mark.parametrize("mode", ["NEXT_STEP", "SAME_STEP", "DISABLED"])
def test_each_copy_of_a_batch_reports_its_own_info(mode):
    wrapped = ("env.factory=own_envs:batch", f"env.kwargs.mode={mode}", "env.batched=true")
    stepper, slot = make_stepper(*wrapped, steps=12, envs=2)
    episodes = stepper.fill(slot, "random").episodes
    assert {(episode.length, episode.info["at.step"]) for episode in episodes} == {(2, 2), (3, 3)}


def test_only_the_copies_that_gave_a_key_have_it():
    info = {"x": np.array([5, 0]), "_x": np.array([True, False]), "whole": 3}
    assert [info_of_copy(info, index) for index in (0, 1)] == [{"x": 5}, {}]


def test_an_episode_that_does_not_mention_success_has_failed():
    infos = [{"success": 1, "time": 8, "other": 1}, {}, {"time": 4}, {}]
    assert mean_info(infos, ["time", "absent"]) == {"success": 0.25, "time": 6}
