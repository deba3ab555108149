"""A folder of episode files, as a source. docs/data.md describes them."""

import dataclasses
import json
import logging
import math
import os
import re
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tokenize import TokenError

import numpy as np
from numpy.lib import format as npy

from dreamer.data.episodes import Arrays, Episodes, Misfit, split_episodes, standard_key
from dreamer.data.inference import infer_spaces
from dreamer.data.sources import blaming, read_episodes
from dreamer.data.tasks import Task
from dreamer.envs import routing
from dreamer.errors import DreamerError, os_errors_as
from dreamer.settings.config import EnvConfig
from dreamer.settings.upgrade import upgrade
from dreamer.spaces import Spaces

log = logging.getLogger(__name__)

SPACES, TASK = "spaces", "dreamer_task"  # The keys of their JSON, in the files that we write.


class EpisodeFiles:
    def __init__(self, path: Path, env: EnvConfig) -> None:
        self._env, self._keys = env, dict[Path, list[str]]()
        self._unread: set[str] = set()  # Names in `env.exclude` of what is not numbers.
        self.steps = self.working_bytes = 0
        self.tasks: list[Task] = []
        for file in _find_files(path, set()):
            with _explained(file):
                self._index(file)
        if not self._keys:
            raise DreamerError(
                f"data.path={path} has no episodes. Give a folder of .npz episode files, a run "
                "directory, or the folder of one Minari dataset."
            )

    def describe(self) -> tuple[Spaces, int | None]:
        first = next(iter(self._keys))
        repeat = self._load(first).action_repeat
        with _explained(first), np.load(first, allow_pickle=False) as archive:
            stated = str(archive[SPACES]) if SPACES in archive else None
        if stated is None:
            exclude = [name for name in self._env.exclude if name not in self._unread]
            env = dataclasses.replace(self._env, exclude=exclude)
            return infer_spaces(map(self._load, self._keys), env), repeat
        try:
            spaces = Spaces.from_json(upgrade({"spaces": json.loads(stated)})["spaces"])
        except (ValueError, KeyError, TypeError):
            raise DreamerError(
                f"{first}: '{SPACES}' is not as we write it. Leave it out."
            ) from None
        observations = routing.route(list(spaces.observations), self._env)
        return dataclasses.replace(spaces, observations=observations), repeat

    def read(self, spaces: Spaces, repeat: int, time_limit: int | None, rows: Arrays) -> int:
        parts = ((str(file), self._load(file)) for file in self._keys)
        return read_episodes(parts, spaces, repeat, time_limit, rows)

    def _index(self, file: Path) -> None:
        """Sizes, from the arrays' headers alone."""
        keys, steps, nbytes = [], 0, 0
        with zipfile.ZipFile(file) as archive:
            names = [name.removesuffix(".npy") for name in archive.namelist()]
            for name, member in zip(names, archive.namelist(), strict=True):
                if name == TASK:
                    self.tasks.append(json.loads(str(npy.read_array(archive.open(member)))))
                if not (key := standard_key(name)):
                    continue
                with archive.open(member) as stream:
                    old = npy.read_magic(stream) == (1, 0)
                    read = npy.read_array_header_1_0 if old else npy.read_array_header_2_0
                    shape, _, dtype = read(stream)
                if dtype.kind not in "fiub" and (unwanted := self._excluding(key)):
                    self._unread |= unwanted
                    continue
                if dtype.hasobject:
                    raise Misfit(
                        f"'{name}' holds Python objects, which are never unpickled. Save an array "
                        f"of numbers, or one for each key of a dict, such as '{key}.angle'."
                    )
                keys.append(name)
                nbytes += math.prod(shape) * dtype.itemsize
                steps += math.prod(shape) * (key == "rewards")
        if keys:
            self._keys[file] = keys
            self.steps, self.working_bytes = self.steps + steps, max(self.working_bytes, nbytes)
        else:
            log.warning("Skipping %s, which has no episode, only: %s.", file, ", ".join(names))

    def _excluding(self, key: str) -> set[str]:
        role, _, name = key.partition(".")
        return {x for x in self._env.exclude if "observations" in role and routing.covers(x, name)}

    def _load(self, file: Path) -> Episodes:
        with _explained(file), np.load(file, allow_pickle=False) as archive:
            arrays = {key: archive[key] for key in self._keys[file]}
        with blaming(file):
            return split_episodes(arrays)


def _find_files(path: Path, seen: set[str]) -> list[Path]:
    """In subfolders too, in the order of any numbers in their names, and once despite links."""
    if (real := os.path.realpath(path)) in seen:
        return []
    seen.add(real)
    if not path.is_dir():
        return [path] * (path.suffix.lower() == ".npz")
    files = []
    for entry in sorted(path.iterdir(), key=_by_numbers):
        if not entry.name.startswith((".", "__MACOSX")):
            files += _find_files(entry, seen)
    return files


def _by_numbers(path: Path) -> list[str | int]:
    return [int(text) if i % 2 else text for i, text in enumerate(re.split(r"(\d+)", path.name))]


@contextmanager
def _explained(file: Path) -> Iterator[None]:
    try:
        with os_errors_as(f"Cannot read {file}."), blaming(file):
            yield
    except (
        zipfile.BadZipFile,
        zlib.error,
        EOFError,
        ValueError,
        RuntimeError,
        TokenError,
    ) as error:
        raise DreamerError(
            f"{file} is truncated, damaged or not an .npz file ({error}). Copy or save it again, "
            "or move it out of the folder."
        ) from None
