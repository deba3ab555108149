import pytest
import torch
from support import PATIENCE, awkward, command, probed, small_config, toy

from dreamer.envs.codec import leaf
from dreamer.envs.opening import make_environment
from dreamer.envs.survey import survey_environment
from dreamer.errors import DreamerError
from dreamer.spaces import Field

LINE = r"awkward_envs\.py:\d+"


@pytest.mark.parametrize(
    ("name", "mistake", "message"),
    [
        ("Mistaken", "constructor", rf"TypeError.*{LINE} in __init__: len\(5\)"),
        ("Mistaken", "import", rf"a_missing_simulator.*{LINE}.*Install"),
        ("Mistaken", "signature", r"reset\(self, \*, seed=None, options=None\)"),
        ("Mistaken", "bare_reset", rf"must return \(observation, info\).*{LINE}"),
        ("Mistaken", "four_values", rf"five values.*{LINE}"),
        ("Limited", "four_values", "five values"),
        ("Mistaken", "two_rewards", rf"single number.*{LINE}"),
        ("Mistaken", "tensor_action", rf"{LINE}.*action.unsqueeze.*NumPy arrays"),
        ("Mistaken", "no_spaces", "must set observation_space.*constructor"),
        ("Mistaken", "batch", "5 episodes at once.*VectorEnv"),
        ("Mistaken", "text", "Text space.*Wrap"),
    ],
)
def test_a_mistake_gets_one_line_with_its_place_and_no_wrong_advice(name, mistake, message):
    with pytest.raises(DreamerError, match=message) as caught:
        probed(*awkward(name, mistake=mistake))
    assert not any(text in str(caught.value) for text in ("\n", "env.kwargs", "env.exclude"))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (awkward("Mistaken"), "Give env.kwargs.mistake="),
        (awkward("Script", required=True), "it exited.*command line"),
    ],
)
def test_missing_options_are_asked_for(overrides, message):
    with pytest.raises(DreamerError, match=message):
        make_environment(small_config(*overrides).env, 0)


def test_late_spaces_and_tensors_with_gradients_are_accepted():
    env = make_environment(small_config(*awkward("Mistaken", mistake="late_spaces")).env, 0)
    assert env.spaces.vector_size == 3
    tensor = torch.ones(2, requires_grad=True)
    assert leaf(tensor, Field((), "vector", (2,), "float32")).tolist() == [1, 1]


def test_check_reports_what_random_actions_meet():
    result = command("check", *toy("Counter", length=4, terminates=True))
    assert (result.returncode, result.stderr) == (0, "")
    for line in (
        "observation float32[3] -> vector encoder",
        "declared [-inf, inf]",
        "1 to 4, mean 2.5",
        "not 0 in 100.0% of steps",
        "of 4 to 4 steps",
        "steps a second",
        "seed        repeats",
    ):
        assert line in result.stdout


def test_a_seed_that_does_not_repeat_is_found_out():
    config = small_config(*awkward("Simulator", shares="no_seed")).env
    assert not survey_environment(config, make_environment(config, 0).spaces, 0, PATIENCE).repeats
