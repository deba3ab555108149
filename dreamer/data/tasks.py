"""Tells whether logged rewards were paid by the task that a run learns."""

import hashlib
import pprint
from collections.abc import Iterable
from typing import Any

from dreamer.errors import DreamerError
from dreamer.settings.config import Config
from dreamer.settings.imports import Passed
from dreamer.settings.stored import unresolved

# A short digest of each setting that may change the rewards. A value itself may be a secret.
Task = dict[str, str]


def task_of(config: Config) -> Task:
    env = unresolved(config)["env"]
    names = ("suite", "domain", "task", "id", "factory", "wrappers")
    settings = {f"env.{name}": env[name] for name in names}
    settings |= {f"env.kwargs.{k}": v for k, v in env["kwargs"].items() if k != "render_mode"}
    return {
        key: hashlib.sha256(pprint.pformat(_content(value)).encode()).hexdigest()[:6]
        for key, value in settings.items()
    }


def refuse_other_tasks(logged: Iterable[Task], config: Config, path: str) -> None:
    ours = task_of(config)
    if keys := {key for theirs in logged for key, _ in theirs.items() ^ ours.items()}:
        raise DreamerError(
            f"The logged rewards of {path} were paid under other values of "
            f"{', '.join(sorted(keys))}, so they may not be those of {config.env.name}. Give the "
            "same settings, or collect the data again; or, if these make no difference to the "
            "rewards, add data.same_rewards=true."
        )


def _content(value: Any) -> Any:
    """Every lambda that was passed has the same name."""
    if isinstance(value, list):
        return list(map(_content, value))
    return value.pickled if isinstance(value, Passed) else value
