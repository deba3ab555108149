"""An .npz file, given to the reader of its layout. Nothing is unpickled."""

import json
import math
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np
from numpy.lib import format as npy

from dreamer.data import dreamer_episodes
from dreamer.data.episodes import Log, Misfit, Named, NoEpisodes, blaming, standard_key
from dreamer.data.imitation_episodes import is_imitation_file, read_imitation_file
from dreamer.data.named_arrays import MARKS, split_episodes
from dreamer.envs import routing
from dreamer.errors import DreamerError, os_errors_as
from dreamer.settings.config import Config

SPACES, TASK = "spaces", "dreamer_task"  # The keys of their JSON, in the files that we write.


def open_npz(file: Path, config: Config) -> Log:
    """Sizes come from the arrays' headers alone."""
    with _explained(file), zipfile.ZipFile(file) as archive:
        members = {member.removesuffix(".npy"): member for member in archive.namelist()}
        for entry in archive.infolist():  # Or a damaged index would hide an optional array.
            archive.open(entry).close()
            if b"PK\1\2" in entry.comment + entry.extra:
                raise zipfile.BadZipFile("an entry of its index runs into the next")
        if not any(map(standard_key, members)):
            raise NoEpisodes(f"it has no episode, only: {', '.join(members)}.")
        optional = (*MARKS, *dreamer_episodes.OWN, *dreamer_episodes.observed_names([*members]))
        shapes, nbytes, unread = {}, 0, []
        for name, member in members.items():
            if not (key := standard_key(name)) and name not in (*optional, "indices"):
                continue
            with archive.open(member) as stream:
                old = npy.read_magic(stream) == (1, 0)
                read = npy.read_array_header_1_0 if old else npy.read_array_header_2_0
                shape, _, dtype = read(stream)
            if dtype.kind not in "fiub" and (not key or is_excluded(key, config)):
                unread += [key] if key else []
                continue
            if dtype.hasobject:
                raise Misfit(
                    f"'{name}' holds Python objects, which are never unpickled. Save an array "
                    f"of numbers, or one for each key of a dict, such as '{key}.angle'."
                )
            shapes[name], nbytes = shape, nbytes + math.prod(shape) * dtype.itemsize

    def load() -> Named:
        with _explained(file), np.load(file, allow_pickle=False) as archive:
            saved = {name: archive[name] for name in shapes}
        with blaming(file):
            if is_imitation_file(saved):
                episodes = read_imitation_file(saved)
            elif dreamer_episodes.is_dreamer_episode(saved):
                episodes = dreamer_episodes.read_dreamer_episode(saved, config.data.observed)
            else:
                episodes = split_episodes(saved, config.data.observed)
        yield str(file), replace(episodes, unread=tuple(unread))

    return Log(most_steps(shapes), nbytes, load)


def most_steps(shapes: dict[str, tuple[int, ...]]) -> int:
    """From the shapes of named arrays, which may be stacked."""
    counts = [0]
    for name, shape in shapes.items():
        role = (standard_key(name) or "").partition(".")[0]
        if role in ("actions", "rewards", "terminations", "dones"):
            counts.append(math.prod(shape[:1] if role == "actions" else shape))
    return max(counts)


def is_excluded(key: str, config: Config) -> bool:
    role, _, name = key.partition(".")
    return "observations" in role and any(routing.covers(x, name) for x in config.env.exclude)


def stated(file: Path, key: str) -> Any:
    """The JSON that a file of ours has under `key`, or None."""
    with _explained(file), zipfile.ZipFile(file) as archive:
        if f"{key}.npy" not in archive.namelist():
            return None
        text = str(npy.read_array(archive.open(f"{key}.npy")))
    try:
        return json.loads(text)
    except ValueError:
        raise DreamerError(f"{file}: '{key}' is not as we write it. Leave it out.") from None


@contextmanager
def _explained(file: Path) -> Iterator[None]:
    try:
        with os_errors_as(f"Cannot read {file}."):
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
