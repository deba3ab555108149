"""What the `env` argument of `fit` stands for, in settings."""

import dataclasses
import inspect
import re
import sys
from typing import Any

from dreamer.api.passing import passed
from dreamer.errors import DreamerError
from dreamer.settings.composition import CONFIGS


def env_settings(env: Any) -> dict[str, Any]:
    if env is None:
        return {"env": "none"}
    if not isinstance(env, str):
        if not callable(env):
            raise DreamerError(
                "env must be a name, or a class or function that makes an environment, because "
                f"training opens several. It is a {type(env).__name__}; pass lambda: ... instead."
            )
        return {"env": "gym", "env.factory": env}
    files = {path.stem for path in CONFIGS.glob("env/*.yaml")}
    if env.lower() in files:
        return {"env": env}
    if own := _registered_here(env):
        return {"env": "gym", "env.id": own}
    if re.search(r"-v\d+$|[:/]", env):
        return {"env": "gym", "env.id": env}
    domain, _, task = env.lower().partition("-")  # As runs and plots name a task.
    if not task:
        return {"env": env}  # A file of the user's, or a typo.
    if domain in files:
        return {"env": domain, "env.task": task}
    return {"env": "dmc", "env.domain": domain, "env.task": task}


def _registered_here(name: str) -> str | None:
    """An id that the caller has registered, in a form that does not need the registration."""
    gymnasium = sys.modules.get("gymnasium")
    spec = gymnasium and gymnasium.registry.get(name)
    if not gymnasium or not spec or f'id="{name}"' in inspect.getsource(gymnasium.envs):
        return None
    load = gymnasium.envs.registration.load_env_creator
    makers = {
        key: load(maker) if isinstance(maker, str) else maker
        for key in ("entry_point", "vector_entry_point")
        if (maker := getattr(spec, key))
    }
    return passed("env", name, dataclasses.replace(spec, **makers), next(iter(makers.values())))
