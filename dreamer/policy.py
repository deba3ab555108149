"""`dreamer.Policy`, under the name that the first release gave it."""

from dreamer.api.policy import Policy

__all__ = ["Policy"]
