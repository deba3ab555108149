"""What an agent expects, beside what happens when it acts. Time is the first axis throughout."""

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from dreamer.diagnosis.rewards import Rewards, foresee
from dreamer.learning import normalisation
from dreamer.learning.actor_critic import Predictions, critic_unit, predict, score, with_endings
from dreamer.learning.agent import Agent
from dreamer.learning.exploration import intrinsic_reward, magnitude_weight
from dreamer.learning.objective import SATURATED
from dreamer.learning.window import read_window
from dreamer.maths.returns import lambda_returns
from dreamer.maths.reward_scale import RewardScale
from dreamer.models.rssm import State
from dreamer.settings.algorithm import LearnerConfig

STARTS = 256
OPEN_LOOP_STEPS = 16
NEGLIGIBLE = 0.05  # Of a real return, the share that may lie beyond the last row.
NOISY = 0.8  # A value is noise if this share of its variance is unforeseen one step ahead.

Rows = Mapping[str, Tensor]  # [T, ...], of one environment.


class Returns(NamedTuple):
    """Discounted, in the environment's units, from each of N real states."""

    real: Tensor
    imagined: Tensor  # Imagined rewards up to the horizon, then the critic.
    critic: Tensor
    steps: Tensor  # What `real` would be at 1 a step, without the critic.
    real_rewards: Tensor  # The task's, up to the horizon, so that the critic has no part in them.
    imagined_rewards: Tensor
    near_steps: Tensor  # The same up to the horizon.


class OpenLoop(NamedTuple):
    """[steps ahead], given the real actions. NaN where no episode gives an example."""

    error: Tensor  # Of the observation, over that of predicting its mean. Both leave out noise.
    unchanged: Tensor  # The same for predicting that nothing changes.
    endings_seen: Tensor  # The chance given to a termination, where there was one,
    false_endings: Tensor  # and where there was none.


class Measures(NamedTuple):
    returns: Returns
    open_loop: OpenLoop
    rewards: Rewards
    random_rewards: Rewards | None  # Under random actions.
    scale: RewardScale
    terminations: int
    terminates: bool  # Under either kind of action.
    saturation: Tensor  # [continuous actions]: the share of steps at a bound.
    entropy: float  # Of the whole action, in nats.
    most_entropy: float  # That of a uniformly random action.


