"""Find out by trial whether instances of an environment can be open side by side."""

import pickle
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Literal, NamedTuple

import numpy as np

from dreamer.envs.codec import Codec, leaf
from dreamer.envs.isolated import Isolated
from dreamer.envs.lifetime import (
    Overdue,
    closed_after,
    generators_kept,
    seed_generators,
    time_limit,
)
from dreamer.envs.mistakes import describe, is_users
from dreamer.envs.opening import make_environment
from dreamer.envs.protocol import Environment
from dreamer.settings.config import EnvConfig

STEPS = 3
PATIENCE = 5.0  # Seconds beyond thrice the first instance's; a second may wait for its lock.
SEED, OTHER_SEED = 1, 2


class Sharing(NamedTuple):
    """How many instances can be open side by side, and why no more."""

    instances: Literal["many", "isolated", "one"]
    reason: str = ""


UNPROVEN = Sharing("isolated", "A seed does not repeat, so instances may not be independent")


def trial(
    env: Any, codec: Codec, between: Callable[[], object] = lambda: None, steps: int = STEPS
) -> np.ndarray:
    """All that `env` observes and pays in the first steps from a fixed seed, flattened."""
    fields = codec.spaces.included
    generator, numbers = np.random.default_rng(SEED), []
    seed_generators(SEED)
    env.seed = SEED
    observation, is_last = env.reset(), False
    for _ in range(steps):
        numbers += [leaf(observation, field).astype(float).ravel() for field in fields]
        action = codec.random_action(observation, generator)
        with generators_kept():
            between()
        observation, reward, is_last, *_ = env.step(action)
        numbers.append(np.array([reward, is_last], float))
        if is_last:
            break
    return np.nan_to_num(np.concatenate(numbers))


def find_sharing(
    env: Environment,
    reopen: Callable[[], Environment],
    codec: Codec,
    config: EnvConfig,
    startup: float,
) -> Sharing:
    """`env` is open, and took `startup` seconds to make. `reopen` closes it, and makes another."""
    started, alone = time.monotonic(), [trial(env, codec) for _ in range(3)]
    patience = PATIENCE + 3 * (startup + time.monotonic() - started)
    repeats = np.logical_and(*(_equal(alone[0], other) for other in alone[1:]))
    if not repeats.all():  # What agreed by chance so far would soon pass for a disturbance.
        for _ in range(9):
            repeats &= _equal(alone[0], trial(env, codec))

    before = _global_state(env)
    trial(env, codec, steps=1)
    stays = _global_state(env) == before

    def disturbed(between: Callable[[], object] = lambda: None) -> bool:
        """A disturbance shows every time, and chance does not."""
        trials = (trial(env, codec, between) for _ in range(3))
        return all((repeats & ~_equal(alone[0], each)).any() for each in trials)

    def obstacle(make: Callable[[], Environment]) -> str | None:
        with closed_after([], config.close_timeout) as others:
            try:
                with time_limit(patience):
                    others.append(make())
                    if disturbed(_meddler(others[0], codec)):
                        return "a second instance disturbs the first"
            except Overdue:
                return "a second instance waits for the first"
            except Exception as error:
                return f"a second instance fails with {describe(error).partition(', at /')[0]}"
        with suppress(Exception):
            if not disturbed():
                return None
        return "closing a second instance disturbs the first"

    problem = obstacle(lambda: make_environment(config, OTHER_SEED, trial=True))
    if not problem and not stays:
        return Sharing("isolated", "Stepping it changes a variable of its class or module")
    if not problem:
        return Sharing("many") if repeats.all() else UNPROVEN
    env = reopen()  # The harm may last.
    if elsewhere := obstacle(lambda: Isolated(config, OTHER_SEED, trial=True)):
        return Sharing("one", f"Even in another process, {elsewhere.rstrip('.')}")
    return Sharing("isolated", f"In one process, {problem.rstrip('.')}")


def _global_state(env: Any) -> dict[str, bytes]:
    """The data in the classes and modules of the user's own code, where sharing may hide."""
    state = {}
    for kind in type(env.unwrapped).__mro__:
        module = sys.modules.get(kind.__module__)
        if module and is_users(getattr(module, "__file__", None)):
            for name, value in (*vars(kind).items(), *vars(module).items()):
                is_space = hasattr(value, "sample")  # Which we seed.
                if not (name.startswith("__") or callable(value) or is_space):
                    with suppress(Exception):
                        state[f"{kind.__name__}.{name}"] = pickle.dumps(value)
    return state


def _meddler(other: Environment, codec: Codec) -> Callable[[], None]:
    generator = np.random.default_rng(OTHER_SEED)

    def meddle() -> None:
        observation = other.reset()
        for _ in range(2):
            observation, _, is_last, *_ = other.step(codec.random_action(observation, generator))
            if is_last:
                return

    return meddle


def _equal(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Per element of `first`. An episode that ended sooner differs from there on."""
    equal, shared = np.zeros(len(first), bool), min(len(first), len(second))
    equal[:shared] = first[:shared] == second[:shared]
    return equal
