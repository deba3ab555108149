"""Images as thumbnails: few enough numbers to learn from almost as quickly as from a state."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dreamer.maths.transforms import in_float32, unit_moments
from dreamer.models.layers import forbid_tracing

THUMBNAIL_CELL = 4  # Pixels per side.
LEAST_SPREAD = 1 / 255  # A still picture's flicker should not look like a signal.
FULL_EDGE = 64  # Of 255. Beyond it, an outline's strength would only tell what lies behind it.


def blending(fine: int, coarse: int) -> Tensor:
    """[coarse, fine]: each cell's share of each pixel, which falls linearly with their distance.

    Unlike a plain mean over the cell, this changes when a thing moves within the cell.
    """
    pixels = torch.eye(fine)[None, None]
    return F.interpolate(pixels, (coarse, fine), mode="bilinear", antialias=True)[0, 0]


def outlines(image: Tensor) -> Tensor:
    """uint8 [N, H, W, C] -> 0 to FULL_EDGE: the size of the Laplacian, and 0 along the border."""
    forbid_tracing(image)
    # 16 bits are quicker, but onnxruntime cannot compute with them.
    x = image.float() if torch.compiler.is_exporting() else image.short()
    bend = x[:, 2:, 1:-1] + x[:, :-2, 1:-1]
    bend.add_(x[:, 1:-1, 2:]).add_(x[:, 1:-1, :-2]).sub_(x[:, 1:-1, 1:-1], alpha=4)
    return F.pad(bend.abs_().clamp_(max=FULL_EDGE), (0, 0, 1, 1, 1, 1))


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
        with in_float32(image):
            strips = (self.rows @ image.float().flatten(2)).unflatten(2, image.shape[2:])
            # With the channels last, this would be thousands of products three columns wide.
            return (strips.mT.contiguous() @ self.columns.T).mT.contiguous()


class Thumbnails(nn.Module):
    """Makes thumbnails, and subtracts their running mean, so that what never moves is 0."""

    moments: Tensor  # [3, values of a thumbnail]

    def __init__(self, shape: tuple[int, ...], edges: bool) -> None:
        super().__init__()
        self.shrink, self.edges = Shrink(shape, THUMBNAIL_CELL), edges
        self.shape = self.shrink.shape
        self.register_buffer("moments", unit_moments(torch.Size(self.shape).numel()))

    def forward(self, image: Tensor) -> Tensor:
        """uint8 [N, H, W, C] -> [N, *shape]"""
        return self.standardised(self.raw(image))

    def raw(self, image: Tensor) -> Tensor:
        """[N, values] from 0 to 1, which `moments` describe."""
        picture, most = (outlines(image), FULL_EDGE) if self.edges else (image, 255)
        return self.shrink(picture).flatten(1) / most

    def standardised(self, raw: Tensor) -> Tensor:
        # One spread for all, so that a cell counts by how much happens in it.
        spread = (self.moments[1].mean() + LEAST_SPREAD**2).sqrt()
        return ((raw - self.moments[0]) / spread).unflatten(1, self.shape)
