"""Keypoints of images. test_fast_objective.py checks their formula and their losses."""

import pytest
import torch
from support import small_config

from dreamer.models.keypoints import Keypoints

SHAPE = (32, 64, 3)


def colour_finder(*overrides):
    """Its first three filters each add up one channel, and the others see nothing."""
    keypoints = Keypoints(small_config(*overrides).model, SHAPE).requires_grad_(False)
    keypoints.filters.zero_()[:3] = torch.eye(3).repeat(1, 16)
    return keypoints


def test_a_speck_is_found_beside_a_large_block_and_not_where_it_always_is():
    keypoints, image = colour_finder(), torch.zeros(1, *SHAPE, dtype=torch.uint8)
    image[0, :2, :2, 0] = keypoints.background[:2, :2, 0] = 255
    image[0, 29:31, 21:23, 0] = 255  # In patch 7 of rows 0 to 7, and 5 of columns 0 to 15.
    image[0, :24, 40:, 2] = 255
    strengths, rows, columns = keypoints(image).view(3, -1)
    assert [rows[0] / 3**0.5, columns[0] / 3**0.5] == pytest.approx([1, -1 / 3], abs=1e-3)
    assert strengths[0] > 0.5 * strengths[2] > 0 > strengths[1]


def test_the_sharpest_keypoints_of_the_starkest_image_stay_finite():
    keypoints = colour_finder("model.image.keypoints=64", "model.image.sharpness=8")
    keypoints.filters.requires_grad_()
    images = torch.zeros(2, *SHAPE, dtype=torch.uint8)
    images[0, ..., 0] = images[1, ..., 1] = 255
    keypoints.background[..., 1] = 255
    with torch.autocast("cpu"):
        found = keypoints(images)
    found.sum().backward()
    assert found.isfinite().all()
    assert keypoints.filters.grad.isfinite().all()
