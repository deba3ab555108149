"""What is small in an image: a spatial soft-argmax (Finn et al., 2016) at full resolution."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dreamer.maths.transforms import in_float32
from dreamer.models.images import PATCH, Shape
from dreamer.models.layers import forbid_tracing, initial_weight
from dreamer.settings.algorithm import ModelConfig


class Keypoints(nn.Module):
    """For each of some learnt filters: where the image fits it best, and how well.

    A patch's responses are normalised together, so a speck counts as much as a large bright thing.
    """

    background: Tensor  # [H, W, C]: the running mean of the images
    places: Tensor  # [3, patches]: 1, the row and the column

    def __init__(self, config: ModelConfig, shape: Shape) -> None:
        super().__init__()
        count, values = config.image.keypoints, PATCH**2 * shape[2]
        self.sharpness, self.faint = config.image.sharpness, config.image.faint
        self.filters = initial_weight(config.layer, (count, values), values, count)
        self.outputs = 3 * count
        self.register_buffer("background", torch.zeros(shape))
        rows, columns = (torch.linspace(-1, 1, side // PATCH) * 3**0.5 for side in shape[:2])
        places = F.pad(torch.cartesian_prod(rows, columns), (1, 0), value=1).T
        self.register_buffer("places", places / places.shape[1], persistent=False)

    def forward(self, image: Tensor) -> Tensor:
        """uint8 [N, H, W, C] -> [N, outputs]: strengths, rows and columns"""
        forbid_tracing(image)
        # Half precision could not hold the exponentials.
        with in_float32(image):
            change = image.to(self.background.dtype, copy=True).sub_(self.background)
            filters = self.filters.unflatten(1, (PATCH, PATCH, -1)).permute(0, 3, 1, 2)
            fits = F.conv2d(change.permute(0, 3, 1, 2), filters, stride=PATCH).flatten(2).mT
            gain = torch.full_like(self.filters[:, 0], self.sharpness)
            # Normalised, they are too small to overflow, so a softmax would only add passes.
            sums = self.places @ F.layer_norm(fits, gain.shape, gain, eps=self.faint**2).exp()
            total = sums[:, :1]
            return torch.cat([total.log() / self.sharpness - 1, sums[:, 1:] / total], 1).flatten(1)
