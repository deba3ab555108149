"""From observations to an embedding, and from states back to observations."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from dreamer.maths.distributions import one_hot
from dreamer.maths.transforms import symexp, symlog
from dreamer.models.images import IMAGE_DECODERS, IMAGE_ENCODERS
from dreamer.models.layers import MLP, Linear
from dreamer.models.rssm import State
from dreamer.settings.config import ModelConfig
from dreamer.spaces import FAR, Spaces


def unit_moments(size: int) -> Tensor:
    """[3, size]: mean 0 and variance 1, from no batches."""
    return torch.stack([torch.zeros(size), torch.ones(size), torch.zeros(size)])


class Encoder(nn.Module):
    moments: Tensor  # Of `vector`. They stay at mean 0 and variance 1 unless it is standardised.

    def __init__(self, config: ModelConfig, spaces: Spaces) -> None:
        super().__init__()
        self.classes = spaces.category_classes
        # Infinity reads as 19 deviations out or, in the environment's own units, as 160,000.
        self._far = 3.0 if config.vector.standardise else 12.0
        self.register_buffer("moments", unit_moments(spaces.vector_size))
        self.vector = self.image = None
        self.outputs = 0
        if inputs := spaces.vector_size + sum(self.classes):
            self.vector = MLP(
                config.layer, inputs, config.vector.width, config.vector.encoder_layers
            )
            self.outputs += self.vector.outputs
        if spaces.image_channels:
            self.image = IMAGE_ENCODERS[config.image.network](config, spaces.image_channels)
            self.outputs += self.image.outputs

    def targets(self, observation: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Observations [N, ...] as the encoder reads them and the decoder predicts them."""
        targets = {}
        if "vector" in observation:
            vector = observation["vector"]
            scaled = symlog((vector - self.moments[0]) / self._spread())
            far = (vector.abs() == FAR).float()
            targets["vector"] = torch.lerp(scaled, self._far * vector.sign(), far)
        if "category" in observation:
            indices = observation["category"].unbind(-1)
            pairs = zip(indices, self.classes, strict=True)
            targets["category"] = torch.cat([one_hot(index, n) for index, n in pairs], -1)
        if "image" in observation:
            targets["image"] = observation["image"].float() / 255
        return targets

    def raw_vector(self, target: Tensor) -> Tensor:
        """The inverse of `targets` for `vector`."""
        return symexp(target) * self._spread() + self.moments[0]

    def forward(self, observation: Mapping[str, Tensor]) -> Tensor:
        """[N, ...] per key -> [N, outputs]"""
        targets, parts = self.targets(observation), []
        if self.vector is not None:
            flat = [targets[key] for key in ("vector", "category") if key in targets]
            parts.append(self.vector(torch.cat(flat, -1)))
        if self.image is not None:
            parts.append(self.image(targets["image"] - 0.5))
        return torch.cat(parts, -1)

    def _spread(self) -> Tensor:
        # The floor keeps the rounding noise of a constant from looking like a signal.
        return torch.maximum(self.moments[1].sqrt(), 1e-6 + 1e-5 * self.moments[0].abs())


class Decoder(nn.Module):
    def __init__(self, config: ModelConfig, spaces: Spaces, sizes: tuple[int, int]) -> None:
        super().__init__()
        style, vector = config.layer, config.vector
        self.classes = spaces.category_classes
        self.trunk = self.image = None
        # A map per key, as published: adaptive clipping acts on each tensor apart.
        self.vector, self.category = nn.ModuleList(), nn.ModuleList()
        if spaces.vector_size or self.classes:
            self.trunk = MLP(style, sum(sizes), vector.width, vector.decoder_layers)
            for field in spaces.observed("vector"):
                self.vector.append(Linear(style, self.trunk.outputs, field.size))
            for field in spaces.observed("category"):
                self.category.append(Linear(style, self.trunk.outputs, sum(field.classes)))
        if spaces.image_channels:
            self.image = IMAGE_DECODERS[config.image.network](config, spaces.image_channels, sizes)

    def forward(self, state: State) -> dict[str, Tensor]:
        """Predictions [N, ...] of `Encoder.targets`; logits for `category`."""
        predictions = {}
        if self.trunk is not None:
            hidden = self.trunk(state.features())
            for key, maps in (("vector", self.vector), ("category", self.category)):
                if len(maps):
                    predictions[key] = torch.cat([linear(hidden) for linear in maps], -1).float()
        if self.image is not None:
            predictions["image"] = self.image(state)
        return predictions

    def losses(self, state: State, targets: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """[N] per key, summed over its elements."""
        losses = {}
        for key, prediction in self(state).items():
            if key == "category":
                log_probs = [part.log_softmax(-1) for part in prediction.split(self.classes, -1)]
                losses[key] = -(torch.cat(log_probs, -1) * targets[key]).sum(-1)
            else:
                losses[key] = (prediction - targets[key]).square().flatten(1).sum(-1)
        return losses
