"""Heads that predict one number from features [..., F]."""

from functools import partial

import torch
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


class HeavyTailedHead(nn.Sequential):
    """Two-hot regression over a few bins, which are even near 0 and widen exponentially.

    Its mean is unbiased, and a rare large target pulls no harder than any other. A small error in
    a far bin's chance would swamp that mean, and a network soon memorises the few rows that fall
    there. So beyond `config.tail`, a logit is mostly a base rate, which the state moves slowly.
    """

    bins: Tensor
    widths: Tensor
    prior: Tensor
    least_trust: Tensor
    trust: Tensor  # [bins]: the network's share in each logit

    def __init__(self, style: LayerConfig, config: HeadConfig, inputs: int) -> None:
        super().__init__(*_network(style, config, inputs, config.bins, config.init_scale))
        grid = torch.linspace(-config.reach, config.reach, config.bins)
        constant = partial(self.register_buffer, persistent=False)
        constant("bins", config.unit * grid.sinh())
        constant("widths", self.bins.diff())
        constant("prior", -2 * grid.abs())  # Even chances would let the far bins rule the mean.
        self.tail, self.tail_gain = config.tail, config.tail_gain
        if config.tail:
            constant("least_trust", (1 + (grid.sinh() / config.tail).square()).rsqrt())
            self.register_buffer("trust", self.least_trust.clone())
            self.base_rate = nn.Parameter(torch.zeros(config.bins))

    def mean(self, output: Tensor) -> Tensor:
        return (self._logits(output).softmax(-1) * self.bins).sum(-1)

    def loss(self, output: Tensor, target: Tensor) -> Tensor:
        beyond = ((target.detach()[..., None] - self.bins[:-1]) / self.widths).clamp(0, 1)
        shares = [1 - beyond[..., :1], beyond[..., :-1] - beyond[..., 1:], beyond[..., -1:]]
        return -(self._logits(output).log_softmax(-1) * torch.cat(shares, -1)).sum(-1)

    def _logits(self, output: Tensor) -> Tensor:
        own = output.float() + self.prior
        if not self.tail:
            return own
        base_rate = self.prior + self.tail_gain * self.base_rate
        return torch.lerp(base_rate, own.log_softmax(-1), self.trust)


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


ScalarHead = GaussianHead | TwoHotHead | HeavyTailedHead
HEADS: dict[str, type[ScalarHead]] = {
    "gaussian": GaussianHead,
    "twohot": TwoHotHead,
    "heavy_tailed": HeavyTailedHead,
}


def make_head(style: LayerConfig, config: HeadConfig, inputs: int) -> ScalarHead:
    return HEADS[config.output](style, config, inputs)
