"""The cameras of a dm_control environment, and the observations that `env.obs` makes of them."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
from dm_env.specs import BoundedArray

from dreamer.envs.gl_contexts import mend_gl_contexts
from dreamer.envs.rendering import select_backend
from dreamer.errors import DreamerError
from dreamer.settings.config import EnvConfig

VIDEO_SIZE = 256
FREE_CAMERA = -1  # MuJoCo's own, for a model that has none.


class Cameras:
    def __init__(self, env: Any, config: EnvConfig) -> None:
        self._env, self._config = env, config
        self._opened: dict[tuple[int, ...], Any] = {}
        self._model: Any = None
        observed = config.camera if config.obs != "state" else []
        # By observation key.
        self.ids = {"image" if len(observed) == 1 else f"image_{each}": each for each in observed}

    def specs(self, state_specs: Any) -> Any:
        """The specs of what `beside` returns."""
        picture = BoundedArray((*self._config.height_width, 3), np.uint8, 0, 255)
        return self._joined(state_specs, dict.fromkeys(self.ids, picture))

    def beside(self, state: Any) -> Any:
        """The observation that `env.obs` asks for, given the environment's own."""
        size = self._config.height_width
        return self._joined(state, {key: self._picture(n, *size) for key, n in self.ids.items()})

    def film(self) -> np.ndarray:
        """A frame for a video."""
        return self._picture(self._config.camera[0], VIDEO_SIZE, VIDEO_SIZE)

    def close(self) -> None:
        self._opened.clear()
        with suppress(AttributeError, ReferenceError):  # It has none, or has freed it itself.
            self._env.physics.free()  # Left to the exit, OSMesa prints tracebacks.

    def _joined(self, state: Any, pictures: dict[str, Any]) -> Any:
        if self._config.obs != "both":
            return pictures or state
        state = state if isinstance(state, Mapping) else {"state": state}
        for key in state.keys() & pictures.keys():
            raise DreamerError(f"{self._config.name} observes '{key}' already; use env.obs=state.")
        return {**state, **pictures}

    def _picture(self, *view: int) -> np.ndarray:
        """uint8 [height, width, 3], for a `view` of camera, height and width."""
        physics = getattr(self._env, "physics", None)
        if physics is None:
            raise DreamerError(f"{self._config.name} gives no pixels or video: it has no physics.")
        if physics.model is not self._model:  # Composer builds a new one for each episode.
            self._model, self._opened = physics.model, {}
        if view not in self._opened:
            self._opened[view] = self._open(physics, *view)
        return np.array(self._opened[view].render())  # The camera reuses its buffer.

    def _open(self, physics: Any, index: int, height: int, width: int) -> Any:
        import mujoco
        from dm_control.mujoco import Camera

        select_backend(needed=True)  # A wrapper may film a task that is learnt from state.
        mend_gl_contexts()
        config, count = self._config, physics.model.ncam
        if index >= max(1, count):
            raise DreamerError(f"env.camera must be below {max(1, count)} for {config.name}.")
        if config.cheap_rendering:
            cheapen(physics.model.vis.quality, coarse=config.coarse_shapes and bool(self.ids))
        camera = Camera(physics, height, width, index if count else FREE_CAMERA)
        if config.cheap_rendering:
            camera.scene.flags[mujoco.mjtRndFlag.mjRND_SHADOW] = False
            camera.scene.flags[mujoco.mjtRndFlag.mjRND_REFLECTION] = False
        return camera


def cheapen(quality: Any, coarse: bool) -> None:
    """Change a model's `vis.quality`, before its first picture."""
    quality.shadowsize = 0
    if coarse:
        # Software spends its time on faces smaller than a pixel. Multisampling stays, since it
        # shows movements that are smaller than one.
        quality.numslices, quality.numstacks, quality.numquads = 8, 4, 1
    else:
        quality.offsamples = 0
