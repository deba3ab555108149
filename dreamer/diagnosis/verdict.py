"""From measurements to suspects, by rules of thumb. docs/diagnosis.md explains each."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Literal, NamedTuple

from torch import Tensor

from dreamer.diagnosis.measures import Measures

Part = Literal["exploration", "model", "critic"]
# In the order of cause: a model needs data, and a critic needs a model.
ADVICE: dict[Part, str] = {
    "exploration": "The agent rarely sees anything that would teach it more. Raise "
    "learner.rewards.disagreement or learner.entropy_target, or shape the reward.",
    "model": "The agent learns from a dream that differs from the task. Raise train_ratio or "
    "size, lower learner.horizon, or check that the observation holds all that matters.",
    "critic": "The model is right about the next steps, but the critic is wrong about the rest. "
    "Lower learner.discount, or raise learner.horizon or train_ratio.",
}
FEWEST_TERMINATIONS = 3


class Check(NamedTuple):
    key: str
    part: Part
    meaning: str
    value: float  # NaN where it does not apply.
    limit: float

    @property
    def fails(self) -> bool:
        return abs(self.value) > self.limit


def checks(measures: Measures, training_returns: Sequence[float], horizon: int) -> list[Check]:
    returns, open_loop = measures.returns, measures.open_loop
    recent = training_returns[len(training_returns) // 2 :]
    lowest = min(training_returns, default=math.nan)
    unrewarded = Counter(recent)[lowest] / len(recent) if len(recent) > 1 else math.nan
    errors = open_loop.error[:horizon][~open_loop.error[:horizon].isnan()]
    enough = measures.terminations >= FEWEST_TERMINATIONS
    missed = 1 - float(open_loop.endings_seen[0]) if enough else math.nan
    rows: list[tuple[str, Part, str, float, float]] = [
        ("flat_episodes", "exploration",
         "Share of the later training episodes that tie for the lowest return", unrewarded, 0.8),
        ("saturation", "exploration",
         "Share of continuous actions at a bound", float(measures.saturation.mean()), 0.5),
        ("open_loop_error", "model",
         "Open-loop error at the horizon, over that of guessing the mean", float(errors[-1]), 0.5),
        ("reward_bias", "model",
         "Imagined less real reward up to the horizon, over their size",
         _bias(returns.imagined_rewards, returns.real_rewards), 0.25),
        ("missed_terminations", "model",
         "Chance of going on that is predicted one step before a termination", missed, 0.7),
        ("critic_bias", "critic",
         "The critic's value less the real return, over their size",
         _bias(returns.critic, returns.real), 0.25),
    ]  # fmt: skip
    return [Check(*row) for row in rows]


def suspect(found: Sequence[Check]) -> Part | None:
    failing = {check.part for check in found if check.fails}
    return next((part for part in ADVICE if part in failing), None)


def _bias(expected: Tensor, real: Tensor) -> float:
    size = max(float(each.square().mean().sqrt()) for each in (expected, real))
    return float((expected - real).mean()) / size if size else 0.0
