"""From observations to an embedding."""

from collections.abc import Collection, Mapping
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dreamer.maths.distributions import one_hot
from dreamer.maths.transforms import deviation, standardised, symexp, symlog, unit_moments
from dreamer.models.history import History
from dreamer.models.images import IMAGE_ENCODERS, centred
from dreamer.models.keypoints import Keypoints
from dreamer.models.layers import MLP, Linear
from dreamer.models.thumbnails import Thumbnails
from dreamer.models.user_parts import build_user_encoders
from dreamer.settings.algorithm import ModelConfig
from dreamer.spaces import FAR, READ_KINDS, Kind, Spaces


class Encoder(nn.Module):
    moments: Tensor  # Of `vector`. They stay at mean 0 and variance 1 unless it is standardised.

    def __init__(self, config: ModelConfig, spaces: Spaces) -> None:
        super().__init__()
        self.classes, self.standardises = spaces.category_classes, config.vector.standardise
        # Infinity reads as 19 deviations out or, in the environment's own units, as 160,000.
        self._far = 3.0 if config.vector.standardise else 12.0
        self.register_buffer("moments", unit_moments(spaces.vector_size))
        self.own = build_user_encoders(config.encoders, spaces)
        # What the user's encoders leave to ours, as ranges of each target's last axis.
        self._left = {kind: _ranges(spaces, kind, config.encoders) for kind in READ_KINDS}
        width = {kind: sum(end - start for start, end in left) for kind, left in self._left.items()}
        self.vector = self.image = self.keypoints = self.history = None
        self._gate_gain, self._history_limit = config.vector.gate_gain, config.vector.history_limit
        self._present = width["vector"] + width["category"]  # The inputs before the history's.
        self._recalled: list[tuple[int, int]] = []  # The same ranges in the history, and actions.
        if (spans := config.rssm.history) and spaces.history_width:
            self.history, skip = History(spans, spaces), spaces.vector_size
            self._recalled = [
                *self._left["vector"],
                *((skip + start, skip + end) for start, end in self._left["category"]),
                (spaces.history_width - spaces.action_size, spaces.history_width),
            ]
        if inputs := self._present:
            past = len(spans) * sum(end - start for start, end in self._recalled)
            self.vector = _vector_encoder(config, inputs, past)
            if config.vector.gated:
                logits = config.vector.history_gate * (torch.arange(inputs + past) >= inputs)
                self.gate_logits = nn.Parameter(logits / self._gate_gain)
        self.gated = config.vector.gated and self.vector is not None
        network = config.image.network
        self._reads_thumbnails = network in ("sketch", "thumbnail")
        needed = self._reads_thumbnails or config.image.objective == "thumbnail"
        self.thumbnails = None
        if needed and spaces.image_channels:
            self.thumbnails = Thumbnails(spaces.image_shape, edges=network != "thumbnail")
        if width["image"]:
            shape = (*spaces.image_shape[:2], width["image"])
            self.image = IMAGE_ENCODERS[network](config, shape)
            if network == "sketch" and config.image.keypoints:
                self.keypoints = Keypoints(config, shape)
        parts: list[Any] = [self.vector, self.image, self.keypoints, *self.own]
        self.outputs = sum(part.outputs for part in parts if part is not None)

    def targets(self, observation: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Observations [N, ...] as the encoder reads them and the decoder predicts them."""
        targets = {}
        if "vector" in observation:
            vector = observation["vector"]
            scaled = symlog(standardised(vector, self.moments))
            far = (vector.abs() == FAR).float()
            targets["vector"] = torch.lerp(scaled, self._far * vector.sign(), far)
        if "category" in observation:
            indices = observation["category"].unbind(-1)
            pairs = zip(indices, self.classes, strict=True)
            targets["category"] = torch.cat([one_hot(index, n) for index, n in pairs], -1)
        if "image" in observation:
            targets["image"] = observation["image"].float() / 255
        return targets

    def gates(self) -> Tensor:
        """From 0 to 1, for each of the vector encoder's inputs."""
        return (self._gate_gain * self.gate_logits).sigmoid()

    def openings(self) -> Tensor:
        """Factors [1, inputs]: twice the gates, of which the history's have a joint limit.

        A cue needs a few of those. Hundreds would crowd the present out of the embedding.
        """
        gates = 2 * self.gates()[None]  # The kernels reduce only within a row.
        if self.history is None:
            return gates
        present, past = gates[:, : self._present], gates[:, self._present :]
        openness = past.sum(-1) / (present.sum(-1) / self._present)
        excess = (openness / self._history_limit).clamp(min=1)
        return torch.cat([present, past / excess[:, None]], -1)

    def raw_vector(self, target: Tensor) -> Tensor:
        """The inverse of `targets` for `vector`."""
        return symexp(target) * deviation(self.moments) + self.moments[0]

    def forward(self, observation: Mapping[str, Tensor]) -> Tensor:
        """[N, ...] per key -> [N, outputs]. A `thumbnail` of the image is used if there is one."""
        parts = [encoder(observation) for encoder in self.own]
        targets = self.targets({key: x for key, x in observation.items() if key != "image"})
        if self.vector is not None:
            read = [
                targets[kind][..., start:end]
                for kind in ("vector", "category")
                for start, end in self._left[kind]
            ]
            if self.history is not None:
                past = self.history(observation["history"])
                read += [past[..., start:end].flatten(-2) for start, end in self._recalled]
            joined = torch.cat(read, -1)
            parts.append(self.vector(joined * self.openings() if self.gated else joined))
        if self.image is not None:
            image = self.left_channels(observation["image"])
            if not self._reads_thumbnails or self.thumbnails is None:
                parts.append(self.image(centred(image)))
            elif "thumbnail" in observation:
                parts.append(self.image(self.left_channels(observation["thumbnail"])))
            else:
                parts.append(self.image(self.left_channels(self.thumbnails(observation["image"]))))
            if self.keypoints is not None:
                parts.append(self.keypoints(image).to(parts[-1].dtype))
        return torch.cat(parts, -1)

    def left_channels(self, image: Tensor) -> Tensor:
        """[..., C] -> those that no encoder of the user's has taken"""
        parts = [image[..., start:end] for start, end in self._left["image"]]
        return parts[0] if len(parts) == 1 else torch.cat(parts, -1)


def _vector_encoder(config: ModelConfig, inputs: int, past: int) -> MLP:
    """The weights on the `past` inputs start at 0, so that a task that needs none loses nothing."""
    layers = config.vector.encoder_layers
    network = MLP(config.layer, inputs if layers else inputs + past, config.vector.width, layers)
    if layers:
        network[0].weight = nn.Parameter(F.pad(cast(Linear, network[0]).weight.detach(), (0, past)))
    return network


def _ranges(spaces: Spaces, kind: Kind, taken: Collection[str]) -> list[tuple[int, int]]:
    """Where the keys of `kind` that are not `taken` lie in its target. Neighbours are joined."""
    ranges: list[tuple[int, int]] = []
    start = 0
    for field in spaces.observed(kind):
        end = start + (sum(field.classes) if kind == "category" else field.width)
        if field.name() not in taken:
            ranges.append((ranges.pop()[0] if ranges and ranges[-1][1] == start else start, end))
        start = end
    return ranges
