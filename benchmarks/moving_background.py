"""Walker-walk before a coloured backdrop that drifts, whatever the walker does.

python -m dreamer.train env=gym env.factory=benchmarks.moving_background:Walker \
    env.obs=pixels env.action_repeat=2
"""

from typing import Any

import gymnasium
import numpy as np
from PIL import Image

from dreamer.envs.cameras import cheapen

SIDE = 64
BLOB = 12  # Pixels between the backdrop's random colours.
BLOBS = 32  # Along each side of it.
SPEED = 0.5  # Pixels per frame, along each axis.
PERSISTENCE = 0.98  # Of its velocity, per frame.


class Walker(gymnasium.Env[Any, Any]):
    """Each episode has a new backdrop. The floor stays, since it shows the walker's speed.

    The backdrop's colours blend into each other or, if `sharp`, meet as tiles.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 40}  # noqa: RUF012
    action_space = gymnasium.spaces.Box(-1, 1, (6,))
    observation_space = gymnasium.spaces.Box(0, 1, (1,))  # Only what it renders is of use.

    def __init__(self, render_mode: str = "rgb_array", sharp: bool = False) -> None:
        import mujoco
        from dm_control import suite
        from dm_control.mujoco import Camera

        self.render_mode, self._env = render_mode, suite.load("walker", "walk")
        self._resampling = Image.Resampling.NEAREST if sharp else Image.Resampling.BICUBIC
        # Multisampling would blend the walker's edge with black, and so outline it.
        cheapen(self._env.physics.model.vis.quality, coarse=False)
        self._camera = Camera(self._env.physics, SIDE, SIDE, 0)
        for name in ("SHADOW", "REFLECTION", "SKYBOX", "HAZE"):
            self._camera.scene.flags[getattr(mujoco.mjtRndFlag, f"mjRND_{name}")] = False

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        self._env.task.random.seed(self.np_random.integers(2**32))
        self._env.reset()
        colours = Image.fromarray(self.np_random.integers(256, size=(BLOBS, BLOBS, 3), dtype="u1"))
        self._backdrop = np.asarray(colours.resize((BLOB * BLOBS,) * 2, self._resampling))
        self._corner, self._velocity = np.zeros(2), self.np_random.normal(0, SPEED, 2)
        return np.zeros(1, np.float32), {}

    def step(self, action: Any) -> Any:
        push = self.np_random.normal(0, SPEED * (1 - PERSISTENCE**2) ** 0.5, 2)
        self._velocity = PERSISTENCE * self._velocity + push
        self._corner += self._velocity
        step = self._env.step(action)
        return np.zeros(1, np.float32), step.reward, False, step.last(), {}

    def render(self) -> Any:
        picture = self._camera.render()
        rows, columns = (self._corner.astype(int)[:, None] + np.arange(SIDE)) % (BLOB * BLOBS)
        drawn = picture.any(-1, keepdims=True)  # With no sky, the rest is black.
        return np.where(drawn, picture, self._backdrop[np.ix_(rows, columns)])

    def close(self) -> None:
        self._env.physics.free()
