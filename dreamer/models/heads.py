"""Heads that predict one number from features [..., F]."""

import torch.nn.functional as F
from torch import Tensor, nn

from dreamer.maths.distributions import IndependentNormal, fixed_scale
from dreamer.maths.twohot import BINS, make_bins, twohot_loss, twohot_mean
from dreamer.models.layers import MLP, Linear
from dreamer.settings.algorithm import ContinuationConfig, HeadConfig, LayerConfig


def _network(
    style: LayerConfig,
    config: HeadConfig | ContinuationConfig,
    inputs: int,
    outputs: int,
    scale: float,
) -> tuple[MLP, Linear]:
    trunk = MLP(style, inputs, config.width, config.layers)
    return trunk, Linear(style, trunk.outputs, outputs, scale)


class GaussianHead(nn.Sequential):
    """Squared error, in multiples of `config.unit`."""

    def __init__(self, style: LayerConfig, config: HeadConfig, inputs: int) -> None:
        super().__init__(*_network(style, config, inputs, 1, config.init_scale))
        self.unit = config.unit

    def mean(self, output: Tensor) -> Tensor:
        return output.float().squeeze(-1) * self.unit

    def loss(self, output: Tensor, target: Tensor) -> Tensor:
        prediction = IndependentNormal(self.mean(output)[..., None], fixed_scale(self.unit))
        return prediction.squared_distance(target.detach()[..., None])


class TwoHotHead(nn.Sequential):
    bins: Tensor

    def __init__(self, style: LayerConfig, config: HeadConfig, inputs: int) -> None:
        super().__init__(*_network(style, config, inputs, BINS, config.init_scale))
        self.register_buffer("bins", make_bins(), persistent=False)

    def mean(self, output: Tensor) -> Tensor:
        return twohot_mean(output, self.bins)

    def loss(self, output: Tensor, target: Tensor) -> Tensor:
        return twohot_loss(output, target.detach(), self.bins)


class ContinuationHead(nn.Sequential):
    """The probability that an episode goes on."""

    def __init__(self, style: LayerConfig, config: ContinuationConfig, inputs: int) -> None:
        super().__init__(*_network(style, config, inputs, 1, 1.0))
        self.includes_discount = config.includes_discount

    def discounted(self, output: Tensor, discount: float) -> Tensor:
        probability = output.float().squeeze(-1).sigmoid()
        return probability if self.includes_discount else discount * probability

    def loss(self, output: Tensor, is_terminal: Tensor, discount: float) -> Tensor:
        label = (~is_terminal).float() * (discount if self.includes_discount else 1.0)
        logit = output.float().squeeze(-1)
        return F.binary_cross_entropy_with_logits(logit, label, reduction="none")


ScalarHead = GaussianHead | TwoHotHead


def make_head(style: LayerConfig, config: HeadConfig, inputs: int) -> ScalarHead:
    return (TwoHotHead if config.output == "twohot" else GaussianHead)(style, config, inputs)
