"""Acting in a batch of environments, carrying the state from step to step."""

from collections.abc import Mapping
from typing import Literal

import torch
from torch import Tensor

from dreamer.models.agent import Controller

# `explore` collects; `mode`, `sample` and `likeliest` evaluate; the last two ignore observations.
Behaviour = Literal["explore", "mode", "sample", "likeliest", "random", "constant"]

LIKELIEST_OF = 100


class Acting:
    def __init__(self, controller: Controller, batch_size: int, seed: int) -> None:
        self.controller = controller
        self.state = controller.rssm.initial(batch_size)
        self.device = self.state.h.device
        self._action = self.state.h.new_zeros(batch_size, controller.actor.size)
        self._generator = torch.Generator(self.device).manual_seed(seed)

    @torch.inference_mode()
    def __call__(
        self, observation: Mapping[str, Tensor], is_first: Tensor, behaviour: Behaviour
    ) -> Tensor:
        """Observations [N, ...] and reset flags [N] -> actions [N, A]. Updates `state`."""
        encoder, rssm, actor = self.controller.encoder, self.controller.rssm, self.controller.actor
        batch, generator = (len(is_first),), self._generator
        if behaviour in ("mode", "constant"):
            action_noise = torch.zeros_like(self._action)
        else:
            action_noise = actor.noise(batch, generator)
        if behaviour in ("random", "constant"):
            self._action = actor.blind(action_noise)
            return self._action

        noise = (
            torch.zeros_like(self.state.z)
            if behaviour == "mode"
            else rssm.latent.noise(batch, generator)
        )
        embedding = encoder({key: value.to(self.device) for key, value in observation.items()})
        self.state, _ = rssm.observe(
            self.state, self._action, embedding, is_first.to(self.device), noise
        )
        features = self.state.features()
        if behaviour == "likeliest":
            self._action = self._likeliest(features)
        else:
            self._action = actor.sample(features, action_noise)
        if behaviour == "explore":
            self._action = actor.explore(self._action, generator)
        return self._action

    def _likeliest(self, features: Tensor) -> Tensor:
        actor = self.controller.actor
        noise = actor.noise((LIKELIEST_OF, len(features)), self._generator)
        candidates = actor(features, noise)
        best = candidates.log_prob.argmax(0)
        return candidates.action[best, torch.arange(len(features), device=self.device)]
