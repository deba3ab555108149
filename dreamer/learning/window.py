"""The trained rows of a batch. Time is the first axis throughout."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from dreamer.models.rssm import RSSM, State
from dreamer.records import OBSERVATION_KEYS
from dreamer.settings.algorithm import LearnerConfig

Gather = Callable[[Tensor], Tensor]  # Joins a tensor's first axis over all learners.


class Sequel(NamedTuple):
    """The real steps after each window, and the row that they reach."""

    reward: Tensor  # [N, B], of which the first `steps` count
    steps: Tensor  # [B]
    state: State  # [B, ...]
    is_terminal: Tensor  # [B]


class Window(NamedTuple):
    """The trained rows of a batch, [T, B, ...], and the state [B, ...] before them."""

    start: State
    observation: dict[str, Tensor]  # Flattened to [T * B, ...].
    last_action: Tensor
    reward: Tensor
    is_first: Tensor
    is_last: Tensor
    is_terminal: Tensor
    discount: Tensor | float = 1.0
    ending: Tensor | float = 0.0  # The value of a terminal state, in the unit of `reward`.
    sequel: Sequel | None = None
    magnitude: Tensor | None = None  # From `magnitude.excess`.


def read_window(rssm: RSSM, batch: Mapping[str, Tensor], config: LearnerConfig) -> Window:
    """Take the context from `batch` [B, config.window, ...] and align actions with arrivals."""
    skipped = config.window - config.length

    def trained(key: str) -> Tensor:
        return batch[key][:, skipped:].transpose(0, 1).contiguous()

    is_first, last_action = trained("is_first"), batch["action"][:, :-1].transpose(0, 1)
    # A restart cuts an episode without marking its last row.
    followed_by_reset = torch.cat([is_first[1:], torch.zeros_like(is_first[:1])])
    if config.context == "state":
        start = State(batch["h"][:, 0], rssm.latent.unpack(batch["z"][:, 0]))
    else:
        start = rssm.initial(is_first.shape[1])
    if config.context == "none":
        is_first = torch.cat([torch.ones_like(is_first[:1]), is_first[1:]])
        last_action = torch.cat([torch.zeros_like(last_action[:1]), last_action])
    sequel = None
    if "sequel_steps" in batch:
        reached = State(batch["sequel_h"], rssm.latent.unpack(batch["sequel_z"]))
        sequel = Sequel(
            batch["sequel_reward"].T, batch["sequel_steps"], reached, batch["sequel_is_terminal"]
        )
    return Window(
        start,
        {key: trained(key).flatten(0, 1) for key in (*OBSERVATION_KEYS, "history") if key in batch},
        last_action.contiguous(),
        trained("reward"),
        is_first,
        trained("is_last") | followed_by_reset,
        trained("is_terminal"),
        sequel=sequel,
    )
