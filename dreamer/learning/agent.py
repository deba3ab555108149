"""A world model with its loss modules, and an actor and a critic that learn in it."""

from dreamer.models.agent import Agent

__all__ = ["Agent"]
