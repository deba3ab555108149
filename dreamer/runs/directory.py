"""The run directory: telling it from other folders, and owning it."""

import dataclasses
import fcntl
import json
import logging
import os
import re
import tempfile
import time
import uuid
from pathlib import Path

import yaml

from dreamer.errors import DreamerError, explain, user_path
from dreamer.runs.files import write_durably
from dreamer.runs.user_code import keep_code
from dreamer.settings.config import Config
from dreamer.settings.imports import Passed

log = logging.getLogger(__name__)

MARKER, LOCK, CONFIG = "run.json", "run.lock", "config.yaml"
# What a fresh volume holds, or a launch that died before it wrote the marker.
HARMLESS = {LOCK, f"{MARKER}.partial", "lost+found", ".DS_Store"}
HARMLESS |= {"multirun.yaml", ".submitit", ".hydra", "train.log"}  # Hydra may be there first.

yaml.SafeDumper.add_representer(Passed, lambda dumper, name: dumper.represent_str(str(name)))


def choose_path(config: Config) -> Path:
    if config.run_dir is not None:
        return user_path(config.run_dir).absolute()
    name = (
        f"{config.env.name}-{config.recipe}-{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:4]}"
    )
    return Path("runs", re.sub(r"[^\w.-]", "_", name)).absolute()


def has_checkpoint(path: Path) -> bool:
    return any(path.glob(f"checkpoints/{'[0-9]' * 8}/manifest.json"))


def is_run(path: Path) -> bool:
    """False for a folder that is empty or absent. Anything else that is not a run is refused."""
    if not path.exists():
        return False
    if path.is_dir():
        if {entry.name for entry in path.iterdir()} <= HARMLESS:
            return False
        if _read_id(path) or has_checkpoint(path):  # A run outlives its marker.
            return True
    raise DreamerError(
        f"run_dir {path} exists and is not a dreamer run (it has no valid {MARKER}). "
        "Choose a new or empty directory."
    )


def _read_id(path: Path) -> str | None:
    try:
        return str(json.loads((path / MARKER).read_text())["dreamer_run"])
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return None


class RunDirectory:
    """Holds a lock until `close`. The kernel drops it if the process dies."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            is_run(path)
            path.mkdir(parents=True, exist_ok=True)
            self._lock = (path / LOCK).open("a")
        except OSError as error:
            raise DreamerError(f"Cannot write to run_dir {path}. {explain(error)}") from None
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._lock.close()
            raise DreamerError(
                f"Another trainer is using run_dir {path}. Stop it, or choose another."
            ) from None
        except OSError as error:  # Some cluster file systems have no locks.
            log.warning("Cannot lock run_dir (%s); start no second trainer in it.", error.strerror)
        existing = _read_id(path)
        # A wandb agent chooses the id, and a later resume has to find the same run.
        self.id = existing or os.environ.get("WANDB_RUN_ID") or uuid.uuid4().hex[:12]
        if existing is None:
            write_durably(path / MARKER, json.dumps({"dreamer_run": self.id}).encode())
        for folder in ("checkpoints", "videos"):
            (path / folder).mkdir(exist_ok=True)
        for folder in ("checkpoints", "replay"):  # Now, and not at the first save.
            if (path / folder).exists():
                _check_writable(path / folder)

    def write_config(self, config: Config) -> None:
        """With the code that it names, which has to be there first."""
        keep_code(config, self.path)
        write_durably(
            self.path / CONFIG, yaml.safe_dump(dataclasses.asdict(config), sort_keys=False).encode()
        )

    def close(self) -> None:
        self._lock.close()


def _check_writable(folder: Path) -> None:
    try:
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        error.filename = str(folder)
        raise DreamerError(f"Cannot save checkpoints. {explain(error)}") from None
