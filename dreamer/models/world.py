"""The world model: observations become latent states, and states predict what comes next."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from dreamer.maths.transforms import unit_moments
from dreamer.models.decoder import Decoder
from dreamer.models.encoder import Encoder
from dreamer.models.heads import ContinuationHead, make_head
from dreamer.models.rssm import RSSM, State
from dreamer.settings.algorithm import ModelConfig
from dreamer.spaces import Spaces


class StateEstimator(nn.Module):
    """The part of the world model that acting needs: it tracks the state of an episode."""

    def __init__(self, config: ModelConfig, spaces: Spaces) -> None:
        super().__init__()
        self.encoder = Encoder(config, spaces)
        self.rssm = RSSM(config.layer, config.rssm, spaces.action_size, self.encoder.outputs)

    def initial(self, batch_size: int) -> State:
        """The state before an episode's first observation."""
        return self.rssm.initial(batch_size)

    def observe(
        self,
        state: State,
        last_action: Tensor,
        observation: Mapping[str, Tensor],
        is_first: Tensor,
        noise: Tensor,
    ) -> State:
        """The state after `last_action` [N, A] has led to `observation` [N, ...].

        Rows where `is_first` [N] start an episode. Zero `noise` [N, Z] gives the likeliest state.
        """
        return self.rssm.observe(state, last_action, self.encoder(observation), is_first, noise)[0]


class WorldModel(StateEstimator):
    """Dreamer's world model (Hafner et al., 2020, "Dream to Control")."""

    reward_moments: Tensor  # [3, 1]. They stay at mean 0 and variance 1 unless rewards are scaled.

    def __init__(self, config: ModelConfig, spaces: Spaces) -> None:
        super().__init__(config, spaces)
        style, features = config.layer, self.rssm.feature_size
        self.decoder = Decoder(config, spaces, self.rssm.sizes)
        self.reward_head = make_head(style, config.reward, features)
        self.continuation_head = None
        if config.continuation.enabled:
            self.continuation_head = ContinuationHead(style, config.continuation, features)
        self.register_buffer("reward_moments", unit_moments(1))

    def imagine(self, state: State, action: Tensor, noise: Tensor) -> State:
        """The state that `action` [N, A] leads to. Zero `noise` [N, Z] gives the likeliest."""
        return self.rssm.imagine(state, action, noise)

    def reward(self, state: State) -> Tensor:
        """[N]: the reward for arriving at `state`, in the environment's units."""
        scaled = self.reward_head.mean(self.reward_head(state.features()))
        return scaled * reward_unit(self.reward_moments)

    def continuation(self, state: State, discount: float) -> Tensor:
        """[N]: the chance that the episode goes on, times the `discount` it was trained with."""
        if self.continuation_head is None:
            return torch.full_like(state.h[:, 0], discount)
        logit = self.continuation_head(state.features())
        return self.continuation_head.discounted(logit, discount)

    def decode(self, state: State) -> dict[str, Tensor]:
        """The observation [N, ...] at `state`.

        `vector` is in the environment's units, `image` near [0, 1], and `category` has the
        probabilities of each entry's classes, side by side.
        """
        observation = self.decoder(state)
        if "vector" in observation:
            observation["vector"] = self.encoder.raw_vector(observation["vector"])
        if "category" in observation:
            logits = observation["category"].split(self.decoder.classes, -1)
            observation["category"] = torch.cat([part.softmax(-1) for part in logits], -1)
        return observation


def reward_unit(moments: Tensor) -> Tensor:
    """The root mean square of rewards, which the heads count in; 1 if they are not scaled."""
    return (moments[1, 0] + moments[0, 0] ** 2).sqrt().clamp(min=1e-8)
