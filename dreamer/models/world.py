"""The world model: observations become latent states, and states predict what comes next."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor, nn

from dreamer.maths.reward_scale import RewardScale
from dreamer.models.decoder import Decoder
from dreamer.models.encoder import Encoder
from dreamer.models.heads import ContinuationHead, make_head
from dreamer.models.rssm import RSSM, State
from dreamer.settings.algorithm import ModelConfig
from dreamer.spaces import READ_KINDS, Spaces


class Belief(NamedTuple):
    """All that acting carries from step to step."""

    h: Tensor
    z: Tensor
    history: Tensor  # [..., 0] where there is none

    @property
    def state(self) -> State:
        return State(self.h, self.z)


class StateEstimator(nn.Module):
    """The part of the world model that acting needs: it tracks the state of an episode."""

    def __init__(self, config: ModelConfig, spaces: Spaces) -> None:
        super().__init__()
        self.encoder = Encoder(config, spaces)
        self.rssm = RSSM(config.layer, config.rssm, spaces.action_size, self.encoder.outputs)
        self.sizes = (*self.rssm.sizes, len(config.rssm.history) * spaces.history_width)

    def initial(self, batch_size: int) -> Belief:
        """That before an episode's first observation."""
        h, z = self.rssm.initial(batch_size)
        return Belief(h, z, h.new_zeros(batch_size, self.sizes[2]))

    def observe(
        self,
        belief: Belief,
        last_action: Tensor,
        observation: Mapping[str, Tensor],
        is_first: Tensor,
        noise: Tensor,
    ) -> Belief:
        """The belief after `last_action` [N, A] has led to `observation` [N, ...].

        Rows where `is_first` [N] start an episode. Zero `noise` [N, Z] gives the likeliest state.
        """
        history = belief.history
        if self.encoder.history is not None:
            history = self.encoder.history.advance(history, last_action, observation, is_first)
        embedding = self.encoder({**observation, "history": history})
        state, _ = self.rssm.observe(belief.state, last_action, embedding, is_first, noise)
        return Belief(state.h, state.z, history)


class WorldModel(StateEstimator):
    """Dreamer's world model (Hafner et al., 2020, "Dream to Control")."""

    reward_scale: Tensor  # A `RewardScale`, stacked.

    def __init__(self, config: ModelConfig, spaces: Spaces) -> None:
        super().__init__(config, spaces)
        # h has seen the last state and action, and not what chance made of them. A head that reads
        # it alone learns the true odds, which a Gaussian prior over z could only approximate.
        self.outcomes_from_h = config.outcomes_from == "h"
        inputs = self.rssm.sizes[0] if self.outcomes_from_h else self.rssm.feature_size
        self.decoder = Decoder(config, spaces, self.rssm.sizes)
        self.reward_head = make_head(config.layer, config.reward, inputs)
        self.continuation_head = self.final_reward_head = self.observed_reward_head = None
        if self.outcomes_from_h:  # It only teaches the state what rewards depend on.
            features = self.rssm.feature_size
            self.observed_reward_head = make_head(config.layer, config.reward, features)
        if config.continuation.enabled:
            self.continuation_head = ContinuationHead(config.layer, config.continuation, inputs)
        if config.continuation.enabled and self.outcomes_from_h:
            # Were a prize predicted apart from the ending that it comes with, the actor would
            # linger where the one seems likelier than the other.
            small = replace(config.reward, layers=1, width=config.continuation.width, tail=None)
            self.final_reward_head = make_head(config.layer, small, inputs)
        self.register_buffer("reward_scale", (torch.arange(4) == 1).float())  # A unit of 1.

    def cause(self, state: State) -> Tensor:
        """[N, ...]: what the reward and continuation heads read."""
        return state.h if self.outcomes_from_h else state.features()

    def imagine(self, state: State, action: Tensor, noise: Tensor) -> State:
        """The state that `action` [N, A] leads to. Zero `noise` [N, Z] gives the likeliest."""
        return self.rssm.imagine(state, action, noise)

    def reward(self, state: State) -> Tensor:
        """[N]: the reward for arriving at `state`, in the environment's units."""
        scale = RewardScale(*self.reward_scale)
        return scale.centre + scale.unit * self.scaled_reward(state, self.continuation(state, 1))

    def scaled_reward(self, state: State, continuation: Tensor) -> Tensor:
        """[N]: the same in the heads' unit, given the chance [N] that the episode goes on."""
        cause = self.cause(state)
        reward = self.reward_head.mean(self.reward_head(cause))
        if (final := self.final_reward_head) is None:
            return reward
        return torch.lerp(final.mean(final(cause)), reward, continuation)

    def continuation(self, state: State, discount: float) -> Tensor:
        """[N]: the chance that the episode goes on, times the `discount` it was trained with."""
        if self.continuation_head is None:
            return torch.full_like(state.h[:, 0], discount)
        logit = self.continuation_head(self.cause(state))
        return self.continuation_head.discounted(logit, discount)

    def decode(self, state: State, kinds: Collection[str] = READ_KINDS) -> dict[str, Tensor]:
        """The observation [N, ...] at `state`.

        `vector` is in the environment's units, `image` near [0, 1], and `category` has the
        probabilities of each entry's classes, side by side.
        """
        observation = self.decoder(state, kinds)
        if "vector" in observation:
            observation["vector"] = self.encoder.raw_vector(observation["vector"])
        if "category" in observation:
            logits = observation["category"].split(self.decoder.classes, -1)
            observation["category"] = torch.cat([part.softmax(-1) for part in logits], -1)
        return observation
