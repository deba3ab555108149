"""What an agent expects, beside what happens when it acts. Time is the first axis throughout."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from dreamer.learning import normalisation
from dreamer.learning.actor_critic import critic_unit
from dreamer.learning.agent import Agent
from dreamer.learning.exploration import intrinsic_reward
from dreamer.learning.objective import SATURATED
from dreamer.maths.returns import lambda_returns
from dreamer.maths.reward_scale import RewardScale
from dreamer.models.rssm import State
from dreamer.settings.algorithm import LearnerConfig

STARTS = 256
OPEN_LOOP_STEPS = 16
NEGLIGIBLE = 0.05  # Of a real return, the share that may lie beyond the last row.


class Returns(NamedTuple):
    """Discounted, in the environment's units, from each of N real states."""

    real: Tensor
    imagined: Tensor  # Imagined rewards up to the horizon, then the critic.
    critic: Tensor
    real_rewards: Tensor  # Up to the horizon alone, so that the critic has no part in them.
    imagined_rewards: Tensor


class OpenLoop(NamedTuple):
    """[steps ahead], given the real actions. NaN where no episode gives an example."""

    error: Tensor  # Of the observation, over that of predicting its mean.
    unchanged: Tensor  # The same for predicting that nothing changes.
    endings_seen: Tensor  # The chance given to a termination, where there was one,
    false_endings: Tensor  # and where there was none.


class Measures(NamedTuple):
    returns: Returns
    open_loop: OpenLoop
    terminations: int
    saturation: Tensor  # [continuous actions]: the share of steps at a bound.
    entropy: float  # Of the whole action, in nats.
    most_entropy: float  # That of a uniformly random action.


@torch.no_grad()
def measure(agent: Agent, config: LearnerConfig, rows: Mapping[str, Tensor], seed: int) -> Measures:
    """`rows` [T, ...] are one environment's, played by this agent."""
    actor, generator = agent.actor, torch.Generator().manual_seed(seed)
    states = State(rows["h"], agent.world.rssm.latent.unpack(rows["z"]))
    acted = ~rows["is_last"]
    features = states.features()[acted]
    noise = actor.noise((len(features),), generator)
    choices = torch.tensor([2] * actor.continuous + list(actor.classes))
    return Measures(
        _returns(agent, config, rows, states, generator),
        _open_loop(agent, config, rows, states),
        int(rows["is_terminal"].sum()),
        (rows["action"][acted, : actor.continuous].abs() > SATURATED).float().mean(0),
        float(actor(features, noise).entropy.mean()),
        float(choices.log().sum()),
    )


def discounted_sums(
    reward: Tensor, ends: Tensor, tail: Tensor, discount: float, steps: int | None = None
) -> Tensor:
    """[T]: the rewards after each row, until a row that `ends`, where `tail` [T] is added.

    With `steps`, only that many rewards count.
    """
    sums = torch.where(ends, tail, 0)
    if steps is None:
        goes_on = discount * ~ends[:-1]
        immediate = torch.where(ends[:-1], tail[:-1], reward[1:])
        return torch.cat([lambda_returns(immediate, goes_on, sums[1:], 1.0), sums[-1:]])
    for _ in range(steps):
        sums = torch.where(ends, tail, reward.roll(-1) + discount * sums.roll(-1))
    return sums


def _episode_ends(rows: Mapping[str, Tensor]) -> Tensor:
    """A fault, or the end of the rows, cuts an episode without marking it."""
    return rows["is_last"] | torch.cat([rows["is_first"][1:], torch.tensor([True])])


def _spread(candidates: Tensor) -> Tensor:
    """At most `STARTS` of the indices that are true in `candidates`, evenly spaced."""
    indices = candidates.nonzero()[:, 0]
    return indices[torch.linspace(0, len(indices) - 1, min(STARTS, len(indices))).long()]


