"""Any dm_env environment, as a Gymnasium one."""

import weakref
from collections.abc import Callable, Mapping
from typing import Any

import gymnasium
import numpy as np
from dm_env import specs

from dreamer.envs.cameras import Cameras
from dreamer.envs.deferred import Deferred
from dreamer.errors import DreamerError
from dreamer.settings.config import EnvConfig


class FromDmEnv(gymnasium.Env[Any, Any]):
    """It observes its cameras as the suite's own tasks do."""

    render_mode = "rgb_array"

    def __init__(self, env: Any, config: EnvConfig) -> None:
        self.dm_env = env
        self._made_with_seed = config.suite == "dmc"  # So it starts as it would unwrapped.
        self._cameras = Cameras(env, config)
        self._defers = bool(self._cameras.ids) and config.action_repeat > 1
        self._deferred: Callable[[], Deferred | None] = lambda: None
        self.action_space = _space(env.action_spec())
        self.observation_space = _space(self._cameras.specs(env.observation_spec()))
        if hasattr(env, "control_timestep"):
            self.metadata = {"render_fps": 1 / env.control_timestep()}

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        self._settle()
        seeded, self._made_with_seed = self._made_with_seed, False
        if seed is not None and not seeded:  # dm_env has no seeding; these are dm_control's.
            task = getattr(self.dm_env, "task", None)
            for random in getattr(task, "random", None), getattr(self.dm_env, "random_state", None):
                if isinstance(random, np.random.RandomState):
                    random.seed(seed)
        return self._cameras.beside(self.dm_env.reset().observation), {}

    def step(self, action: Any) -> Any:
        self._settle()
        step = self.dm_env.step(action)
        terminated = step.last() and bool(step.discount == 0)  # A time limit has discount 1.
        return self._observe(step), step.reward, terminated, step.last() and not terminated, {}

    def render(self) -> Any:
        return self._cameras.film()

    def close(self) -> None:
        self._settle()
        self.dm_env.close()
        self._cameras.close()

    def _observe(self, step: Any) -> Any:
        """Only a repeat's last frame is observed, unless a wrapper looks at the others."""
        if not self._defers:
            return self._cameras.beside(step.observation)
        observation = Deferred.of(lambda: self._cameras.beside(step.observation))
        self._deferred = weakref.ref(observation)
        return observation

    def _settle(self) -> None:
        """Before the scene changes, draw it for whoever has kept its observation for later."""
        if (kept := self._deferred()) is not None:
            kept.fill()


def _space(spec: Any) -> gymnasium.Space[Any]:
    spaces = gymnasium.spaces
    if isinstance(spec, Mapping):  # As pairs, which Gymnasium leaves in their order.
        return spaces.Dict([(key, _space(part)) for key, part in spec.items()])
    if isinstance(spec, tuple | list):
        return spaces.Tuple(map(_space, spec))
    if isinstance(spec, specs.DiscreteArray):
        return spaces.Discrete(spec.num_values)
    if isinstance(spec, specs.StringArray):
        return spaces.Text(1)  # Which is refused by name, unless it is in env.exclude.
    if not isinstance(spec, specs.Array):
        raise DreamerError(f"A dm_env spec must be one of dm_env.specs, not {spec!r:.60}.")
    if isinstance(spec, specs.BoundedArray):
        low, high = (np.broadcast_to(bound, spec.shape) for bound in (spec.minimum, spec.maximum))
        return spaces.Box(low, high, spec.shape, spec.dtype)
    if spec.dtype == bool:
        return spaces.Box(0, 1, spec.shape, spec.dtype)
    whole = spec.dtype.kind in "iu" and np.iinfo(spec.dtype)
    bounds: Any = (whole.min, whole.max) if whole else (-np.inf, np.inf)
    return spaces.Box(bounds[0], bounds[1], spec.shape, spec.dtype)
