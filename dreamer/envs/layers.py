"""The wrappers of a Gymnasium environment, wherever a factory or a batch has put them."""

import time
import uuid
from collections.abc import Iterator
from typing import Any

import gymnasium
from gymnasium.vector import AsyncVectorEnv, VectorEnv


def layers(env: Any, outer: tuple[Any, ...] = ()) -> Iterator[tuple[Any, tuple[Any, ...]]]:
    """`env` and each environment that it holds, with all that lie around that one."""
    yield env, outer
    for held in list(vars(env).values()):
        for inner in held if isinstance(held, list | tuple) else [held]:
            if not isinstance(inner, gymnasium.Env | VectorEnv):
                break
            if inner not in (env, *outer):
                yield from layers(inner, (env, *outer))


def part_recorders(env: Any, trial: bool) -> None:
    """Give each `RecordVideo` file names of its own: every instance counts episodes from 0.

    A `trial` before the run records nothing.
    """

    def unique(prefix: str) -> str:
        return f"{prefix}-{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:6]}"

    silenced = ("episode_trigger", "step_trigger") if trial else ()
    for layer, _ in layers(env):
        if {"video_folder", "name_prefix"} <= vars(layer).keys():
            layer.name_prefix = unique(layer.name_prefix)
            vars(layer).update(dict.fromkeys(silenced))
        elif isinstance(layer, AsyncVectorEnv):  # Its copies are in other processes.
            recording = layer.call("has_wrapper_attr", "video_folder")
            if any(recording):
                default = ["rl-video"] * layer.num_envs  # Asking a copy that has none is fatal.
                given = layer.get_attr("name_prefix") if all(recording) else default
                layer.set_attr("name_prefix", list(map(unique, given)))
                for trigger in silenced:
                    layer.set_attr(trigger, None)
