"""Finding a way to render without a display, and reading what is rendered.

dm_control reads MUJOCO_GL at import, and a broken backend can crash the process, so each
candidate is tried in a subprocess.
"""

import functools
import importlib
import os
import subprocess
import sys
from typing import Any, NamedTuple

import numpy as np

from dreamer.envs.codec import as_array
from dreamer.errors import DreamerError

PROBE_TIMEOUT = 60
# Without dm_control, which Gymnasium's MuJoCo tasks do not need.
PROBE = """
import mujoco
from OpenGL import GL
with mujoco.Renderer(mujoco.MjModel.from_xml_string("<mujoco/>"), 8, 8) as renderer:
    renderer.render()
    print(GL.glGetString(GL.GL_RENDERER).decode())
"""
# Set beside MUJOCO_GL when the choice was ours, so that it is not mistaken for the user's.
OUR_CHOICE = "DREAMER_RENDERER"


class Renderer(NamedTuple):
    backend: str
    name: str

    def __str__(self) -> str:
        return f"{self.backend}: {self.name}"


class NoRenderer(DreamerError):
    """No OpenGL backend works."""


def find_renderer() -> Renderer:
    """The user's MUJOCO_GL if it is set; otherwise EGL, then OSMesa (GLFW on macOS)."""
    backend, name = os.environ.get("MUJOCO_GL"), os.environ.get(OUR_CHOICE)
    if backend and name:
        return Renderer(backend, name)
    users = backend if name is None else None
    candidates = [users] if users else ["glfw"] if sys.platform == "darwin" else ["egl", "osmesa"]
    for candidate in candidates:
        if name := _probe(candidate):
            return Renderer(candidate, name)
    cause = (
        f"MUJOCO_GL={users} cannot render. Unset it, or install"
        if users
        else "No OpenGL library works. Install"
    )
    raise NoRenderer(
        f"{cause} one: apt-get install libosmesa6 (software), or libegl1 libgl1 (GPU)."
    )


def select_backend(needed: bool) -> None:
    """Call before dm_control is imported or draws. Children inherit the choice."""
    if needed:
        # In software, a small picture takes less time to draw than to hand to another thread.
        os.environ.setdefault("LP_NUM_THREADS", "0")
        os.environ["MUJOCO_GL"], os.environ[OUR_CHOICE] = find_renderer()
        loaded = sys.modules.get("dm_control._render")
        if loaded and os.environ["MUJOCO_GL"] != loaded.BACKEND:  # Until now it drew nothing.
            importlib.reload(loaded)
    elif not os.environ.get("MUJOCO_GL"):  # Left unset, dm_control looks for a window system.
        os.environ["MUJOCO_GL"], os.environ[OUR_CHOICE] = "disable", ""


def as_rgb(rendered: Any) -> np.ndarray:
    """uint8 [H, W, 3], from a frame or a list of frames in any of the usual forms."""
    if hasattr(rendered, "convert"):  # A Pillow image, which may have a palette.
        rendered = rendered.convert("RGB")
    frame = as_array(rendered)
    frame = frame[-1] if frame.ndim == 4 and len(frame) else frame
    frame = frame[..., None] if frame.ndim == 2 else frame
    if frame.ndim == 3 and frame.shape[-1] > 4:
        frame = np.moveaxis(frame, 0, -1)
    if frame.ndim != 3 or frame.shape[-1] > 4 or not frame.size or frame.dtype.kind not in "fiub":
        found = f"an array of shape {frame.shape}" if frame.ndim else f"{rendered!r:.40}"
        raise DreamerError(f"render() must return a picture [height, width, 3], not {found}.")
    frame = frame[..., :3] if frame.shape[-1] >= 3 else frame[..., [0, 0, 0]]
    if frame.dtype == np.uint8:
        return frame
    unit = frame.dtype.kind in "fb" and frame.max() < 1.5
    return (np.nan_to_num(frame) * (255.0 if unit else 1.0)).round().clip(0, 255).astype(np.uint8)


@functools.cache
def _probe(backend: str) -> str | None:
    try:
        result = subprocess.run(
            [sys.executable, "-c", PROBE],
            env=os.environ | {"MUJOCO_GL": backend},
            capture_output=True,
            text=True,
            timeout=PROBE_TIMEOUT,
        )
    except subprocess.TimeoutExpired:
        return None
    return result.stdout.strip().rpartition("\n")[2] if result.returncode == 0 else None
