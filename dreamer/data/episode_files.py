"""A file or a folder of logs, as a source. docs/data.md describes each format."""

import dataclasses
import logging
import os
from collections.abc import Callable
from pathlib import Path

import numpy as np

from dreamer.data.episodes import (
    Arrays,
    Episodes,
    Log,
    Named,
    NoEpisodes,
    blaming,
    by_numbers,
    key_of,
)
from dreamer.data.hdf5_files import open_hdf5
from dreamer.data.inference import infer_spaces
from dreamer.data.lerobot_datasets import is_lerobot, open_lerobot
from dreamer.data.npz_files import SPACES, TASK, is_excluded, open_npz, stated
from dreamer.data.sources import read_episodes
from dreamer.data.tables import open_table
from dreamer.data.tasks import Task
from dreamer.envs import routing
from dreamer.errors import DreamerError, os_errors_as
from dreamer.settings.config import Config
from dreamer.settings.upgrade import upgrade
from dreamer.spaces import Spaces

log = logging.getLogger(__name__)

READERS: dict[str, Callable[[Path, Config], Log]] = {
    ".npz": open_npz,
    **dict.fromkeys((".hdf5", ".h5"), open_hdf5),
    **dict.fromkeys((".csv", ".tsv", ".parquet"), open_table),
}
UNREAD = (".xlsx", ".xls", ".ods", ".pkl", ".pickle", ".npy", ".arrow", ".feather", ".gz", ".zip")
FORMATS = (
    "Give .npz, .csv, .parquet or .hdf5 files, a LeRobot or Minari dataset, or a run directory."
)
SHOWN = 3  # Notes.


