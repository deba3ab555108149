"""Planning for a reward that the run never had: sampled plans, scored by the user's function.

The actor and the critic know another task, so they take no part. The search starts from the last
step's plan, as in predictive sampling (Howell et al., 2022), with smooth noise of many sizes.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from dreamer.collection.acting import Acting, Behaviour
from dreamer.deciding.budget import Budget
from dreamer.deciding.futures import chance_to_go_on, joined, reading
from dreamer.deciding.novelty import Novelty
from dreamer.envs.reward_function import RewardFunction, as_decoded
from dreamer.learning.agent import Agent
from dreamer.maths.distributions import one_hot
from dreamer.models.actor import ILLEGAL, THOUGHT_ILLEGAL
from dreamer.models.controller import Controller
from dreamer.models.rssm import State
from dreamer.records import numpy_views
from dreamer.settings.config import Config
from dreamer.spaces import Spaces

STEPS, CANDIDATES, ELITES = 12, 48, 4
ROUNDS, FIRST_ROUNDS = 2, 5  # An episode's first step has no plan to start from.
KNOTS = 4  # Of a candidate's noise.
LEAST_NOISE, MOST_NOISE = 0.05, 1.5  # Where the bounds are ±1.
CHOICE_NOISE = 3  # Times as much, as a choice changes only if the noise is over 1.
CHECKED = [0, 1, 3, 7, 11]  # The steps whose novelty is looked up.
IGNORANCE = 3.0  # For each unit of novelty over 1, in deviations of the candidates' returns.


class Shooting(Acting):
    def __init__(
        self,
        controller: Controller,
        batch_size: int,
        seed: int,
        *,
        agent: Agent,
        config: Config,
        spaces: Spaces,
        reward: Callable[..., Any],
        novelty: Novelty | None,
    ) -> None:
        super().__init__(controller, batch_size, seed)
        self._agent, self._spaces, self._novelty = agent, spaces, novelty
        self._reward = RewardFunction(reward, spaces, "The reward function")
        self._discount = config.learner.discount
        self._budget = None
        if agent.constraint is not None:
            self._budget = Budget(agent.world, agent.constraint, config.constraint, batch_size)
        self._plan = torch.zeros(STEPS, batch_size, agent.actor.size)
        self._steps = torch.zeros(batch_size, dtype=torch.int64)

    @torch.inference_mode()
    def __call__(
        self, observation: Mapping[str, Tensor], is_first: Tensor, behaviour: Behaviour
    ) -> Tensor:
        world, belief = self._agent.world, self.belief
        still = torch.zeros_like(belief.z)
        belief = world.observe(belief, self._action, observation, is_first, still)
        plan = torch.cat([self._plan[1:], self._plan[-1:]]) * ~is_first[:, None]
        steps = (self._steps + 1) * ~is_first
        if self._budget:
            self._budget.arrive(belief.state, steps)
        for i, first in enumerate(is_first.tolist()):
            seen = {key: x[i : i + 1] for key, x in observation.items()}
            state = State(belief.h[i : i + 1], belief.z[i : i + 1])
            # Seeded by the step, so that an episode goes the same way alone or in a batch.
            self._generator.manual_seed(int(steps[i]))
            for _ in range(FIRST_ROUNDS if first else ROUNDS):
                plan[:, i] = self._improved(i, plan[:, i], state, seen)
        self.belief, self._plan, self._steps, self._action = belief, plan, steps, plan[0]
        return self._action

    def _improved(
        self, index: int, plan: Tensor, state: State, seen: Mapping[str, Tensor]
    ) -> Tensor:
        """[STEPS, A], from `state` and what was `seen` there, both [1, ...]."""
        actor, world = self._agent.actor, self._agent.world
        now, actions, path = State(*(x.expand(CANDIDATES, -1) for x in state)), [], []
        for step, wish in enumerate(plan[:, None] + self._noise()):
            actions.append(self._legal(wish, now, None if step else seen.get("mask")))
            path.append(now := world.imagine(now, actions[-1], torch.zeros_like(now.z)))
        plans, future = torch.stack(actions), joined(path)
        goes_on = chance_to_go_on(world, future, self._discount)
        alive = (
            torch.cat([torch.ones(CANDIDATES), goes_on[:-CANDIDATES]]).view(STEPS, -1).cumprod(0)
        )
        scores = self._scores(state, seen, plans, future, alive)
        order = scores.argsort(descending=True, stable=True)
        if self._budget:  # Those within it come first, and then the nearest.
            order = order[self._budget.excess(index, future, alive)[order].argsort(stable=True)]
        best = order[:ELITES]
        values = plans[:, best, : actor.continuous].mean(1)
        return torch.cat([values, plans[:, best[0], actor.continuous :]], -1)

    def _noise(self) -> Tensor:
        """[STEPS, CANDIDATES, A]. The first candidate has none."""
        actor = self._agent.actor
        knots = torch.randn(CANDIDATES, actor.size, 1 + KNOTS, generator=self._generator)
        curves = F.interpolate(knots[..., 1:], STEPS, mode="linear", align_corners=True)
        sizes = LEAST_NOISE * (MOST_NOISE / LEAST_NOISE) ** torch.linspace(0, 1, CANDIDATES)
        noise = 0.7 * (curves + knots[..., :1]).permute(2, 0, 1) * sizes[:, None]
        noise[..., actor.continuous :] *= CHOICE_NOISE
        noise[:, 0] = 0
        return noise

    def _legal(self, wish: Tensor, state: State, mask: Tensor | None) -> Tensor:
        """[C, A]: the nearest action that `mask` allows, and that the actor expects to be legal.

        Where the user gives no mask, it allows everything.
        """
        actor = self._agent.actor
        values, scores = wish.split([actor.continuous, sum(actor.classes)], -1)
        if actor.legality is not None:
            barred = actor.legality(state.features()) < actor.config.mask_logit
            scores = scores - THOUGHT_ILLEGAL * barred
        scores = scores if mask is None else scores - ILLEGAL * ~mask
        parts = scores.split(list(actor.classes), -1) if actor.classes else ()
        return torch.cat(
            [values.clamp(-1, 1), *(one_hot(x.argmax(-1), x.shape[-1]) for x in parts)], -1
        )

    def _scores(
        self, state: State, seen: Mapping[str, Tensor], plans: Tensor, future: State, alive: Tensor
    ) -> Tensor:
        """[C], for `plans` [STEPS, C, A] and the states [STEPS * C, ...] that they lead to.

        `alive` [STEPS, C] is the chance that each step is taken.
        """
        world = self._agent.world
        arrays = as_decoded(self._spaces, numpy_views(seen))
        real = {kind: torch.as_tensor(x).float() for kind, x in arrays.items()}
        after = world.decode(future)
        if "vector" in after:  # The decoder's error now is the best guess of its error later.
            error = real["vector"] - world.decode(state, ("vector",))["vector"]
            after["vector"] = after["vector"] + error
        before = {
            kind: torch.cat([real[kind].expand(CANDIDATES, *x.shape[1:]), x[:-CANDIDATES]])
            for kind, x in after.items()
        }
        paid = self._reward.of_decoded(
            numpy_views(before), plans.flatten(0, 1).numpy(), numpy_views(after)
        )
        returns = (alive * torch.from_numpy(paid).view(STEPS, -1).double()).sum(0)
        if self._novelty is None:
            return returns
        pairs = zip(state, future, strict=True)
        states = State(*(torch.cat([a.expand(CANDIDATES, -1), b[:-CANDIDATES]]) for a, b in pairs))
        questions = torch.cat(
            [reading(world, states, before).view(STEPS, CANDIDATES, -1), plans], -1
        )
        beyond = (self._novelty.of_questions(questions[CHECKED]) - 1).relu().mean(0)
        return returns - IGNORANCE * returns.std() * beyond
