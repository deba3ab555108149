"""Recurrent cells: (h [N, D], z [N, Z], action [N, A]) -> the next h, in float32."""

import torch
from torch import Tensor, nn

from dreamer.models.layers import MLP, Activation, BlockLinear, Linear, RMSNorm
from dreamer.settings.algorithm import GROUPS, LayerConfig, RSSMConfig


def gated_update(h: Tensor, parts: Tensor) -> Tensor:
    """`parts` holds reset, candidate and update along its last axis, each the size of h's."""
    reset, candidate, update = parts.float().chunk(3, -1)
    return torch.lerp(h, torch.tanh(reset.sigmoid() * candidate), torch.sigmoid(update - 1))


class NormedCell(nn.Module):
    """A GRU with one normalised matrix product."""

    def __init__(self, style: LayerConfig, config: RSSMConfig, latent: int, action: int) -> None:
        super().__init__()
        self.input = MLP(style, latent + action, config.width)
        self.gates = Linear(style, config.width + config.recurrent, 3 * config.recurrent)
        self.norm = RMSNorm(3 * config.recurrent)

    def forward(self, h: Tensor, z: Tensor, action: Tensor) -> Tensor:
        x = self.input(torch.cat([z, action], -1))
        return gated_update(h, self.norm(self.gates(torch.cat([x, h.to(x.dtype)], -1))))


class BlockCell(nn.Module):
    """DreamerV3's GRU, whose recurrent weights are block-diagonal."""

    def __init__(self, style: LayerConfig, config: RSSMConfig, latent: int, action: int) -> None:
        super().__init__()
        size, width = config.recurrent, config.width
        self.from_h = MLP(style, size, width)
        self.from_z = MLP(style, latent, width)
        self.from_action = MLP(style, action, width)
        self.hidden = BlockLinear(style, size, size, shared=3 * width)
        self.activation = Activation(style, size)
        self.gates = BlockLinear(style, size, 3 * size)

    def forward(self, h: Tensor, z: Tensor, action: Tensor) -> Tensor:
        x = torch.cat([self.from_h(h), self.from_z(z), self.from_action(action)], -1)
        parts = self.gates(self.activation(self.hidden(h, x)))
        return gated_update(h.unflatten(1, (GROUPS, -1)), parts.unflatten(1, (GROUPS, -1))).flatten(
            1
        )


class GRUCell(nn.Module):
    """One layer into a standard GRU with orthogonal recurrent weights."""

    def __init__(self, style: LayerConfig, config: RSSMConfig, latent: int, action: int) -> None:
        super().__init__()
        self.input = MLP(style, latent + action, config.width)
        self.from_input = Linear(style, config.width, 3 * config.recurrent)
        self.from_h = Linear(style, config.recurrent, 3 * config.recurrent)
        nn.init.orthogonal_(self.from_h.weight)

    def forward(self, h: Tensor, z: Tensor, action: Tensor) -> Tensor:
        x = self.input(torch.cat([z, action], -1))
        reset_x, keep_x, candidate_x = self.from_input(x).float().chunk(3, -1)
        reset_h, keep_h, candidate_h = self.from_h(h).float().chunk(3, -1)
        candidate = torch.tanh(candidate_x + torch.sigmoid(reset_x + reset_h) * candidate_h)
        return torch.lerp(candidate, h, torch.sigmoid(keep_x + keep_h))


CELLS = {"normed": NormedCell, "block": BlockCell, "gru": GRUCell}
