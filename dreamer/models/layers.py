"""Building blocks. All keep features, or channels, on the last axis."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dreamer.settings.algorithm import GROUPS, LayerConfig

NORM_EPSILON = 1e-4
TRUNCATION_GAIN = 1.1368  # Restores the variance that truncating at two deviations removes.


def forbid_tracing(argument: Tensor) -> None:
    """Call before code that a trace must neither record nor run."""
    argument.is_floating_point()  # The kernels' tracer has no rule for it.


def initial_weight(
    style: LayerConfig, shape: tuple[int, ...], fan_in: int, fan_out: int, scale: float = 1.0
) -> nn.Parameter:
    uniform = torch.empty(shape).uniform_(-1, 1)
    if style.init == "glorot":
        return nn.Parameter(uniform * math.sqrt(6 / (fan_in + fan_out)) * scale)
    truncated = math.sqrt(2) * torch.erfinv(uniform * math.erf(math.sqrt(2)))
    return nn.Parameter(truncated * TRUNCATION_GAIN / math.sqrt(fan_in) * scale)


class Linear(nn.Module):
    def __init__(self, style: LayerConfig, inputs: int, outputs: int, scale: float = 1.0) -> None:
        super().__init__()
        self.weight = initial_weight(style, (outputs, inputs), inputs, outputs, scale)
        self.bias = nn.Parameter(torch.zeros(outputs))

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight, self.bias)


class BlockLinear(nn.Module):
    """Output group k reads input group k, and all of an optional `shared` input."""

    def __init__(self, style: LayerConfig, inputs: int, outputs: int, shared: int = 0) -> None:
        super().__init__()
        # (input, group, output) makes the shared rows one dense matrix, so that the shared input
        # need not be repeated for each group.
        shape = (inputs // GROUPS + shared, GROUPS, outputs // GROUPS)
        self.weight = initial_weight(style, shape, inputs + GROUPS * shared, outputs)
        self.bias = nn.Parameter(torch.zeros(outputs))

    def forward(self, x: Tensor, shared: Tensor | None = None) -> Tensor:
        """[N, inputs], [N, shared] -> [N, outputs]"""
        y = self.product(self.weight, x, shared)
        return y + self.bias.to(y.dtype)

    @staticmethod
    def product(weight: Tensor, x: Tensor, shared: Tensor | None = None) -> Tensor:
        grouped, own = x.unflatten(1, (GROUPS, -1)).transpose(0, 1), x.shape[1] // GROUPS
        y = torch.bmm(grouped, weight[:own].transpose(0, 1)).transpose(0, 1).flatten(1)
        return y if shared is None else y + shared @ weight[own:].flatten(1)


class Conv(nn.Module):
    """[N, H, W, C] in and out. The permutes are views of channels-last memory, never copies."""

    def __init__(
        self,
        style: LayerConfig,
        inputs: int,
        outputs: int,
        kernel: int,
        stride: int = 1,
        padding: int = 0,
        transposed: bool = False,
    ) -> None:
        super().__init__()
        self.stride, self.padding, self.transposed = stride, padding, transposed
        first, second = (inputs, outputs) if transposed else (outputs, inputs)
        self.weight = initial_weight(
            style, (first, kernel, kernel, second), inputs * kernel**2, outputs * kernel**2
        )
        self.bias = nn.Parameter(torch.zeros(outputs))

    def forward(self, x: Tensor) -> Tensor:
        convolve = F.conv_transpose2d if self.transposed else F.conv2d
        x, weight = x.permute(0, 3, 1, 2), self.weight.permute(0, 3, 1, 2)
        return convolve(x, weight, self.bias, self.stride, self.padding).permute(0, 2, 3, 1)


class RMSNorm(nn.Module):
    """A gain and no shift, with statistics in float32."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.gain = nn.Parameter(torch.ones(width))

    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x.float(), self.gain.shape, self.gain, NORM_EPSILON).to(x.dtype)


class Activation(nn.Module):
    """The style's normalisation, if it has one, then its non-linearity."""

    def __init__(self, style: LayerConfig, width: int) -> None:
        super().__init__()
        self.norm = RMSNorm(width) if style.norm else None
        self.function = F.silu if style.activation == "silu" else F.elu

    def forward(self, x: Tensor) -> Tensor:
        return self.function(x if self.norm is None else self.norm(x))


class MLP(nn.Sequential):
    """`layers` times a linear map and an `Activation`."""

    def __init__(self, style: LayerConfig, inputs: int, width: int, layers: int = 1) -> None:
        super().__init__()
        for _ in range(layers):
            self.extend([Linear(style, inputs, width), Activation(style, width)])
            inputs = width
        self.outputs = inputs
