"""Real rewards beside those foreseen one step before, and what the gaps between them point to."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from dreamer.maths.reward_scale import RewardScale
from dreamer.models.heads import GaussianHead
from dreamer.models.rssm import State
from dreamer.models.world import WorldModel

DRAWS = 8  # Of the next latent state.
SPANS = (2, 8, 64, math.inf)  # Of moving averages. The last keeps an episode's first row.
FOLDS, MOST_FITTED = 8, 800


class Rewards(NamedTuple):
    """N steps in order of time, in the environment's units."""

    real: Tensor
    expected: Tensor
    drawn: Tensor  # One from the predicted distribution.
    action: Tensor  # [N, A]
    seen: Tensor  # [N, D]: the observation that the action answered.
    past: Tensor  # [N, P]: moving averages of its episode's observations and actions.


class Estimate(NamedTuple):
    value: float  # NaN where it does not apply.
    error: float = 0.0  # Its standard error.


UNKNOWN = Estimate(math.nan)


def foresee(
    world: WorldModel, rows: Mapping[str, Tensor], spread: float, generator: torch.Generator
) -> Rewards:
    """From one environment's `rows` [T, ...]. `spread` is the factor on imagination's noise."""
    at = (~rows["is_first"][1:]).nonzero()[:, 0]
    start, action = State(rows["h"][at], world.rssm.latent.unpack(rows["z"][at])), rows["action"]
    means = []
    for _ in range(DRAWS):
        noise = spread * world.rssm.latent.noise((len(at),), generator)
        means.append(world.reward(state := world.imagine(start, action[at], noise)))
    drawn = means[-1]
    if not isinstance(head := world.reward_head, GaussianHead):
        output, scale = head(world.cause(state)), RewardScale(*world.reward_scale)
        chances = torch.stack([-head.loss(output, x.expand(len(at))) for x in head.bins], -1).exp()
        bins = head.bins[chances.multinomial(1, generator=generator)[:, 0]]
        drawn = scale.centre + scale.unit * bins

    parts = world.encoder.targets({k: rows[k] for k in world.decoder.kinds if k != "image"})
    if "image" in rows:
        small = [F.adaptive_avg_pool2d(x.movedim(-1, 0) / 255, 8) for x in rows["image"]]
        parts["image"] = torch.stack(small).flatten(1)
    seen = torch.cat(list(parts.values()), -1)
    past = moving_averages(torch.cat([seen, action.roll(1, 0)], -1), rows["is_first"])
    real, expected = rows["reward"][at + 1], torch.stack(means).mean(0)
    return Rewards(real, expected, drawn, action[at], seen[at], past[at])


def moving_averages(values: Tensor, is_first: Tensor) -> Tensor:
    """[T, D] -> [T, spans * D], within each episode."""
    rates, averages = 1 / torch.tensor(SPANS)[:, None], [values[0].expand(len(SPANS), -1)]
    for row, first in zip(values[1:], is_first[1:], strict=True):
        averages.append(averages[-1].lerp(row, rates.maximum(first)))
    return torch.stack(averages).flatten(1)


def mean_deviation(values: Tensor) -> float:
    return float((values - values.mean()).abs().mean())


def mean_over(values: Tensor, size: float) -> Estimate:
    """Neighbours in time are alike, so the error is judged from long stretches of `values` [N]."""
    if not size or len(values) < FOLDS:
        return UNKNOWN
    means = torch.stack([part.mean() for part in values.tensor_split(FOLDS)])
    return Estimate(float(values.mean()) / size, float(means.std()) / math.sqrt(FOLDS) / size)


def effort_share(own: Rewards, every: Rewards) -> Estimate:
    """Of the rewards' variance, apart from prizes that the policy, in its `own` steps, never wins.

    A task that pays for the action itself is not judged, unless there is such a prize.
    """
    best = own.real.max()
    usual = every.real <= 2 * best - every.real.min()
    real, action = every.real[usual].double(), every.action[usual].double()
    if (best > 0 and usual.all()) or real.min() == best:
        return UNKNOWN
    effort = torch.cat([action.square(), action.abs(), torch.ones_like(action[:, :1])], -1)
    return Estimate(float(1 - (real - effort @ (effort.pinverse() @ real)).var() / real.var()))


def coarseness(every: Rewards, scale: RewardScale) -> Estimate:
    """The size of what the reward head counts in, or must count up to, over the rewards' range."""
    low, high = every.real.aminmax()
    # Fine differences do no harm where the model resolves them.
    if low == high or mean_deviation(every.real - every.expected) < mean_deviation(every.real) / 4:
        return UNKNOWN
    return Estimate(
        float(scale.unit.maximum((every.real.mean() - scale.centre).abs()) / (high - low))
    )


def history_gain(every: Rewards) -> Estimate:
    """The share of the rewards' variance that the model misses and their past would foretell.

    Two kernel ridge regressions fit the model's larger errors, with and without the past. Each has
    products with the action, as a cue says which action will pay.
    """
    error = (every.real - every.expected).double()
    large = (error.square() > error.square().mean()).nonzero()[:, 0]
    if len(large) < 2 * FOLDS:
        return UNKNOWN
    at = large[:: math.ceil(len(large) / MOST_FITTED)]

    def kernel(values: Tensor) -> Tensor:
        standard = (values[at] - values.mean(0)) / (values.std(0) + 1e-3)
        return (standard @ standard.T).double() / values.shape[1]

    def held_out_errors(inputs: Tensor) -> Tensor:
        inverse = (inputs * (1 + kernel(every.action)) + torch.eye(len(at))).inverse()
        folds, weights = torch.arange(len(at)).tensor_split(FOLDS), inverse @ error[at]
        # The closed form of fitting without each fold in turn.
        return torch.cat([inverse[fold][:, fold].inverse() @ weights[fold] for fold in folds])

    now = 1 + kernel(every.seen)
    without, with_past = held_out_errors(now), held_out_errors(now + kernel(every.past))
    variance = float(every.real.var()) * len(error) / len(large)
    gain = mean_over(without.square() - with_past.square(), variance)
    return Estimate(max(gain.value, 0), gain.error)


def missed_rare_rewards(every: Rewards) -> Estimate:
    """Of the rewards far beyond the usual 98%, the share that the model's mean leaves out."""
    low, middle, high = every.real.quantile(torch.tensor([0.01, 0.5, 0.99]))
    beyond = every.real - middle
    sides = beyond[every.real > 2 * high - low], beyond[every.real < 2 * low - high]
    rare = max(sides, key=lambda side: float(side.sum().abs()))
    if rare.sum().abs() <= beyond.abs().sum() / 5:  # Then other errors would be taken for theirs.
        return UNKNOWN
    missed = float(((every.real - every.expected).sum() / rare.sum()).clamp(0, 1))
    # That of a Poisson count, between the real one and the one that the model's mean implies.
    return Estimate(missed, (1 + math.sqrt(1 - missed)) / 2 / math.sqrt(len(rare)))


def chance_bias(steps: Rewards, size: float) -> Estimate:
    """Expected less real reward, where real ones scatter far more than the model imagines."""
    gap = steps.expected - steps.real
    imagined = mean_deviation(steps.drawn - steps.expected)
    if mean_deviation(gap) <= 1.5 * imagined or gap.std(correction=0) <= gap.mean().abs():
        return UNKNOWN
    return mean_over(gap, size)
