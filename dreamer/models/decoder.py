"""From states back to observations."""

from collections.abc import Collection, Mapping

import torch
from torch import Tensor, nn

from dreamer.models.images import IMAGE_DECODERS
from dreamer.models.layers import MLP, Linear
from dreamer.models.rssm import State
from dreamer.settings.algorithm import ModelConfig
from dreamer.spaces import READ_KINDS, Spaces


class Decoder(nn.Module):
    correlations: Tensor  # [1 + A, D]: of each vector value with its last one, and with the action
    emphasis: Tensor  # [D]: the weight of each in the loss

    def __init__(self, config: ModelConfig, spaces: Spaces, sizes: tuple[int, int]) -> None:
        super().__init__()
        style, vector = config.layer, config.vector
        self.classes = spaces.category_classes
        self.kinds = [kind for kind in READ_KINDS if spaces.observed(kind)]
        self.trunk = self.image = None
        # A map per key, as published: adaptive clipping acts on each tensor apart.
        self.vector, self.category = nn.ModuleList(), nn.ModuleList()
        if spaces.vector_size or self.classes:
            self.trunk = MLP(style, sum(sizes), vector.width, vector.decoder_layers)
            for field in spaces.observed("vector"):
                self.vector.append(Linear(style, self.trunk.outputs, field.size))
            for field in spaces.observed("category"):
                self.category.append(Linear(style, self.trunk.outputs, sum(field.classes)))
        self.history = nn.ModuleList()
        if self.trunk is not None and (spans := config.rssm.history):
            self.history.append(
                Linear(style, self.trunk.outputs, len(spans) * spaces.history_width)
            )
        self.noise_limit = vector.noise_limit if spaces.vector_size else None
        if self.noise_limit:
            self.register_buffer(
                "correlations", torch.zeros(1 + spaces.action_size, spaces.vector_size)
            )
            self.register_buffer("emphasis", torch.ones(spaces.vector_size))
        if spaces.image_channels:
            self.image = IMAGE_DECODERS[config.image.network](config, spaces.image_shape, sizes)

    def forward(self, state: State, kinds: Collection[str] = READ_KINDS) -> dict[str, Tensor]:
        """Predictions [N, ...] of `Encoder.targets`; logits for `category`."""
        predictions = {}
        if self.trunk is not None and ("vector" in kinds or "category" in kinds):
            hidden = self.trunk(state.features())
            for key, maps in (
                ("vector", self.vector),
                ("category", self.category),
                ("history", self.history),
            ):
                if len(maps) and key in kinds:
                    predictions[key] = torch.cat([linear(hidden) for linear in maps], -1).float()
        if self.image is not None and "image" in kinds:
            predictions["image"] = self.image(state)
        return predictions

    def losses(self, state: State, targets: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """[N]: summed over the elements of `vector` and `category`, averaged over `history`'s."""
        losses = {}
        for key, prediction in self(state, tuple(targets)).items():
            if key == "category":
                log_probs = [part.log_softmax(-1) for part in prediction.split(self.classes, -1)]
                losses[key] = -(torch.cat(log_probs, -1) * targets[key]).sum(-1)
            elif key == "history":
                losses[key] = (prediction - targets[key]).square().sum(-1) / prediction.shape[-1]
            else:
                errors = (prediction - targets[key]).square()
                losses[key] = (errors * self.emphasis if self.noise_limit else errors).sum(-1)
        return losses
