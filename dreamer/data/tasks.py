"""Tells whether logged rewards were paid by the task that a run learns."""

import hashlib
import logging
import pprint
from collections.abc import Iterable
from typing import Any

from dreamer.settings.config import Config
from dreamer.settings.imports import Passed
from dreamer.settings.stored import unresolved

log = logging.getLogger(__name__)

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


def warn_of_other_rewards(logged: Iterable[Task], config: Config, path: str) -> None:
    ours, env = task_of(config), config.env
    keys = {key for theirs in logged for key, _ in theirs.items() ^ ours.items()}
    if keys and env.suite != "none":
        log.warning(
            "The logged rewards of %s were paid under other values of %s. They are learnt as "
            "those of %s, so if they differ, give the same settings or collect the data again.",
            path,
            ", ".join(sorted(keys)),
            env.name,
        )


def _content(value: Any) -> Any:
    """Every lambda that was passed has the same name."""
    if isinstance(value, list):
        return list(map(_content, value))
    return value.pickled if isinstance(value, Passed) else value
