"""Dreamer: model-based reinforcement learning.

The public surface is the commands, their config keys and `load_policy`. Submodules are internal.
"""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from dreamer.api.policy import Policy

__all__ = ["load_policy"]


def load_policy(run_dir: str | Path) -> Policy:
    """Load the newest sound checkpoint of a run as a deterministic, recurrent policy on the CPU."""
    # Not at the top: helper processes start faster without torch.
    from dreamer.api.policy import Policy

    return Policy.load(run_dir)
