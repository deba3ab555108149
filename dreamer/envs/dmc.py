"""The DeepMind Control Suite."""

import logging
import math
import pickle
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

import numpy as np

from dreamer.envs import routing
from dreamer.envs.cameras import Cameras
from dreamer.envs.protocol import Transition
from dreamer.envs.rendering import select_backend
from dreamer.errors import DreamerError, suggest
from dreamer.settings.config import EnvConfig
from dreamer.spaces import Field, Spaces


class ControlSuite:
    """A task of the suite (Tassa et al., 2018), without what dm_control spends on each frame."""

    def __init__(self, config: EnvConfig, seed: int, video: bool = False) -> None:
        self._config = config
        self._env = load_task(config, seed, video)
        self._cameras = Cameras(self._env, config)
        self.seconds_per_step = self._env.control_timestep() * config.action_repeat
        self.time_limit = round(limit) if (limit := self._env._step_limit) < math.inf else None
        specs = self._cameras.specs(self._env.observation_spec())
        fields = [
            Field((key,), "image", spec.shape, "uint8", (0,), (255,))
            if key in self._cameras.ids
            else Field((key,), "vector", spec.shape, spec.dtype.name)
            for key, spec in specs.items()
        ]
        spec = self._env.action_spec()
        action = routing.box_action((), spec.shape, spec.dtype, spec.minimum, spec.maximum, config)
        self.spaces = Spaces(routing.route(fields, config), (action,))
        # dm_control would observe every frame. We need an action's last, and from pixels none.
        task = self._env.task
        self._observe_state, task.get_observation = task.get_observation, lambda physics: {}
        _remember_names(self._env.physics.named.data)
        self._env.physics.step = _lean_step(self._env.physics)

    def reset(self) -> Any:
        self._env.reset()
        return self._observe()

    def step(self, action: Any) -> Transition:
        reward, frames = 0.0, 0
        while True:
            step = self._env.step(action)
            reward, frames = reward + step.reward, frames + 1
            if frames == self._config.action_repeat or step.last():
                # A time limit ends with discount 1.
                return Transition(self._observe(), reward, step.last(), step.discount == 0, frames)

    def render(self) -> np.ndarray:
        return self._cameras.film()

    def close(self) -> None:
        self._cameras.close()

    def _observe(self) -> Any:
        state = {} if self._config.obs == "pixels" else self._observe_state(self._env.physics)
        return self._cameras.beside(state)


class _Remembering:
    """A field of `physics.named.data` that looks each name up once, not at every frame."""

    def __init__(self, indexer: Any) -> None:
        self._indexer, self._array = indexer, indexer._field
        self._indices: dict[Any, Any] = {}

    def __getitem__(self, key: Any) -> Any:
        try:
            return self._array[self._indices[key]]
        except KeyError:
            name = key
        except TypeError:  # Lists have no hash.
            name = pickle.dumps(key)
        if name not in self._indices:
            self._indices[name] = self._indexer._convert_key(key)
        return self._array[self._indices[name]]

    def __setitem__(self, key: Any, value: Any) -> None:
        self._indexer[key] = value

    def __getattr__(self, name: str) -> Any:
        return getattr(self._indexer, name)


def _remember_names(fields: Any) -> None:
    for name, indexer in fields._asdict().items():
        setattr(type(fields), name, _Remembering(indexer))  # The class is this simulation's own.


def _lean_step(physics: Any) -> Callable[..., None]:
    """`physics.step`, with its look-ups done once, and its costly check only after a warning."""
    import mujoco

    model, data = physics.model.ptr, physics.data.ptr
    warnings = data.warning.number
    # Half of the first substep is already done, which only the Runge-Kutta method cannot use.
    resumes = int(model.opt.integrator != mujoco.mjtIntegrator.mjINT_RK4)

    def step(nstep: int = 1) -> None:
        before = warnings.tobytes()
        if resumes:
            mujoco.mj_step2(model, data)
        mujoco.mj_step(model, data, nstep - resumes)
        mujoco.mj_step1(model, data)
        if (after := warnings.tobytes()) != before:
            warnings[:] = np.frombuffer(before, warnings.dtype)
            with physics.check_invalid_state():
                warnings[:] = np.frombuffer(after, warnings.dtype)

    return step


def require_suite() -> None:
    """The fix leaves out labmaze, which lacks wheels for new Pythons, and the suite never uses."""
    if not find_spec("dm_control"):
        raise DreamerError(
            "dm_control is not installed. Run pip install mujoco dm-tree lxml scipy && "
            "pip install --no-deps dm_control; or name another task, as in env=gym env.id=Name-v0."
        )


def load_task(config: EnvConfig, seed: int, video: bool) -> Any:
    require_suite()
    # quadruped-escape uploads its terrain to a GL context.
    select_backend(needed=video or config.obs != "state" or config.name == "quadruped-escape")
    from dm_control import suite

    # MuJoCo warns about the suite's own model files at every load, and we report divergence.
    logging.getLogger("absl").setLevel(logging.ERROR)
    tasks = suite.TASKS_BY_DOMAIN
    # Settings arrive in lower case, and humanoid_CMU is not.
    domain = {name.lower(): name for name in tasks}.get(str(config.domain).lower())
    if domain is None:
        raise DreamerError(
            f"env.domain cannot be '{config.domain}'. {suggest(config.domain, tasks)}"
        )
    if config.task not in tasks[domain]:
        hint = suggest(config.task, tasks[domain])
        raise DreamerError(f"env.task cannot be '{config.task}' for {config.domain}. {hint}")
    try:
        return suite.load(domain, config.task, task_kwargs={**config.kwargs, "random": seed})
    except TypeError as error:
        raise DreamerError(f"env.kwargs do not suit {config.name}: {error}") from None
