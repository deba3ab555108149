"""From measurements to suspects, by rules of thumb. docs/diagnosis.md explains each."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from dreamer.diagnosis import rewards
from dreamer.diagnosis.measures import Measures
from dreamer.diagnosis.rewards import UNKNOWN, Estimate, Rewards, mean_deviation, mean_over

FEWEST_TERMINATIONS = 3
STANDARD_ERRORS = 3  # A value within this many of 0 may be luck.

EXPLORE = "Raise learner.held_share and learner.held_updates, or shape the reward."
RETRAIN = "Train a new run with the default recipe"
CHANCE = (
    "The agent is wrong about chance: real rewards scatter more than imagined ones, and their mean "
    f"differs. {RETRAIN}, or train for longer."
)
DREAM = (
    "The agent learns from a dream that differs from the task. Raise train_ratio or size, lower "
    "learner.horizon, or check that the observation holds all that matters."
)


class Check(NamedTuple):
    key: str
    part: Literal["exploration", "model", "critic"]
    value: float  # NaN where it does not apply.
    error: float
    limit: float
    meaning: str
    advice: str

    @property
    def fails(self) -> bool:
        return abs(self.value) > max(self.limit, STANDARD_ERRORS * self.error)


def checks(measures: Measures, training_returns: Sequence[float], horizon: int) -> list[Check]:
    """Causes come before their symptoms: a model needs data, and a critic needs a model."""
    returns, open_loop = measures.returns, measures.open_loop
    own, random = measures.rewards, measures.random_rewards
    every = Rewards(*map(torch.cat, zip(own, random, strict=True))) if random else own
    deviation = mean_deviation(every.real)

    def bias(expected: Tensor, real: Tensor, steps: Tensor) -> Estimate:
        """An offset in the reward is no part of their size, unless a termination can lose it."""
        size = max(float(each.square().mean().sqrt()) for each in (expected, real))
        if random and deviation and not measures.terminates:
            size = 2 * deviation * float(steps.mean())
        return mean_over(expected - real, size)

    recent = training_returns[len(training_returns) // 2 :]
    lowest = min(training_returns, default=math.nan)
    unrewarded = Counter(recent)[lowest] / len(recent) if len(recent) > 1 else math.nan
    errors = [math.nan, *(x for x in open_loop.error[:horizon].tolist() if not math.isnan(x))]
    enough = measures.terminations >= FEWEST_TERMINATIONS
    missed = 1 - float(open_loop.endings_seen[0]) if enough else math.nan
    return [
        Check("effort_share", "exploration", *rewards.effort_share(own, every), 0.9,
              "Share of the rewards' variance that is a cost of effort",
              f"A cost of effort is all that the agent knows, and may hide a prize. {EXPLORE}"),
        Check("flat_episodes", "exploration", unrewarded, 0, 0.8,
              "Share of the later training episodes that tie for the lowest return",
              f"The agent rarely sees anything that would teach it more. {EXPLORE}"),
        Check("reward_unit", "model", *rewards.coarseness(every, measures.scale), 10,
              "The model's unit of reward, or their offset, over the rewards' range",
              f"The reward's units hide its differences from the model. {RETRAIN}, or centre and "
              "scale the reward."),
        Check("history_gain", "model", *rewards.history_gain(every), 0.1,
              "Share of the rewards' variance that more history would foretell",
              f"The agent lacks memory: it forgets what the reward depends on. {RETRAIN}, add a "
              "longer span to model.rssm.history, or put the cue in the observation."),
        Check("missed_rare_rewards", "model", *rewards.missed_rare_rewards(every), 0.5,
              "Share of the rare large rewards that the model does not count on",
              f"The agent overlooks rare rewards. {RETRAIN}, or train until it has seen more."),
        Check("chance_bias", "model", *rewards.chance_bias(own, deviation), 0.25,
              "Expected less real reward of a step left to chance, over the deviation", CHANCE),
        Check("random_chance_bias", "model",
              *(rewards.chance_bias(random, deviation) if random else UNKNOWN), 0.25,
              "The same under random actions", CHANCE),
        Check("saturation", "exploration", float(measures.saturation.mean()), 0, 0.5,
              "Share of continuous actions at a bound",
              "Gradients do not pass an action at its bound. Unless the task wants full force, "
              "raise learner.entropy_target."),
        Check("open_loop_error", "model", errors[-1], 0, 0.7,
              "Open-loop error at the horizon, over that of guessing the mean", DREAM),
        Check("reward_bias", "model",
              *bias(returns.imagined_rewards, returns.real_rewards, returns.near_steps), 0.25,
              "Imagined less real reward up to the horizon, over their size", DREAM),
        Check("missed_terminations", "model", missed, 0, 0.7,
              "Chance of going on that is predicted one step before a termination",
              "The model does not see endings coming. Raise learner.weights.continuation."),
        Check("critic_bias", "critic", *bias(returns.critic, returns.real, returns.steps), 0.25,
              "The critic's value less the real return, over their size",
              "The model is right about the next steps, but the critic is wrong about the rest. "
              "Lower learner.discount, or raise learner.horizon or train_ratio."),
    ]  # fmt: skip


def culprit(found: Sequence[Check]) -> Check | None:
    return next((check for check in found if check.fails), None)
