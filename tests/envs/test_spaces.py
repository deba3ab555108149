import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import probed, small_config, toy
from toy_envs import Zoo

from dreamer.envs.codec import Codec, pick
from dreamer.envs.opening import make_environment
from dreamer.errors import DreamerError
from dreamer.records import allocate, numpy_views, observation_layout
from dreamer.spaces import Spaces


def spaces_of(*overrides):
    return make_environment(small_config(*overrides).env, 0).spaces


ZOO = spaces_of(*toy("Zoo"))


def test_each_key_goes_to_its_encoder_unless_rerouted():
    assert {field.name(): field.kind for field in ZOO.observations} == {
        "reward": "vector", "state": "vector", "a.b c": "category", "nest.0": "vector",
        "nest.1": "category", "cameras.first": "image", "cameras.grey": "image",
        "cameras.depth": "image",
    }  # fmt: skip
    assert Spaces.from_json(ZOO.to_json()) == ZOO
    routed = spaces_of(
        *toy("Zoo"),
        "env.exclude=[nest,cameras.first]",
        "env.as_vector=cameras.depth",
        "env.as_image=[reward]",
    )
    assert (routed.vector_size, routed.category_classes, routed.image_channels) == (601, (3,), 2)


def test_observations_are_encoded_by_value():
    first = np.zeros((3, 48, 80), np.uint8)
    first[1, :24, :20] = 200
    observation = {
        "reward": np.arange(6.0).reshape(2, 3),
        "state": 7,
        "a.b c": -1,
        "nest": (np.array([1, 0, 0, 1]), np.array([[1, 2], [3, 4]])),
        "cameras": {
            "first": first,
            "grey": np.eye(64, dtype=np.uint8),
            "depth": np.full((20, 30, 1), np.e**3 - 1),
        },
    }
    columns = numpy_views(allocate(observation_layout(ZOO), (1,)))
    Codec(ZOO).write(observation, columns, 0)
    assert columns["vector"][0].tolist() == [1, 0, 0, 1, 0, 1, 2, 3, 4, 5, 7]
    assert columns["category"][0].tolist() == [0, 1, 2, 3, 4]
    expected = np.zeros((64, 64, 5))
    expected[..., 0], expected[:32, :16, 2], expected[..., 4] = 255 * 3 / 5, 200, np.eye(64)
    assert (columns["image"][0] == expected).all()


@given(st.lists(st.floats(-3, 3, width=32), min_size=ZOO.action_size, max_size=ZOO.action_size))
def test_every_action_lies_in_its_space(values):
    assert Zoo.action_space.contains(pick(Codec(ZOO).actions(np.float32([values])), 0))


def test_actions_span_each_dimensions_own_bounds():
    action = pick(Codec(ZOO).actions(np.float32([[1, -1, 0, 0, 0, 1, 1, 0, 0, 0, 0, 1]])), 0)
    assert (action["gear"], action["more"]["keys"].tolist(), action["more"]["level"]) == (
        7,
        [1, 1],
        7,
    )
    assert action["push"].tolist() == pytest.approx([0.1, -497.5])
    quadruped = spaces_of("env=quadruped")
    assert Codec(quadruped).actions(np.ones((1, 12)))[0, :3].tolist() == pytest.approx(
        [1, 1.1, 0.8]
    )
    stated = spaces_of(*toy("Odd", flaw="unbounded"), "env.action_range=[-4,4]").actions[0]
    assert (stated.low, stated.high) == ((-4,), (1,))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (toy("Odd", flaw="shape"), r"'x' should have shape \(3,\), but has \(4,\)"),
        (toy("Odd", flaw="missing"), "'x' is missing; found keys"),
        (toy("Odd", flaw="range"), "'n' should be whole numbers from 0 to 1, but is 2"),
        (toy("Odd", flaw="bright"), r"'eye' should lie in \[0, 1\], but spans \[255, 255\]"),
        (toy("Odd", flaw="words"), "'x' should be float32 numbers, but is 'abc'"),
        (toy("Odd", flaw="text"), r"'note' is a Text space.*env.exclude=\[note\]"),
        (toy("Odd", flaw="unbounded"), "unbounded.*env.action_range"),
        (toy("Counter", colour=1), "env.kwargs do not suit.*colour"),
        ((*toy("Zoo"), "env.exclude=[rewad]"), "Did you mean 'reward'"),
        (("env=gym", "env.id=CartPol-v1"), "CartPole"),
        (("env=gym", "env.id=no_such_module:Thing-v0"), "no_such_module"),
        (("env=walker", "env.task=wlak"), "Did you mean 'walk'"),
        (("env=dmc", "env.domain=chetah", "env.task=run"), "Did you mean 'cheetah'"),
        (("env=dmc", "env.domain=lqr", "env.task=lqr_2_1"), "unbounded"),
    ],
)
def test_a_broken_environment_is_reported_in_one_line(overrides, message):
    with pytest.raises(DreamerError, match=message) as caught:
        probed(*overrides)
    assert "\n" not in str(caught.value)
