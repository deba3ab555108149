"""Dreamer: model-based reinforcement learning.

The public surface is the commands, their config keys and the names below. Submodules are internal.
"""

import importlib
from typing import TYPE_CHECKING, Any

from dreamer.errors import DreamerError

if TYPE_CHECKING:
    from dreamer.api.fitting import fit
    from dreamer.api.policy import Policy, load_policy
    from dreamer.api.run import Run
    from dreamer.api.world import load_world_model

__version__ = "0.2.0"
__all__ = ["DreamerError", "Policy", "Run", "fit", "load_policy", "load_world_model"]

# Imported at first use, because helper processes start faster without torch.
_HOMES = {
    "fit": "fitting",
    "Run": "run",
    "Policy": "policy",
    "load_policy": "policy",
    "load_world_model": "world",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'dreamer' has no attribute '{name}'")
    return getattr(importlib.import_module(f"dreamer.api.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*globals(), *_HOMES]
