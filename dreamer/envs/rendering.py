"""Finding a way to render without a display.

dm_control reads MUJOCO_GL once, at import, and a broken backend can crash the process, so each
candidate is tried in a subprocess.
"""

import functools
import os
import subprocess
import sys
from typing import NamedTuple

from dreamer.errors import DreamerError

PROBE_TIMEOUT = 60
PROBE = """
from dm_control import mujoco
from OpenGL import GL
physics = mujoco.Physics.from_xml_string("<mujoco/>")
physics.render(8, 8)
with physics.contexts.gl.make_current() as context:
    print(context.call(GL.glGetString, GL.GL_RENDERER).decode())
physics.free()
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
    """Call before importing dm_control. Later environments and children inherit the choice."""
    if needed:
        os.environ["MUJOCO_GL"], os.environ[OUR_CHOICE] = find_renderer()
    elif not os.environ.get("MUJOCO_GL"):  # Left unset, dm_control looks for a window system.
        os.environ["MUJOCO_GL"], os.environ[OUR_CHOICE] = "disable", ""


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
