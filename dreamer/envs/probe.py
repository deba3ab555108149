"""Try the environment once, in a subprocess, before anything expensive starts."""

import traceback
from contextlib import closing
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import numpy as np

from dreamer.config import EnvConfig
from dreamer.envs.codec import Codec, SpaceError, leaf, pick
from dreamer.envs.protocol import make_environment
from dreamer.envs.rendering import find_renderer, select_backend
from dreamer.errors import DreamerError
from dreamer.processes import Child, Failure
from dreamer.spaces import IMAGE_SIZE, Spaces


class Probe(NamedTuple):
    spaces: Spaces
    renderer: str | None


def probe_environment(config: EnvConfig, timeout: float, attempts: int) -> Probe:
    renderer = None
    if config.suite == "dmc" and config.obs == "pixels":
        select_backend(needed=True)  # Once, for all processes.
        renderer = str(find_renderer())
    child = Child("dreamer.envs.probe:_report", config, attempts)
    try:
        result = child.receive(timeout)
    finally:
        child.stop()
    if result is None:
        raise DreamerError(
            f"{config.name} did not reset and step within "
            f"collector.handshake_timeout={timeout:g} s."
        )
    if isinstance(result, Failure):
        raise DreamerError(
            result.reason if result.fatal else f"{config.name} does not start.\n{result.reason}"
        )
    return Probe(result, renderer)


def _report(connection: Connection, config: EnvConfig, attempts: int) -> None:
    for seed in range(attempts):
        try:
            return connection.send(_try(config, seed))
        except DreamerError:
            raise
        except Exception:
            details = traceback.format_exc().rstrip()
    raise DreamerError(
        f"{config.name} failed {attempts} times in a row. The last failure:\n{details}"
    )


def _try(config: EnvConfig, seed: int) -> Spaces:
    with closing(make_environment(config, seed)) as env:
        codec = Codec(env.spaces)
        _check(codec, env.reset())
        action = pick(codec.actions(np.zeros((1, env.spaces.action_size), np.float32)), 0)
        _check(codec, env.step(action).observation)
        return env.spaces


def _check(codec: Codec, observation: Any) -> None:
    spaces = codec.spaces
    scratch = {
        "vector": np.zeros((1, spaces.vector_size)),
        "category": np.zeros((1, len(spaces.category_classes))),
        "image": np.zeros((1, IMAGE_SIZE, IMAGE_SIZE, spaces.image_channels)),
    }
    codec.write(observation, scratch, 0)
    for field in spaces.observed("image") + spaces.observed("vector"):
        value = leaf(observation, field)
        if np.dtype(field.dtype).kind != "f" and value.dtype.kind == "f":
            raise SpaceError(
                f"Observation '{field.name()}' should have dtype {field.dtype}, "
                f"but has {value.dtype}."
            )
        # An image is scaled by its bounds, so values beyond them would be lost.
        if field.kind == "image" and field.high:
            low, high = field.low[0], field.high[0]
            slack = 0.01 * (high - low)
            if value.min() < low - slack or value.max() > high + slack:
                raise SpaceError(
                    f"Observation '{field.name()}' should lie in [{low:g}, {high:g}], "
                    f"but spans [{value.min():g}, {value.max():g}]."
                )