class EpisodeFiles:
    def __init__(self, path: Path, config: Config) -> None:
        self._path, self._config, self._logs = path, config, dict[Path, Log]()
        self._only: list[tuple[str, Episodes]] = []  # The one part of a source, once it is parsed.
        skipped = []
        with os_errors_as(f"Cannot read data.path={path}."):
            files = _find_files(path, set())
        for file in files:
            reader = open_lerobot if file.is_dir() else READERS.get(file.suffix.lower())
            with blaming(file):
                try:
                    if reader is None:
                        raise NoEpisodes(f"such files are not read. {FORMATS}")
                    self._logs[file] = reader(file, config)
                except NoEpisodes as reason:
                    skipped.append(f"{file}: {reason}")
        if not self._logs:
            raise DreamerError(f"data.path={path} has no episodes. {(*skipped, FORMATS)[0]}")
        for text in skipped:
            log.warning("Skipping %s", text)
        tables = any(READERS.get(file.suffix.lower()) is open_table for file in self._logs)
        if config.data.columns.named and not tables:
            log.warning("data.columns is not used, as %s has no table.", path)
        self.steps = sum(each.steps for each in self._logs.values())
        self.working_bytes = max(each.working_bytes for each in self._logs.values())
        tasks = (stated(file, TASK) for file in self._logs if file.suffix.lower() == ".npz")
        self.tasks: list[Task] = [task for task in tasks if task]
        self.rewarded = True

    def describe(self) -> tuple[Spaces, int | None]:
        first, env = next(iter(self._logs)), self._config.env
        if first.suffix.lower() != ".npz" or not (given := stated(first, SPACES)):
            return infer_spaces((episodes for _, episodes in self._parts()), env)
        try:
            spaces = Spaces.from_json(upgrade({"spaces": given})["spaces"])
        except (ValueError, KeyError, TypeError):
            raise DreamerError(
                f"{first}: '{SPACES}' is not as we write it. Leave it out."
            ) from None
        observations = routing.route(list(spaces.observations), env)
        repeat = next(self._parts())[1].action_repeat
        return dataclasses.replace(spaces, observations=observations), repeat

    def count_rows(self) -> int:
        return sum(episodes.rows for _, episodes in self._parts())

    def read(self, spaces: Spaces, repeat: int, time_limit: int | None, rows: Arrays) -> int:
        parts = self._in_own_units(self._parts(announce=True), spaces)
        count, self._only = read_episodes(parts, spaces, repeat, time_limit, rows), []
        if not count:
            raise DreamerError(f"data.path={self._path} has no two observations in a row.")
        return count

    def _parts(self, announce: bool = False) -> Named:
        """All that have a step, each checked against the first, and the first table."""
        first, table, count = None, None, 0
        for part in self._only or (part for each in self._logs.values() for part in each.load()):
            origin, episodes = part
            if not episodes.rows:
                continue
            first, count = first or part, count + 1
            table = table or (part if episodes.columns else None)
            for earlier in filter(None, (first, table)):
                self._check_alike(earlier, part)
            self.rewarded = "rewards" in episodes.arrays
            if announce and episodes.note and count <= SHOWN:
                log.info("%s: %s", origin, episodes.note)
            yield part
        if first is None:
            raise DreamerError(
                f"data.path={self._path} has no step: no observation with an action, and then "
                "another. Look for a column that is blank throughout."
            )
        self._only = [first] if count == 1 else []

    def _check_alike(self, *parts: tuple[str, Episodes]) -> None:
        for (origin, one), (other_origin, other) in (parts, parts[::-1]):
            for key in sorted(self._keys(other) - self._keys(one)):
                name = key.partition(".")[2]
                optional = f", or set env.exclude=[{name}]" * key.startswith("observations.")
                raise DreamerError(
                    f"{origin}: '{key}' is missing, which {other_origin} has. Save it in every "
                    f"file{optional}, or move one of them out."
                )
            if one.columns and other.columns and one.columns != other.columns:
                raise DreamerError(
                    f"{origin} has the columns {', '.join(one.columns)}, and {other_origin} "
                    f"{', '.join(other.columns)}. List them in data.columns.observations and "
                    "data.columns.actions."
                )
            if one.period and other.period and one.period > 1.25 * other.period:
                raise DreamerError(
                    f"{origin} has a step every {one.period:g}, and {other_origin} every "
                    f"{other.period:g}. Resample them to one rate, or move one of them out."
                )

    def _keys(self, episodes: Episodes) -> set[str]:
        """Those that all parts must share. An environment says for itself which it needs."""
        keys = {*episodes.arrays, *episodes.cameras}
        if self._config.env.suite != "none":
            return keys & {"rewards"}
        return {key for key in keys - {"action_masks"} if not is_excluded(key, self._config)}

    def _in_own_units(self, parts: Named, spaces: Spaces) -> Named:
        """Some tools log the agent's actions, and not those that the environment got."""
        rescaled, env = self._config.data.unit_actions, self._config.env
        known = env.suite != "none" or env.action_range
        fields = [f for f in spaces.acted("vector") if known and {*f.low, *f.high} != {-1, 1}]
        doubted, beyond = "", False
        for origin, episodes in parts:
            arrays = dict(episodes.arrays)
            for field in fields:
                key = key_of("actions", field.path)
                if key not in arrays or arrays[key][0].size != field.size:
                    continue  # It is refused as it is written.
                values = arrays[key].reshape(-1, field.size)
                beyond |= bool(abs(values).max() > 1 + 1e-5)
                if rescaled:
                    low, high = np.array(field.low), np.array(field.high)
                    arrays[key] = (low + (values + 1) / 2 * (high - low)).reshape(-1, *field.shape)
                elif rescaled is None and episodes.often_rescaled:
                    doubted = doubted or f"{origin}: {episodes.quoted(key)}"
            yield origin, dataclasses.replace(episodes, arrays=arrays)
        if doubted and not beyond:
            raise DreamerError(
                f"{doubted} stays within [-1, 1], to which Dreamer and Stable-Baselines3 rescale "
                "actions, and the bounds are others. Set data.unit_actions=true if it was "
                "rescaled, or data.unit_actions=false if it is in the environment's units."
            )


def _find_files(path: Path, seen: set[str]) -> list[Path]:
    """In subfolders too, in the order of any numbers in their names, and once despite links."""
    if (real := os.path.realpath(path)) in seen:
        return []
    seen.add(real)
    if not path.is_dir():
        return [path] * (path.suffix.lower() in (*READERS, *UNREAD))
    if is_lerobot(path):
        return [path]
    files = []
    for entry in sorted(path.iterdir(), key=lambda entry: by_numbers(entry.name)):
        if not entry.name.startswith((".", "__MACOSX")):
            files += _find_files(entry, seen)
    return files
