"""Atomic, checksummed checkpoints. docs/runs.md describes the format."""

import hashlib
import json
import logging
import operator
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from dreamer.errors import DreamerError, explain, user_path
from dreamer.runs.directory import MARKER
from dreamer.runs.files import sync_directory, write_durably
from dreamer.runs.journal import entry_files
from dreamer.runs.tensor_files import Damaged, read_tensors, verify, write_tensors
from dreamer.settings.config import Config
from dreamer.settings.schema import parse
from dreamer.settings.upgrade import FORMAT, upgrade
from dreamer.spaces import Spaces

log = logging.getLogger(__name__)

KEPT = 2
MANIFEST, TENSORS = "manifest.json", "learner.safetensors"


class Checkpoint(NamedTuple):
    path: Path
    content: dict[str, Any]

    @property
    def config(self) -> Config:
        return parse(Config, self.content["config"])

    @property
    def spaces(self) -> Spaces:
        return Spaces.from_json(self.content["spaces"])

    @property
    def rows_per_stream(self) -> int:
        """Held by the fullest replay stream."""
        states = [entry["state"] for entry in self.content["replay"]]
        return int(
            max(max(map(operator.sub, state["cursor"], state["oldest"])) for state in states)
        )

    def tensors(self) -> dict[str, Tensor]:
        return dict(upgrade({"tensors": read_tensors(self.path / TENSORS)})["tensors"])


class Checkpoints:
    def __init__(self, run_dir: Path) -> None:
        self.directory, self.replay = run_dir / "checkpoints", run_dir / "replay"

    def newest_intact(self) -> Checkpoint | None:
        """None if there are no checkpoints at all. Replay is checked as it is read."""
        problems = []
        for path in reversed(self._complete()):
            try:
                checkpoint = self._open(path)
            except Damaged as damage:
                problems.append(f"checkpoint {path.name} is damaged ({damage})")
                continue
            if problems:
                log.warning("Falling back to checkpoint %s: %s.", path.name, "; ".join(problems))
            return checkpoint
        if problems:
            raise DreamerError(
                f"No sound checkpoint in {self.directory}: {'; '.join(problems)}. "
                "Restore the files from a backup, or train into another run_dir."
            )
        return None

    def set_aside_newer(self, checkpoint: Checkpoint) -> None:
        """Rename damaged successors, which must not count among those kept."""
        for path in self._complete():
            if path.name > checkpoint.path.name:
                path.rename(path.with_suffix(".damaged"))

    def write(self, content: dict[str, Any], tensors: Mapping[str, Tensor]) -> None:
        """Renaming the finished folder is the one step that makes a checkpoint exist."""
        self.directory.mkdir(exist_ok=True)
        taken = [int(path.stem) for path in self.directory.iterdir() if path.stem.isdigit()]
        partial = self.directory / f"{max(taken, default=0) + 1:08d}.partial"
        partial.mkdir()
        content = content | {
            "format": FORMAT,
            "tensors_sha256": write_tensors(partial / TENSORS, tensors),
        }
        text = json.dumps(content)
        write_durably(
            partial / MANIFEST, f'{{"sha256": "{_sha256(text)}", "content": {text}}}\n'.encode()
        )
        partial.rename(partial.with_suffix(""))
        sync_directory(self.directory)

    def prune(self) -> None:
        """Remove old checkpoints, what unfinished saves left, and replay files that none needs."""
        for path in self._complete()[:-KEPT]:
            path.rename(path.with_suffix(".partial"))  # Never a half-deleted checkpoint.
        for path in self.directory.glob("*.partial"):
            shutil.rmtree(path)
        needed: set[str] = set()
        for path in self._complete():
            try:
                needed.update(*map(entry_files, _read_manifest(path)["replay"]))
            except Damaged:
                continue
        for path in self.replay.glob("*.safetensors*"):
            if path.name not in needed:
                path.unlink()

    def _complete(self) -> list[Path]:
        # Not `glob`, to which a folder that may not be read is an empty one.
        paths = self.directory.iterdir() if self.directory.exists() else ()
        return sorted(path for path in paths if path.name.isdigit())

    def _open(self, path: Path) -> Checkpoint:
        content = _read_manifest(path)
        if content["format"] > FORMAT:
            raise DreamerError(
                f"{path} has format {content['format']}, and this release reads up to {FORMAT}. "
                "Upgrade dreamer."
            )
        verify(path / TENSORS, content["tensors_sha256"])
        return Checkpoint(path, upgrade(content))


def _read_manifest(path: Path) -> dict[str, Any]:
    try:
        manifest = json.loads((path / MANIFEST).read_bytes())
        if manifest["sha256"] == _sha256(json.dumps(manifest["content"])):
            return dict(manifest["content"])
    except (FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError):
        raise Damaged(f"{MANIFEST} cannot be read") from None
    raise Damaged(f"{MANIFEST} fails its checksum")


def _sha256(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def load_newest(run_dir: str | Path) -> Checkpoint:
    """For using a trained agent, which needs no replay."""
    path = user_path(run_dir)
    try:
        checkpoint = Checkpoints(path).newest_intact()
    except OSError as error:
        raise DreamerError(f"Cannot read run_dir {path}. {explain(error)}") from None
    if checkpoint:
        return checkpoint
    if (path / MARKER).exists():
        raise DreamerError(
            f"run_dir {path} has no checkpoint yet. Training saves one every "
            "checkpoint.every_seconds, on SIGUSR1, and when it stops."
        )
    cause = "has no checkpoint" if path.exists() else "does not exist"
    raise DreamerError(f"run_dir {path} {cause}. Give the run directory that training printed.")
