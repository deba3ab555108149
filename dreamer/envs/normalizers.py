"""Switches off Gymnasium's NormalizeObservation and NormalizeReward.

Their running statistics live in one instance, and are saved nowhere. So every instance, evaluation
and resume would have units of its own, which also drift under the rows in replay. The agent keeps
such statistics itself, with its weights.
"""

import copy
import functools
import logging
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium import vector, wrappers

from dreamer.envs.layers import layers
from dreamer.errors import DreamerError
from dreamer.settings.config import EnvConfig

log = logging.getLogger(__name__)

USUAL, LARGE = 0.5, 1e6  # Of normalised values, and of values in an environment's own units.


class Kind(NamedTuple):
    normalizers: tuple[type, type]  # For one environment, and for a batch.
    transforms: tuple[type, type]  # The wrappers that map these values.
    methods: tuple[str, str]  # By which they do so.

    @property
    def name(self) -> str:
        return self.normalizers[0].__name__


OBSERVATIONS = Kind(
    (wrappers.NormalizeObservation, wrappers.vector.NormalizeObservation),
    (gymnasium.ObservationWrapper, vector.VectorObservationWrapper),
    ("observation", "observations"),
)
REWARDS = Kind(
    (wrappers.NormalizeReward, wrappers.vector.NormalizeReward),
    (gymnasium.RewardWrapper, vector.VectorRewardWrapper),
    ("reward", "rewards"),
)


def settle_normalizers(env: Any, config: EnvConfig, trial: bool) -> tuple[str, ...]:
    """Returns the names of those that it switched off."""
    kinds = [REWARDS] if config.obs == "pixels" else [OBSERVATIONS, REWARDS]
    if not config.keep_normalizers:
        return bypass_normalizers(env, kinds)
    if not trial and any(_running(env, kind) for kind in kinds):
        _warn_of_kept()
    return ()


def bypass_normalizers(env: Any, kinds: list[Kind]) -> tuple[str, ...]:
    """With any clipping of their outliers, which would flatten values in other units."""
    for layer, _ in layers(env):
        if isinstance(layer, vector.AsyncVectorEnv):
            _check_copies(layer)
    found, bypassed = list[str](), list[Any]()
    for kind in kinds:
        for normalizer, outer in _running(env, kind):
            found.append(kind.name)
            transforms = [each for each in outer if isinstance(each, kind.transforms)]
            bypassed += [normalizer, *(each for each in transforms if _clips(each, kind))]
    for wrapper in bypassed:
        base = vector.VectorWrapper if isinstance(wrapper, vector.VectorEnv) else gymnasium.Wrapper
        wrapper.step = functools.partial(base.step, wrapper)
        wrapper.reset = functools.partial(base.reset, wrapper)
        wrapper._observation_space = wrapper._single_observation_space = None  # Those within.
    return tuple(dict.fromkeys(found))


@functools.cache
def _warn_of_kept() -> None:
    log.warning(
        "With env.keep_normalizers=true, each instance normalises by statistics of its own, so "
        "evaluation does not see what training saw. Train a new run without that setting."
    )


def _running(env: Any, kind: Kind) -> list[tuple[Any, tuple[Any, ...]]]:
    """Each with its outer wrappers. One that the user has frozen is the same in every instance."""
    return [
        (layer, outer)
        for layer, outer in layers(env)
        if isinstance(layer, kind.normalizers) and vars(layer)["_update_running_mean"]
    ]


def _clips(wrapper: Any, kind: Kind) -> bool:
    """Whether it only limits outliers. One that squashes all values cannot stay, nor be dropped."""
    batched = isinstance(wrapper, vector.VectorEnv)
    shape = wrapper.env.observation_space.shape if kind is OBSERVATIONS else ()
    shape = (wrapper.num_envs,) if batched and kind is REWARDS else shape

    def output(value: float) -> np.ndarray:
        spare = copy.deepcopy(wrapper, {id(wrapper.env): wrapper.env})  # It may have a state.
        return np.array(getattr(spare, kind.methods[batched])(np.full(shape, value)), float)

    try:
        zero, usual, large, negative = map(output, (0, USUAL, LARGE, -LARGE))
    except Exception:  # It maps no plain array, as one that builds a dict.
        return False
    far_slope = max(abs(large - zero).max(), abs(negative - zero).max()) / LARGE
    if isinstance(wrapper, kind.normalizers) or far_slope >= abs(usual - zero).max() / USUAL / 100:
        return False
    if (usual == USUAL).all() and not zero.any():
        return True
    raise DreamerError(
        f"{type(wrapper).__name__} squashes the values of {kind.name}, whose statistics differ in "
        "every instance. Remove both wrappers: the agent scales observations and rewards itself."
    )


def _check_copies(batch: Any) -> None:
    has = batch.call("has_wrapper_attr", "update_running_mean")
    if any(has) and (not all(has) or any(batch.get_attr("update_running_mean"))):
        raise DreamerError(
            "The copies of an AsyncVectorEnv have NormalizeObservation or NormalizeReward, whose "
            "statistics differ in every process. Remove them: the agent scales observations and "
            "rewards itself."
        )
