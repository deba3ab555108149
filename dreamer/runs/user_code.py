"""The code that a run names: keeping it, and importing none that a stranger chose.

Training with a piece of code leaves its hash in the user's own state folder. A stored run may use
what is listed there. A run cannot vouch for itself, as anyone can write its files.
"""

import dataclasses
import hashlib
import importlib.util
import logging
import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import quote

from dreamer.errors import DreamerError, explain
from dreamer.runs.files import write_durably
from dreamer.settings.config import Config
from dreamer.settings.imports import PASSED, Passed, named_code, replace_code

log = logging.getLogger(__name__)

EVERYTHING = ("env", "model", "learner")


def keep_code(config: Config, run_dir: Path) -> None:
    """For a run that is about to train."""
    for name, pickled in pickles(config).items():
        (run_dir / "code").mkdir(exist_ok=True)
        write_durably(run_dir / "code" / name, pickled)
    note_trust(config)


def pickles(config: Config) -> dict[str, bytes]:
    """Each object that was passed, by the name of its file."""
    pieces = named_code(dataclasses.asdict(config))
    return {_pickle_name(k, code): code.pickled for k, code in pieces if isinstance(code, Passed)}


def note_trust(config: Config) -> None:
    """For a run that is about to train."""
    settings = dataclasses.asdict(config)
    try:
        for key, code in named_code(settings):
            (mark := _mark(key, code, settings)).parent.mkdir(parents=True, exist_ok=True)
            mark.touch()
    except OSError as error:
        log.warning("Opening this run may need trust=true. %s", explain(error))


def admit_code(
    settings: Mapping[str, Any],
    run_dir: Path,
    trust: bool,
    sections: tuple[str, ...] = EVERYTHING,
    own: Collection[tuple[str, str]] = (),
    code: Path | None = None,
) -> dict[str, Any]:
    """A run's stored `settings`, fit to import the code in `sections`. Or a refusal.

    `own` is the code that the user has named just now, each piece after its key.
    `code` is the folder of the run's pickles.
    """
    foreign, folder = [], code or run_dir / "code"

    def admit(key: str, code: str) -> str:
        if not key.startswith(sections) or (key, code) in own:
            return code
        if str(code).startswith(PASSED):
            code = Passed.of(code, _read_pickle(folder, key, code))
        if not (
            trust
            or os.path.exists(_mark(key, code, settings))
            or (key == "env.id" and _is_users_gym_module(code, run_dir))
        ):
            foreign.append(f"{key}={code}")
        return code

    admitted = replace_code(settings, admit)
    if foreign:
        raise DreamerError(
            f"The run in {run_dir} names code that you have not trained with on this machine: "
            f"{', '.join(foreign)}. Opening it would run that code. If you trust whoever made the "
            "run, add trust=true."
        )
    return dict(admitted)


def _pickle_name(key: str, code: str) -> str:
    return f"{quote(f'{key}-{code.removeprefix(PASSED)}', safe='')}.pickle"


def _read_pickle(folder: Path, key: str, code: str) -> bytes:
    try:
        return (path := folder / _pickle_name(key, code)).read_bytes()
    except FileNotFoundError:
        raise DreamerError(
            f"{key}={code} needs {path}, which is missing. Restore it, or resume the run with "
            "fit and pass the object again."
        ) from None


def _mark(key: str, code: str, settings: Mapping[str, Any]) -> Path:
    # A factory such as gymnasium:make can be told to import more.
    arguments = sorted(map(repr, settings["env"]["kwargs"].items())) * (key == "env.factory")
    digest = hashlib.sha256(repr((key, code, arguments)).encode())
    digest.update(code.pickled if isinstance(code, Passed) else b"")
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    return Path(state, "dreamer", "trusted", digest.hexdigest())


def _is_users_gym_module(env_id: str, run_dir: Path) -> bool:
    """Whether `module:Name-v0` names environments that the user has, and that came with no run.

    Such ids worked without `trust` from the first release on. The source is read, not imported.
    """
    parts = env_id.rpartition(":")[0].split(".")
    if isinstance(env_id, Passed) or not parts[0] or "__main__" in parts:
        return False
    spec = importlib.util.find_spec(parts[0])
    places = (spec.submodule_search_locations or [spec.origin or ""]) if spec else []
    paths, run_dir = [Path(place).resolve() for place in places if place], run_dir.resolve()
    if any(path.is_relative_to(run_dir) or run_dir.is_relative_to(path) for path in paths):
        return False
    files = (file for path in paths for file in (path, *path.rglob("*.py")) if file.is_file())
    return any(b"gymnasium" in text and b"register" in text for text in map(Path.read_bytes, files))
