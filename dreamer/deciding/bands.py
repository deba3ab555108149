"""Futures whose spread is that of the model's real errors.

The model's own samples are too wide where nothing is left to chance, and know nothing of its
mistakes. So they give only the order of the futures, and real errors give the values, as in
ensemble copula coupling (Schefzik et al., 2013). A ridge regression says how large the errors are
in each state, and their quantiles, in that unit, come from episodes that it was not fitted to.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from dreamer.deciding.experience import GROUPS, HORIZON, Experience, Trials
from dreamer.deciding.futures import Situation, numbers, outcomes, reward_deviation, roll, units
from dreamer.deciding.novelty import Novelty
from dreamer.models.rssm import State
from dreamer.models.world import WorldModel

FEWEST_DRAWS = 8
LEVELS = 200  # Of the quantiles.
RIDGE = 0.03  # For each example.
FLOOR = 0.1  # Of the median error, so that one near 0 does not rule the fit of their logarithms.
# The model has half memorised rows that have few neighbours, so their errors understate new ones.
# A band grows as this power of the novelty over the usual one.
MEMORISED = 0.3
MOST_FEATURES = 256  # Of h.
BAND = 0.9  # The central share in which held-out errors are compared with the others.


class Draws(NamedTuple):
    states: list[State]  # T of [K * N, ...]
    likeliest: Tensor  # [T, N, V + 1]
    outcomes: Tensor  # [T, K, N, V + 1]
    spread: Tensor  # [T, N, V + 1]: of those about the likeliest
    features: Tensor  # [T, N, ...], which foretell the size of an error


class Bands:
    def __init__(self, world: WorldModel, experience: Experience, novelty: Novelty) -> None:
        self._world, trials = world, experience.trained
        real, self._steps = trials.real, len(trials.real)
        self._deviation = trials.outcomes[real].std(0)
        self._usual = novelty.of_trained[real].median().clamp(min=0.01)
        errors, features = self._errors(trials, novelty.of_trained)
        self._mean, self._scale = features[real].mean(0), features[real].std(0).clamp(min=1e-3)
        floor = FLOOR * errors[real].abs().median(0).values + 1e-6 * units(world)
        sizes, inputs = (errors.abs() + floor).log().double(), self._inputs(features)
        self._least, self._most = sizes[real].aminmax(dim=0)

        def normal_equations(rows: Tensor) -> tuple[Tensor, Tensor]:
            return inputs[rows].T @ inputs[rows], inputs[rows].T @ sizes[rows]

        gram, moments = normal_equations(real)
        ridge = torch.full_like(gram[0], RIDGE * int(real.sum()))
        ridge[: self._steps] = 1e-3  # Each step's own level is free.
        self._weights = torch.linalg.solve(gram + ridge.diag(), moments)
        for group in range(GROUPS):
            own = trials.group == group
            own_gram, own_moments = normal_equations(real & own)
            weights = torch.linalg.solve(gram - own_gram + ridge.diag(), moments - own_moments)
            errors[:, own] /= self._size(inputs[:, own], weights)
        levels = (torch.arange(LEVELS) + 0.5) / LEVELS
        pairs = zip(errors, real, strict=True)
        self._quantiles = torch.stack([step[seen].quantile(levels, 0) for step, seen in pairs])
        if held_out := experience.held_out:
            reach = self.reach(held_out, novelty.of_trials(held_out)).abs().flatten(0, 1)
            middle = self._quantiles[:, [LEVELS // 2]]
            widening = reach.nanquantile(BAND, 0).clamp(min=1)
            self._quantiles = middle + (self._quantiles - middle) * widening

    def __call__(
        self,
        start: Situation,
        actions: Tensor,
        novelty: Tensor,
        count: int,
        generator: torch.Generator,
    ) -> tuple[State, Tensor]:
        """States and outcomes [T, count, N, ...], for `actions` and their `novelty` [T, N, ...]."""
        drawn = max(count, FEWEST_DRAWS)
        draws = self._draw(start, actions, novelty, drawn, generator)
        size = self._size(self._inputs(draws.features[: self._steps]), self._weights)
        # Past the steps that were compared, a band grows as the model's own samples do.
        growth = draws.spread[self._steps :] / draws.spread[len(size) - 1]
        size = torch.cat([size, size[-1] * growth])
        ranks = draws.outcomes.argsort(1).argsort(1)[:, :count]
        within = torch.rand(ranks.shape[1:], generator=generator).clamp(1e-3, 1 - 1e-3)
        levels = (ranks + within) / drawn
        errors = self._at(levels, size, novelty)
        parts = (torch.stack(part) for part in zip(*draws.states, strict=True))
        states = State(*(part.unflatten(1, (drawn, -1))[:, :count] for part in parts))
        return states, draws.likeliest[:, None] + errors

    def _draw(
        self,
        start: Situation,
        actions: Tensor,
        novelty: Tensor,
        count: int,
        generator: torch.Generator,
    ) -> Draws:
        world, actions = self._world, actions.clamp(-1, 1)

        def predicted(state: State, chance: bool) -> Tensor:
            reward = world.reward(state)
            if chance:
                noise = torch.randn(reward.shape, generator=generator)
                reward = reward + reward_deviation(world, state) * noise
            return outcomes(world, numbers(world, state), reward)

        path = list(roll(world, start.state, actions))
        likeliest = torch.stack([predicted(state, False) for state in path])
        copies = State(*(part.repeat(count, 1) for part in start.state))
        states = list(roll(world, copies, actions.repeat(1, count, 1), generator))
        drawn = torch.stack([predicted(state, True) for state in states]).unflatten(1, (count, -1))
        spread = (drawn - likeliest[:, None]).abs().mean(1) + 1e-6 * units(world)
        h = torch.stack([state.h[:, :MOST_FEATURES] for state in path])
        nearness = novelty.clamp(0.01, 1)[..., None]
        moves = actions.diff(dim=0, prepend=actions[:1]).abs().mean(-1, keepdim=True)
        shared = torch.cat([spread.log(), nearness, nearness.log(), moves, actions.abs()], -1)
        ahead = torch.arange(len(actions))[:, None, None] / HORIZON
        features = torch.cat([h, shared, shared * ahead], -1)
        return Draws(states, likeliest, drawn, spread, features)

    def _errors(self, trials: Trials, novelty: Tensor) -> tuple[Tensor, Tensor]:
        """[T, N, ...]: those of the likeliest future, and the features that foretell their size."""
        generator = torch.Generator().manual_seed(0)
        draws = self._draw(trials.start, trials.actions, novelty, FEWEST_DRAWS, generator)
        return trials.outcomes - draws.likeliest, draws.features

    def _inputs(self, features: Tensor) -> Tensor:
        steps = F.one_hot(torch.arange(len(features)), self._steps)[:, None]
        standard = ((features - self._mean) / self._scale).clamp(-4, 4)
        return torch.cat([steps.expand(-1, features.shape[1], -1), standard], -1).double()

    def _size(self, inputs: Tensor, weights: Tensor) -> Tensor:
        return (inputs @ weights).clamp(self._least, self._most).exp().float()

    def reach(self, trials: Trials, novelty: Tensor) -> Tensor:
        """[T, N, V + 1]: real errors, where ±1 is the edge of the band. NaN past an episode."""
        errors, features = (x[: self._steps] for x in self._errors(trials, novelty))
        novelty, edge = novelty[: self._steps], round(LEVELS * (1 - BAND) / 2)
        levels = torch.tensor([edge, LEVELS - edge]).view(1, 2, 1, 1) / LEVELS
        size = self._size(self._inputs(features), self._weights)
        low, high = self._at(levels, size, novelty).unbind(1)
        reach = (2 * errors - low - high) / (high - low).clamp(min=1e-30)
        return reach.where(trials.real[: self._steps, :, None], torch.nan)

    def _at(self, levels: Tensor, size: Tensor, novelty: Tensor) -> Tensor:
        """The quantiles [T, K, N, V + 1] at `levels`, of errors of `size` [T, N, V + 1]."""
        place = (levels * LEVELS - 0.5).clamp(0, LEVELS - 1.001)
        step = torch.arange(len(size)).clamp(max=self._steps - 1)[:, None, None, None]
        below, above = (
            self._quantiles[step, place.long() + i, torch.arange(size.shape[-1])] for i in (0, 1)
        )
        novelty = novelty[:, None, :, None]
        size = size[:, None] * (novelty.clamp(max=1) / self._usual).clamp(min=0.7) ** MEMORISED
        # Beyond the data there are no errors to go by, and any value like those seen may come.
        ignorance = (novelty - 1).relu() * self._deviation * torch.special.ndtri(levels)
        return size * below.lerp(above, place.frac()) + ignorance