@torch.no_grad()
def measure(
    agent: Agent,
    config: LearnerConfig,
    rows: Rows,
    random_rows: Rows | None,
    seed: int,
    cloning: bool = False,
) -> Measures:
    """This agent has played `rows`, and watched random actions in `random_rows`.

    While it is `cloning`, it is paid no bonus that fades.
    """
    actor, generator = agent.actor, torch.Generator().manual_seed(seed)
    through_dynamics = config.actor_gradient == "dynamics" and actor.continuous
    spread = config.imagination_noise if through_dynamics else 1
    states = State(rows["h"], agent.world.rssm.latent.unpack(rows["z"]))
    acted = ~rows["is_last"]
    features = states.features()[acted]
    noise = actor.noise((len(features),), generator)
    choices = torch.tensor([2] * actor.continuous + list(actor.classes))
    return Measures(
        _returns(agent, config, rows, states, spread, cloning, generator),
        _open_loop(agent, config, rows, states),
        foresee(agent.world, rows, spread, generator),
        foresee(agent.world, random_rows, spread, generator) if random_rows else None,
        RewardScale(*agent.world.reward_scale),
        int(rows["is_terminal"].sum()),
        any(each["is_terminal"].any() for each in (rows, random_rows) if each),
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


def _episode_ends(rows: Rows) -> Tensor:
    """A fault, or the end of the rows, cuts an episode without marking it."""
    return rows["is_last"] | torch.cat([rows["is_first"][1:], torch.tensor([True])])


def _spread(candidates: Tensor) -> Tensor:
    """At most `STARTS` of the indices that are true in `candidates`, evenly spaced."""
    indices = candidates.nonzero()[:, 0]
    return indices[torch.linspace(0, len(indices) - 1, min(STARTS, len(indices))).long()]


def _returns(
    agent: Agent,
    config: LearnerConfig,
    rows: Rows,
    states: State,
    spread: float,
    cloning: bool,
    generator: torch.Generator,
) -> Returns:
    world, scale, task = agent.world, RewardScale(*agent.world.reward_scale), config.rewards.task
    discount = float(normalisation.discount(config, agent.start_share, agent.terminal_share))
    window = read_window(world.rssm, {key: x[None] for key, x in rows.items()}, config)
    window = window._replace(discount=discount, ending=scale.ending(discount))

    def bonus(heads: Predictions) -> Tensor | float:
        """The critic has learnt whatever the actor is paid."""
        paid: Tensor | float = 0
        if config.rewards.magnitude:
            weight = magnitude_weight(config, agent.magnitude.faint, scale.batches, cloning)
            paid = weight * heads.magnitude
        if config.rewards.disagreement and (mean := agent.ensemble.mean_disagreement):
            paid = paid + intrinsic_reward(
                config, heads.disagreement, mean, agent.unrewarded, scale.batches, cloning
            )
        return paid

    def penalty(features: Tensor) -> Tensor | float:
        """And what it is charged for a limited cost."""
        if agent.constraint is None:
            return 0
        return task * agent.constraint.penalty(world.cause(world.rssm.split(features)))

    def judged(features: Tensor) -> Predictions:
        """[K, N, F], as the learner sees them."""
        flat = predict(agent, agent, config, features.flatten(0, 1))
        heads = Predictions(*(x.unflatten(0, features.shape[:2]) for x in flat))
        heads = with_endings(agent, config, heads, window, torch.zeros(features.shape[1]).bool())
        return heads._replace(reward=heads.reward + bonus(heads) - penalty(features))

    def uncentred(value: Tensor) -> Tensor:
        return scale.unit * (value + task * scale.level(discount))

    heads = judged(states.features()[None])
    value = agent.baseline + critic_unit(agent, config) * heads.value
    if config.value_includes_arrival:
        value = (value - heads.reward) / discount
    value, paid = uncentred(value[0]), (task * rows["reward"][None] + scale.unit * bonus(heads))[0]
    paid = paid - scale.unit * penalty(states.features())

    ends, ones = _episode_ends(rows), torch.ones_like(paid)
    cut, nothing = (ends & ~rows["is_terminal"]).float(), torch.zeros_like(paid)
    # After a time limit only the critic can speak, so the starts are those that need it least.
    guessed = discounted_sums(nothing, ends, cut, discount)
    starts = _spread(~ends & (guessed <= guessed[~ends].quantile(0.25).clamp(min=NEGLIGIBLE)))

    def sums(reward: Tensor, steps: int | None = None) -> Tensor:
        return discounted_sums(reward, ends, nothing, discount, steps)[starts]

    path = [State(*(part[starts] for part in states))]
    for _ in range(config.horizon):
        action = agent.actor.sample(path[-1].features(), agent.actor.noise(starts.shape, generator))
        noise = spread * world.rssm.latent.noise(starts.shape, generator)
        path.append(world.imagine(path[-1], action, noise))
    heads = judged(torch.stack([state.features() for state in path]))
    scored = Predictions(*(x[1:] for x in heads)) if config.value_includes_arrival else heads
    imagined = score(agent, dataclasses.replace(config, return_lambda=1), scored).returns[0]

    weight, rewards = ones[starts], nothing[starts]
    for step in range(1, config.horizon + 1):
        rewards = rewards + weight * world.reward(path[step])
        # Imagination knows no time limit, so it is stopped where the real episode met one.
        limited = (cut[(starts + step).clamp(max=len(cut) - 1)] > 0) & (guessed[starts] > 0)
        weight = weight * heads.continuation[step] * ~limited
    return Returns(
        sums(paid) + discounted_sums(nothing, ends, cut * value, discount)[starts],
        uncentred(imagined),
        value[starts],
        sums(ones),
        sums(rows["reward"], config.horizon),
        rewards,
        sums(ones, config.horizon),
    )


def _open_loop(agent: Agent, config: LearnerConfig, rows: Rows, states: State) -> OpenLoop:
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
    variance, errors, chances = seen(even + 1).var(0, correction=0), [], []
    for _ in range(OPEN_LOOP_STEPS):
        going = going & ~ends[at]
        state = world.imagine(state, rows["action"][at], torch.zeros_like(state.z))
        at = (at + 1).clamp(max=len(ends) - 1)
        guess, truth, terminal = world.decode(state), seen(at), rows["is_terminal"][at]
        if "vector" in guess:
            guess |= world.encoder.targets({"vector": guess["vector"]})
        squares = (torch.stack([_joined(guess), first]) - truth).square()
        errors.append(squares[:, going & typical].mean(1))
        discount = config.discount or 1
        ending = (1 - world.continuation(state, discount) / discount).clamp(0, 1)
        ended, went_on = going & terminal, going & typical & ~terminal
        chances.append(torch.stack([ending[ended].mean(), ending[went_on].mean()]))
    # What neither the model nor the last observation foretells one step ahead is taken for noise.
    noise = errors[0].amin(0)
    signal = noise < NOISY * variance
    error = (torch.stack(errors, 1) - noise)[..., signal].sum(-1) / (variance - noise)[signal].sum()
    return OpenLoop(*error, *torch.stack(chances, 1))


def _joined(observation: Mapping[str, Tensor]) -> Tensor:
    return torch.cat([observation[kind].flatten(1) for kind in sorted(observation)], -1)