def _returns(
    agent: Agent,
    config: LearnerConfig,
    rows: Mapping[str, Tensor],
    states: State,
    generator: torch.Generator,
) -> Returns:
    world, scale = agent.world, RewardScale(*agent.world.reward_scale)
    discount = float(normalisation.discount(config, agent.start_share, agent.terminal_share))
    dynamics = config.actor_gradient == "dynamics" and agent.actor.continuous
    spread = config.imagination_noise if dynamics else 1

    def with_bonus(reward: Tensor, state: State) -> Tensor:
        """The critic has learnt whatever the actor is paid."""
        if not (config.rewards.disagreement and agent.ensemble.mean_disagreement):
            return config.rewards.task * reward
        novelty = agent.ensemble.disagreement(state.h), agent.ensemble.mean_disagreement
        bonus = intrinsic_reward(config, *novelty, agent.unrewarded, cloning=False)
        return config.rewards.task * reward + scale.unit * bonus

    def value(state: State) -> Tensor:
        """Of what follows the state."""
        own = critic_unit(agent, config) * agent.critic.mean(agent.critic(state.features()))
        whole = scale.unit * (agent.baseline + own + config.rewards.task * scale.level(discount))
        if config.value_includes_arrival:
            return (whole - with_bonus(world.reward(state), state)) / discount
        return whole

    ends, reward = _episode_ends(rows), with_bonus(rows["reward"], states)
    cut, nothing = (ends & ~rows["is_terminal"]).float(), torch.zeros_like(reward)
    # After a time limit only the critic can speak, so the starts are those that need it least.
    guessed = discounted_sums(nothing, ends, cut, discount)
    starts = _spread(~ends & (guessed <= guessed[~ends].quantile(0.25).clamp(min=NEGLIGIBLE)))

    state = start = State(*(part[starts] for part in states))
    weight, rewards = torch.ones(len(starts)), torch.zeros(len(starts))
    for _ in range(config.horizon):
        action = agent.actor.sample(state.features(), agent.actor.noise((len(starts),), generator))
        noise = spread * world.rssm.latent.noise((len(starts),), generator)
        state = world.imagine(state, action, noise)
        rewards += weight * with_bonus(world.reward(state), state)
        going_on = world.continuation(state, discount) + discount * config.least_risk
        weight *= going_on.clamp(max=discount)
    return Returns(
        discounted_sums(reward, ends, cut * value(states), discount)[starts],
        rewards + weight * value(state),
        value(start),
        discounted_sums(reward, ends, nothing, discount, config.horizon)[starts],
        rewards,
    )


def _open_loop(
    agent: Agent, config: LearnerConfig, rows: Mapping[str, Tensor], states: State
) -> OpenLoop:
    world, ends = agent.world, _episode_ends(rows)
    # Terminations are rare, so the rows before the first few all start a prediction too.
    before_endings = torch.zeros_like(ends)
    for last in rows["is_terminal"].nonzero()[: STARTS // OPEN_LOOP_STEPS, 0].tolist():
        before_endings[max(0, last - OPEN_LOOP_STEPS) : last] = True
    even = _spread(~ends)
    at = torch.cat([even, (before_endings & ~ends).nonzero()[:, 0]])
    typical, going = torch.arange(len(at)) < len(even), torch.ones(len(at), dtype=torch.bool)

    def seen(index: Tensor) -> Tensor:
        return _joined(world.encoder.targets({k: rows[k][index] for k in world.decoder.kinds}))

    first, state = seen(at), State(*(part[at] for part in states))
    variance, figures = first[typical].var(0, correction=0).mean().clamp(min=1e-12), []
    for _ in range(OPEN_LOOP_STEPS):
        going = going & ~ends[at]
        state = world.imagine(state, rows["action"][at], torch.zeros_like(state.z))
        at = (at + 1).clamp(max=len(ends) - 1)
        guess, truth, terminal = world.decode(state), seen(at), rows["is_terminal"][at]
        if "vector" in guess:
            guess |= world.encoder.targets({"vector": guess["vector"]})
        errors = [(x - truth)[going & typical].square().mean() for x in (_joined(guess), first)]
        ending = 1 - world.continuation(state, config.discount or 1) / (config.discount or 1)
        chances = [ending[going & terminal].mean(), ending[going & typical & ~terminal].mean()]
        figures.append(
            torch.cat([torch.stack(errors) / variance, torch.stack(chances).clamp(0, 1)])
        )
    return OpenLoop(*torch.stack(figures, 1))


def _joined(observation: Mapping[str, Tensor]) -> Tensor:
    return torch.cat([observation[kind].flatten(1) for kind in sorted(observation)], -1)
