"""Lets the GL contexts of Gymnasium and dm_control share a process.

Each library takes for granted that nobody else changes which context is current, and then draws in
another's, or in none. A renderer may sit at any depth of a user's environment or batch, so their
classes are mended: each makes its own context current whenever it uses it.
"""

import functools
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


def mend_gl_contexts() -> None:
    """Of the libraries that are loaded by now."""
    if module := sys.modules.get("gymnasium.envs.mujoco.mujoco_rendering"):
        _mend_gymnasium(module.OffScreenViewer)
    if module := sys.modules.get("dm_control._render.base"):
        _mend_dm_control(module.ContextBase)


@functools.cache
def _mend_gymnasium(viewer: Any) -> None:
    draw = viewer.render

    def render(self: Any, *arguments: Any, **options: Any) -> Any:
        self.make_context_current()
        return draw(self, *arguments, **options)

    def close(self: Any) -> None:
        # Left to the garbage collector, this would free the buffers of whoever is current then.
        if buffers := vars(self).pop("con", None):
            self.make_context_current()
            buffers.free()
        self.free()  # Gymnasium would terminate GLFW too, with all its contexts.

    viewer.render, viewer.close = render, close


@functools.cache
def _mend_dm_control(context: Any) -> None:
    enter = context.make_current

    @contextmanager
    def make_current(self: Any) -> Iterator[Any]:
        with enter(self) as executor:
            if self.thread is threading.current_thread():  # With OSMesa, it has one to itself.
                self._platform_make_current()
            yield executor

    context.make_current = make_current
