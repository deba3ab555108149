import dataclasses

import numpy as np
import pytest
from awkward_envs import ARRAYS
from support import awkward, latest, make_stepper, probed, small_config, toy, train_here

from dreamer.envs import probe
from dreamer.envs.codec import Codec
from dreamer.envs.opening import make_environment
from dreamer.envs.pictures import Picture
from dreamer.envs.rendering import as_rgb
from dreamer.errors import DreamerError
from dreamer.records import allocate, numpy_views, observation_layout
from dreamer.runs.checkpoints import load_newest
from dreamer.spaces import Field, Spaces


def read(kind, *overrides):
    """The probe's warnings, and the first observation as the agent gets it."""
    found = probed(*awkward("Array", kind=kind), "env.instances=many", *overrides)
    spaces = Spaces.from_json(found.spaces.to_json())
    columns = numpy_views(allocate(observation_layout(spaces), (1,)))
    Codec(spaces).write(ARRAYS[kind][1](0), columns, 0)
    return " ".join(found.warnings), {key: column[0] for key, column in columns.items()}


@pytest.mark.parametrize(
    ("kind", "warned"), [("table", False), ("columns", False), ("prices", True), ("codes", True)]
)
def test_a_table_reaches_the_model_as_its_numbers(kind, warned):
    warnings, row = read(kind)
    assert row["vector"].tolist() == ARRAYS[kind][1](0).ravel().tolist()
    assert ("read as numbers" in warnings) == warned


@pytest.mark.parametrize("kind", ["unit", "signed"])
def test_a_float_image_with_loose_bounds_keeps_its_contrast(kind):
    warnings, row = read(kind)
    assert (row["image"].min(), row["image"].max()) == (0, 255)
    assert "true bounds" in warnings


def test_a_picture_that_stays_nearly_black_is_warned_of():
    assert "nearly black" in read("dark")[0]
    warnings, row = read("codes", "env.as_image=observation")
    assert "nearly black" in warnings
    assert "image" in row


def test_each_channel_has_its_own_bounds_and_infinite_depth_is_the_farthest():
    warnings, row = read("rgbd")
    assert (row["image"] == [0, 51, 255, 153]).all()
    more, row = read("depth")
    sky, ground = row["image"][:8], row["image"][8:]
    assert sky.min() > 240 > ground.max() == round(255 / (1 + 2 / np.log(1.5)))
    assert not warnings + more


def test_an_image_that_later_leaves_its_bounds_is_warned_of_once(caplog):
    stepper, slot = make_stepper(*awkward("Array", kind="glare"), steps=60)
    stepper.fill(slot, "constant")
    (warning,) = caplog.messages
    assert "should lie in [0, 1]" in warning


def test_a_resumed_run_reads_its_environment_as_it_began_to(tmp_path, monkeypatch):
    settings = (*awkward("Array", kind="table"), "collector=inline", "env.instances=many")
    spaces = make_environment(small_config(*settings).env, 0).spaces
    as_image = (dataclasses.replace(spaces.observations[0], kind="image"),)
    with monkeypatch.context() as patch:  # As release 0.1 routed it.
        found = probe.Probe(Spaces(as_image, spaces.actions), probe.Sharing("many"), None, [])
        patch.setattr("dreamer.training.plan.probe_environment", lambda *_, **__: found)
        train_here(tmp_path, *settings, "frames=100")
    train_here(tmp_path, *settings, "frames=200")
    assert latest(tmp_path, "frames") >= 200
    assert load_newest(tmp_path).spaces.observations == as_image


ORANGE = np.tile(np.uint8([255, 102, 0]), (6, 8, 1))


@pytest.mark.parametrize(
    "frame",
    [
        np.dstack([ORANGE, np.full((6, 8), 255, np.uint8)]),
        ORANGE / 255,
        ORANGE.astype(float),
        ORANGE.astype(int).transpose(2, 0, 1),
        [0 * ORANGE, ORANGE],
    ],
)
def test_any_usual_form_of_a_frame_is_read(frame):
    np.testing.assert_array_equal(as_rgb(frame), ORANGE, strict=True)


def test_a_grey_frame_is_read_and_text_is_refused():
    assert (as_rgb(ORANGE[..., 1]) == np.full((6, 8, 3), 102)).all()
    with pytest.raises(DreamerError, match="must return a picture"):
        as_rgb("S..G")


@pytest.mark.parametrize(
    ("overrides", "line"),
    [
        (toy("Counter"), "Counter-v0 from state"),
        (toy("Zoo"), "Zoo-v0 from state and pixels"),
        (["env=atari"], "atari-pong from pixels"),
        (["env=atari", "env.kwargs.obs_type=ram"], "atari-pong from state"),
    ],
)
def test_a_task_is_announced_by_what_the_agent_sees(overrides, line):
    config = small_config(*overrides).env
    assert probe.describe_task(config, make_environment(config, 0).spaces).startswith(f"{line}, ")


@pytest.mark.parametrize("size", [(210, 160), (48, 100), (7, 64), (128, 128)])
def test_a_resized_pixel_is_the_mean_of_the_area_that_it_covers(size):
    image = np.random.default_rng(0).integers(0, 256, (*size, 3), np.uint8)
    field = Field((), "image", image.shape, "uint8", (0,), (255,), stored_size=(16, 32))
    # On a grid that both sizes divide, each stored pixel covers whole cells.
    fine = image.repeat(16, 0).repeat(32, 1).reshape(16, size[0], 32, size[1], 3)
    assert abs(Picture(field).encode(image) - fine.mean((1, 3))).max() < 0.502
