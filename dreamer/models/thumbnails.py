"""Images as thumbnails: few enough numbers to learn from almost as quickly as from a state."""

import torch
from torch import Tensor, nn

from dreamer.maths.fusion.tracing import forbid_tracing
from dreamer.maths.transforms import unit_moments

THUMBNAIL_CELL = 4  # Pixels per side.
LEAST_SPREAD = 1 / 255  # A still picture's flicker should not look like a signal.


def blending(fine: int, coarse: int) -> Tensor:
    """[coarse, fine]: each cell's share of each pixel, which falls linearly with their distance.

    Unlike a plain mean over the cell, this changes when a thing moves within the cell.
    """
    cells, pixels = ((torch.arange(count) + 0.5) / count for count in (coarse, fine))
    weights = (1 - (cells[:, None] - pixels).abs() * coarse).clamp(min=0)
    return weights / weights.sum(1, keepdim=True)


class Shrink(nn.Module):
    """[N, H, W, C] -> float32 [N, H / factor, W / factor, C]"""

    rows: Tensor
    columns: Tensor

    def __init__(self, shape: tuple[int, ...], factor: int) -> None:
        super().__init__()
        self.shape = (shape[0] // factor, shape[1] // factor, shape[2])
        for name, fine in zip(("rows", "columns"), shape, strict=False):
            self.register_buffer(name, blending(fine, fine // factor), persistent=False)

    def forward(self, image: Tensor) -> Tensor:
        forbid_tracing(image)
        # Half precision would round away the smallest movements.
        with torch.autocast("cuda" if image.is_cuda else "cpu", enabled=False):
            strips = (self.rows @ image.float().flatten(2)).unflatten(2, image.shape[2:])
            # With the channels last, this would be thousands of products three columns wide.
            return (strips.mT.contiguous() @ self.columns.T).mT.contiguous()


class Thumbnails(nn.Module):
    """Makes them, less their running mean, so that what never moves is 0."""

    moments: Tensor  # [3, values of a thumbnail]

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.shrink = Shrink(shape, THUMBNAIL_CELL)
        self.shape = self.shrink.shape
        self.register_buffer("moments", unit_moments(torch.Size(self.shape).numel()))

    def forward(self, image: Tensor) -> Tensor:
        """uint8 [N, H, W, C] -> [N, *shape]"""
        return self.standardised(self.raw(image))

    def raw(self, image: Tensor) -> Tensor:
        """[N, values] from 0 to 1, which `moments` describe."""
        return self.shrink(image).flatten(1) / 255

    def standardised(self, raw: Tensor) -> Tensor:
        # One spread for all, so that a cell counts by how much happens in it.
        spread = (self.moments[1].mean() + LEAST_SPREAD**2).sqrt()
        return ((raw - self.moments[0]) / spread).unflatten(1, self.shape)
