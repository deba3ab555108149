"""Any Gymnasium environment."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np

from dreamer.config import EnvConfig
from dreamer.envs import routing
from dreamer.envs.protocol import Transition
from dreamer.errors import DreamerError, import_extra
from dreamer.spaces import Field, Spaces

gymnasium = import_extra("gymnasium", "gym")

Path = tuple[str | int, ...]
SUPPORTED = "Box, Discrete, MultiDiscrete, MultiBinary, Dict"


class Gymnasium:
    def __init__(self, config: EnvConfig, seed: int, video: bool = False) -> None:
        self._config = config
        self._seed: int | None = seed
        self._env = _make(config, renders=video or config.obs == "pixels")
        self.seconds_per_step = config.action_repeat / (self._env.metadata.get("render_fps") or 30)
        if config.obs == "pixels":
            self._env.reset(seed=seed)
            fields = [Field((), "image", self.render().shape, "uint8", (0,), (255,))]
        else:
            fields = [
                _observation(*leaf, config) for leaf in _leaves(self._env.observation_space, True)
            ]
        actions = tuple(_action(*leaf, config) for leaf in _leaves(self._env.action_space, False))
        self.spaces = Spaces(routing.route(fields, config), actions)

    def reset(self) -> Any:
        observation, _ = self._env.reset(seed=self._seed)
        self._seed = None
        return self._observe(observation)

    def step(self, action: Any) -> Transition:
        total, frames = 0.0, 0
        while True:
            observation, reward, terminated, truncated, _ = self._env.step(action)
            total, frames = total + np.asarray(reward, float).item(), frames + 1
            is_last = bool(terminated or truncated)
            if frames == self._config.action_repeat or is_last:
                return Transition(
                    self._observe(observation), total, is_last, bool(terminated), frames
                )

    def render(self) -> np.ndarray:
        try:
            return np.asarray(self._env.render())
        except gymnasium.error.DependencyNotInstalled as error:
            raise DreamerError(f"{self._config.id} cannot render: {error}") from None

    def close(self) -> None:
        self._env.close()

    def _observe(self, observation: Any) -> Any:
        return self.render() if self._config.obs == "pixels" else observation


def _make(config: EnvConfig, renders: bool) -> Any:
    def make(**extra: Any) -> Any:
        # Our own checks name the key at fault, and cover every step.
        return gymnasium.make(config.id, **{"disable_env_checker": True, **extra, **config.kwargs})

    try:
        env = make()
    except (gymnasium.error.Error, ModuleNotFoundError) as error:
        raise DreamerError(
            f"env.id={config.id} cannot be made: {' '.join(str(error).split())}"
        ) from None
    except TypeError as error:
        raise DreamerError(f"env.kwargs do not suit {config.id}: {error}") from None
    if not renders:
        return env
    modes = env.metadata.get("render_modes", ())
    env.close()
    if "rgb_array" not in modes:
        raise DreamerError(
            f"{config.id} has no rgb_array render mode, so it gives no pixels or video."
        )
    return make(render_mode="rgb_array")


def _leaves(space: Any, tuples: bool, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    if isinstance(space, gymnasium.spaces.Dict):
        for key, child in space.spaces.items():
            yield from _leaves(child, tuples, (*path, key))
    elif tuples and isinstance(space, gymnasium.spaces.Tuple):
        for index, child in enumerate(space.spaces):
            yield from _leaves(child, tuples, (*path, index))
    else:
        yield path, space


def _category(path: Path, space: Any) -> Field | None:
    if isinstance(space, gymnasium.spaces.Discrete):
        start, count = space.start, space.n
    elif isinstance(space, gymnasium.spaces.MultiDiscrete):
        start, count = space.start, space.nvec
    elif isinstance(space, gymnasium.spaces.MultiBinary):
        start, count = np.zeros(space.shape, int), 2
    else:
        return None
    low = np.ravel(start).astype(np.int64)
    high = low + np.ravel(count) - 1
    return Field(
        path,
        "category",
        tuple(map(int, space.shape)),
        space.dtype.name,
        tuple(low.tolist()),
        tuple(high.tolist()),
    )


def _observation(path: Path, space: Any, config: EnvConfig) -> Field:
    if isinstance(space, gymnasium.spaces.Box):
        return routing.box_observation(path, space.shape, space.dtype, space.low, space.high)
    if field := _category(path, space):
        binary = isinstance(space, gymnasium.spaces.MultiBinary)
        return dataclasses.replace(field, kind="vector", low=(0,), high=(1,)) if binary else field
    field = Field(path, "excluded", (), "object")
    if not any(routing.covers(name, field.name()) for name in config.exclude):
        raise DreamerError(
            f"Observation '{field.name()}' is a {type(space).__name__} space; expected {SUPPORTED} "
            f"or Tuple. Leave it out with env.exclude=[{field.name()}]."
        )
    return field


def _action(path: Path, space: Any, config: EnvConfig) -> Field:
    if isinstance(space, gymnasium.spaces.Box):
        return routing.box_action(path, space.shape, space.dtype, space.low, space.high, config)
    if field := _category(path, space):
        return field
    name = ".".join(map(str, path)) or "action"
    raise DreamerError(
        f"Action '{name}' is a {type(space).__name__} space; expected one of {SUPPORTED}. "
        "Wrap the environment to convert it."
    )
