"""Thumbnails of images. test_fast_objective.py checks the losses on them."""

import dataclasses

import numpy as np
import pytest
import torch
from PIL import Image
from support import IMAGE, MIXED_SPACES, TORQUES, awaken, make_learner, random_batch
from torch.testing import assert_close

from dreamer.models.thumbnails import Shrink, outlines
from dreamer.spaces import Spaces


@pytest.mark.parametrize("shape", [(16, 16, 1), (48, 96, 3), (64, 32, 7)])
def test_shrinking_is_pillows_bilinear_resize_even_in_mixed_precision(shape):
    image = torch.randint(256, (2, *shape), dtype=torch.uint8)
    with torch.autocast("cpu"):
        small = Shrink(shape, 4)(image)
    plane, size = Image.fromarray(image[1, ..., -1].float().numpy()), (shape[1] // 4, shape[0] // 4)
    assert small.shape == (2, *size[::-1], shape[2])
    expected = np.array(plane.resize(size, Image.Resampling.BILINEAR))
    np.testing.assert_allclose(small[1, ..., -1], expected, atol=1e-3)


def test_a_thumbnail_tells_where_a_dot_is_within_its_cell():
    dots = torch.zeros(4, 64, 64, 1)
    dots[range(4), 30, range(20, 24)] = 255
    columns = Shrink((64, 64, 1), 4)(dots).sum((1, 3))
    centres = columns @ (4 * torch.arange(16) + 1.5) / columns.sum(1)
    assert centres.tolist() == pytest.approx([20, 21, 22, 23])


def test_outlines_keep_dots_and_drop_a_ramp():
    image = (9 * torch.arange(5)[:, None] + 20 * torch.arange(7)).byte()[None, ..., None]
    image = image.repeat(1, 1, 1, 2)
    image[0, 2, 2, 0] += 5
    image[0, 3, 5, 0] -= 30
    expected = [
        [0, 0, 0, 0, 0, 0, 0],
        [0, 0, 5, 0, 0, 0, 0],
        [0, 5, 20, 5, 0, 30, 0],
        [0, 0, 5, 0, 30, 64, 0],
        [0, 0, 0, 0, 0, 0, 0],
    ]
    assert outlines(image)[0, ..., 0].tolist() == expected
    assert not outlines(image)[..., 1].any()


@pytest.mark.parametrize(
    ("setting", "blind"),
    [("network=thumbnail", False), ("keypoints=0", True), ("keypoints=4", False)],
)
def test_outlines_alone_are_blind_to_brightness(setting, blind):
    learner = awaken(make_learner(f"model.image.{setting}", spaces=Spaces((IMAGE,), (TORQUES,))))
    encoder, image = learner.agent.world.encoder, random_batch(learner)["image"][0] // 8
    assert torch.equal(encoder({"image": image}), encoder({"image": image + 100})) == blind
    assert not torch.equal(encoder({"image": image}), encoder({"image": image.flip(1)}))


@pytest.mark.parametrize("network", ["sketch", "thumbnail"])
def test_acting_embeds_an_image_as_learning_does(network):
    learner = awaken(make_learner(f"model.image.network={network}", spaces=MIXED_SPACES))
    learner.update(random_batch(learner), learner.noise(0))
    batch, encoder, learnt = random_batch(learner, 1), learner.agent.world.encoder, []
    with encoder.register_forward_hook(lambda _, __, output: learnt.append(output)):
        learner.objective(batch, learner.noise(1))
    acted = encoder({key: batch[key][:, 1] for key in ("vector", "category", "image", "history")})
    assert_close(acted, learnt[0][: len(acted)], atol=1e-4, rtol=1e-4)


def test_a_still_picture_is_no_signal_and_no_trouble():
    learner = make_learner(spaces=Spaces((IMAGE,), (TORQUES,)))
    batch = random_batch(learner)
    batch["image"][:] = batch["image"][0, 0].clone()
    for update in range(2):
        assert learner.update(batch, learner.noise(update)).skips_in_a_row == 0
    assert learner.agent.world.encoder.thumbnails(batch["image"][0]).abs().max() < 1e-3


def test_an_image_with_an_encoder_of_its_own_is_left_out_of_ours_but_still_predicted():
    cameras = tuple(dataclasses.replace(IMAGE, path=(name,)) for name in ("hand", "room"))
    own = "+model.encoders.hand=own_parts:convolution"
    learner = awaken(make_learner(own, spaces=Spaces(cameras, (TORQUES,))))
    encoder, image = learner.agent.world.encoder, random_batch(learner)["image"][0]
    others = image.clone()
    others[..., :3] = 0
    ours = slice(-encoder.image.outputs - encoder.keypoints.outputs, None)
    assert_close(encoder({"image": image})[:, ours], encoder({"image": others})[:, ours])
    assert learner.agent.terms["thumbnail"].halve.shape == (8, 8, 6)
