"""What an environment does under random actions."""

import time
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

from dreamer.envs.codec import Codec, leaf
from dreamer.envs.lifetime import closed_after, dismiss, dismissible, seed_generators
from dreamer.envs.mistakes import describe
from dreamer.envs.opening import make_environment
from dreamer.envs.protocol import Environment
from dreamer.envs.sharing import trial
from dreamer.errors import DreamerError
from dreamer.settings.config import EnvConfig
from dreamer.spaces import Field, Spaces
from dreamer.system.processes import Child, Failure

STEPS, SECONDS = 5_000, 3.0  # Whichever comes first.
REPEATED_STEPS = 20

Bounds = tuple[np.ndarray, np.ndarray]


@dataclass
class Extent:
    """The values of one observation key."""

    is_image: bool
    declared: tuple[float, float] | None
    least: float = np.inf
    most: float = -np.inf
    outside: int = 0  # Steps with an element beyond its own bounds.
    nans: int = 0

    def add(self, value: np.ndarray, bounds: Bounds | None) -> None:
        value = value.astype(float)
        self.least = float(np.fmin.reduce(value, None, initial=self.least))
        self.most = float(np.fmax.reduce(value, None, initial=self.most))
        self.nans += bool(np.isnan(value).any())
        if bounds:  # In the bounds' own precision.
            value = value.astype(np.result_type(bounds[0], np.float32))
            self.outside += bool(((value < bounds[0]) | (value > bounds[1])).any())


@dataclass
class Survey:
    """What was seen in a few seconds of random actions."""

    extents: dict[str, Extent]
    rewards: list[float] = field(default_factory=list)
    lengths: list[int] = field(default_factory=list)
    terminated: int = 0
    seconds: float = 0.0  # Spent in the environment.
    repeats: bool = False


def survey_environment(config: EnvConfig, spaces: Spaces, seed: int, timeout: float) -> Survey:
    child = Child(f"{__name__}:_report", config, spaces, seed, keyboard=True)
    try:
        result = child.receive(timeout + SECONDS)
    finally:
        dismiss([child], config.close_timeout)
    if result is None:
        raise DreamerError(f"{config.name} hung for collector.handshake_timeout={timeout:g} s.")
    if isinstance(result, Failure):
        raise DreamerError(f"{config.name} failed. {result.reason}")
    return result


def _report(connection: Connection, config: EnvConfig, spaces: Spaces, seed: int) -> None:
    codec, trials = Codec(spaces), []
    with dismissible(connection):
        try:
            for last in (False, True):  # Each from a new instance, as two runs would have.
                seed_generators(seed)
                env = make_environment(config, seed, trial=True)
                with closed_after([env], config.close_timeout):
                    trials.append(trial(env, codec, steps=REPEATED_STEPS))
                    if last:
                        survey = _survey(env, codec, seed)
        except Exception as error:
            raise DreamerError(describe(error)) from None
    survey.repeats = np.array_equal(trials[0], trials[1])
    connection.send(survey)


def _survey(env: Environment, codec: Codec, seed: int) -> Survey:
    fields = codec.spaces.included
    bounds = {field.name(): _bounds(env, field) for field in fields}
    extents = {
        field.name(): Extent(
            field.kind == "image", (b := bounds[field.name()]) and (b[0].min(), b[1].max())
        )
        for field in fields
    }
    survey, generator = Survey(extents), np.random.default_rng(seed)
    length: int | None = None  # Of the episode under way.
    observation: Any = None
    deadline = time.monotonic() + SECONDS
    while len(survey.rewards) < STEPS and (time.monotonic() < deadline or not survey.rewards):
        action = None if length is None else codec.random_action(observation, generator)
        started = time.perf_counter()
        step = None if length is None else env.step(action)
        observation = step.observation if step else env.reset()
        survey.seconds += time.perf_counter() - started
        length = 0 if length is None else length + 1
        if step:
            survey.rewards.append(float(step.reward))
            if step.is_last:
                survey.lengths.append(length)
                survey.terminated += bool(step.is_terminal)
                length = None
        for each in fields if observation is not None else ():
            extents[each.name()].add(leaf(observation, each), bounds[each.name()])
    return survey


def _bounds(env: Any, field: Field) -> Bounds | None:
    if (space := getattr(env, "observation_space", None)) is not None:
        for key in field.path:
            space = space[key]
        if hasattr(space, "low"):
            return space.low, space.high
    if not field.high:
        return None
    shape = field.shape if len(field.low) == field.size else ()
    return np.reshape(field.low, shape), np.reshape(field.high, shape)
