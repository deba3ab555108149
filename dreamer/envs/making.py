"""Construct a Gymnasium environment, single or batched, or say what stands in the way."""

import dataclasses
import importlib
import inspect
import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from dreamer.envs.games import GAMES
from dreamer.envs.mistakes import describe, users_frame
from dreamer.envs.rendering import NoRenderer, select_backend
from dreamer.errors import DreamerError, import_extra
from dreamer.settings.config import EnvConfig

gymnasium = import_extra("gymnasium", "gym")


class _MadeABatch(Exception):
    """Carries a VectorEnv out of `gymnasium.make`, which would refuse it and leave it open."""


def is_batched(env: Any) -> bool:
    return isinstance(env, gymnasium.vector.VectorEnv)


def make(config: EnvConfig, renders: bool, copies: int) -> Any:
    if config.suite != "gym":
        return _explained(config, GAMES[config.suite], config.task, **config.kwargs)
    if not renders:
        return _explained(config, _construct, config, config.kwargs, copies)
    with suppress(NoRenderer):  # Left to itself, MuJoCo opens a window. Others need no GL.
        select_backend(needed=True)
    return _explained(config, _construct_rendering, config, copies)


@contextmanager
def no_arguments() -> Iterator[None]:
    """An environment that parses the command line must not find ours there."""
    ours, sys.argv = sys.argv, sys.argv[:1]
    try:
        yield
    finally:
        sys.argv = ours


def _construct_rendering(config: EnvConfig, copies: int) -> Any:
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*not in the possible render_modes")
            return _construct(config, config.kwargs | {"render_mode": "rgb_array"}, copies)
    except TypeError as error:
        if "unexpected keyword argument 'render_mode'" not in str(error):
            raise
    return _construct(config, config.kwargs, copies)  # It may draw all the same.


def _construct(config: EnvConfig, kwargs: dict[str, Any], copies: int) -> Any:
    module, _, name = str(config.id).rpartition(":")
    if module:
        importlib.import_module(module)
    spec = gymnasium.registry.get(name)
    if spec and spec.vector_entry_point and (config.batched or not spec.entry_point):
        return gymnasium.make_vec(
            spec, vectorization_mode="vector_entry_point", **{"num_envs": copies, **kwargs}
        )
    if spec and spec.entry_point:
        create = spec.entry_point
        if isinstance(create, str):
            create = gymnasium.envs.registration.load_env_creator(create)
        if not (isinstance(create, type) and issubclass(create, gymnasium.Env)):
            spec = dataclasses.replace(
                spec, entry_point=_catching_batches(create, copies, config.batched)
            )
    try:
        # Our own checks name the key at fault, and cover every step.
        return gymnasium.make(spec or name, **{"disable_env_checker": True, **kwargs})
    except _MadeABatch as made:
        return made.args[0]


def _catching_batches(create: Any, copies: int, batched: bool) -> Any:
    def create_single(**kwargs: Any) -> Any:
        size = inspect.signature(create).parameters.get("num_envs")
        sized = size and (batched or isinstance(create, type) or size.default is size.empty)
        env = create(**{"num_envs": copies, **kwargs} if sized else kwargs)
        if is_batched(env):
            raise _MadeABatch(env)
        return env

    return create_single


def _explained(config: EnvConfig, construct: Any, /, *arguments: Any, **kwargs: Any) -> Any:
    """Raises a DreamerError where trying again cannot help."""
    start = f"{config.name} cannot be made"
    try:
        with no_arguments():
            return construct(*arguments, **kwargs)
    except SystemExit as error:
        raise DreamerError(
            f"{start}: it exited ({describe(error)}) If it needs a command line, note that it is "
            "given an empty one; take its options from env.kwargs instead."
        ) from None
    except gymnasium.error.Error as error:
        extra = "mujoco" if "mujoco" in str(error).lower() else None
        fix = f" Or run pip install '.[{extra}]' in the dreamer checkout." if extra else ""
        needed = isinstance(error, gymnasium.error.DependencyNotInstalled)
        raise DreamerError(f"{start}: {' '.join(str(error).split())}{fix * needed}") from None
    except (ImportError, SyntaxError) as error:
        raise DreamerError(f"{start}. {describe(error)}") from None
    except TypeError as wrapped:
        cause = wrapped.__cause__ or wrapped  # Gymnasium raises a copy, without the user's line.
        unknown = re.search(r"unexpected keyword argument '(\w+)'", str(cause))
        if unknown and unknown[1] in config.kwargs:
            raise DreamerError(f"env.kwargs do not suit {config.name}: {cause}.") from None
        missing = re.search(r"missing \d+ required .* '(\w+)'", str(cause))
        if missing and not users_frame(cause):
            raise DreamerError(f"{start}: {cause}. Give env.kwargs.{missing[1]}=VALUE.") from None
        raise DreamerError(f"{start}. {describe(cause)}") from None
