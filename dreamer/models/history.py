"""Moving averages of all that an episode has shown and done, which the encoder reads.

Gradients reach back only through a short window, so nothing teaches h to keep an older cue. These
keep it by construction. They hold nothing that is learnt, so replay's copies never go stale.
"""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from dreamer.maths.distributions import one_hot
from dreamer.maths.transforms import standardised, symlog, unit_moments
from dreamer.spaces import Spaces


class History(nn.Module):
    """For each span: averages of the vector, of the categories' one-hots, and of the action."""

    moments: Tensor

    def __init__(self, spans: list[int], spaces: Spaces) -> None:
        super().__init__()
        self.spans, self.classes = spans, spaces.category_classes
        self.register_buffer("moments", unit_moments(len(spans) * spaces.history_width))

    def advance(
        self,
        history: Tensor,
        last_action: Tensor,
        observation: Mapping[str, Tensor],
        is_first: Tensor,
    ) -> Tensor:
        """[N, spans * width], after one more row. An episode's first row replaces all of it."""
        # Squashed, so that one freak reading does not fill the rest of its episode.
        parts = [symlog(observation["vector"])] if "vector" in observation else []
        if self.classes:
            parts += map(one_hot, observation["category"].unbind(-1), self.classes)
        row = torch.cat([*parts, last_action.masked_fill(is_first[:, None], 0)], -1)
        averages = zip(history.chunk(len(self.spans), -1), self.spans, strict=True)
        # Written so that a first row gives exactly `row`.
        kept = [(old - row) * (1 - 1 / span) for old, span in averages]
        return torch.cat([row + x.masked_fill(is_first[:, None], 0) for x in kept], -1)

    def forward(self, history: Tensor) -> Tensor:
        """[N, spans, width], as the encoder reads it."""
        return symlog(standardised(history, self.moments)).unflatten(-1, (len(self.spans), -1))
