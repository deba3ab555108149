"""A local Minari dataset, as a source."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from dreamer.data.episodes import Arrays, Named, blaming, key_of
from dreamer.data.named_arrays import split_episodes
from dreamer.data.sources import read_episodes
from dreamer.data.tasks import Task
from dreamer.envs.gym_spaces import read_spaces
from dreamer.errors import DreamerError, import_extra
from dreamer.settings.config import EnvConfig
from dreamer.settings.schema import flatten
from dreamer.spaces import Spaces

PARTS = ("observations", "actions", "rewards", "terminations", "truncations")


def find_minari_data(path: Path) -> Path | None:
    """The folder that Minari reads, given that or the dataset's own."""
    for folder in (path / "data", path):
        metadata = folder / "metadata.json"
        if metadata.is_file() and b'"minari_version"' in metadata.read_bytes():
            return folder
    return None


class MinariDataset:
    rewarded = True

    def __init__(self, folder: Path, env: EnvConfig) -> None:
        minari = import_extra("minari", "minari")
        self._folder, self._env, self.tasks = folder, env, list[Task]()
        with self._explained():
            metadata = minari.dataset.minari_storage.MinariStorage.read_raw_metadata(folder)
            if not {"observation_space", "action_space"} <= metadata.keys():
                raise DreamerError(
                    f"{folder} does not state its spaces, so Minari would run the code of the "
                    "environment that it names. Save it again with a current Minari."
                )
            self._dataset = minari.MinariDataset(folder)
            self.steps, episodes = int(self._dataset.total_steps), self._dataset.total_episodes
        self._repeat = metadata.get("action_repeat", 1)
        if not (self.steps and episodes):
            raise DreamerError(f"The Minari dataset in {folder} is empty. Give another data.path.")
        fields = self.describe()[0].observations
        row_bytes = sum(field.size * np.dtype(field.dtype).itemsize for field in fields)
        self.working_bytes = row_bytes * math.ceil(self.steps / episodes)

    def describe(self) -> tuple[Spaces, int | None]:
        dataset = self._dataset
        return read_spaces(dataset.observation_space, dataset.action_space, self._env), self._repeat

    def count_rows(self) -> int:
        return self.steps + int(self._dataset.total_episodes)

    def read(self, spaces: Spaces, repeat: int, time_limit: int | None, rows: Arrays) -> int:
        return read_episodes(self._episodes(spaces), spaces, repeat, time_limit, rows)

    def _episodes(self, spaces: Spaces) -> Named:
        unread = {key_of("observations", f.path) for f in {*spaces.observations} - {*spaces.needed}}
        with self._explained():
            for episode in self._dataset.iterate_episodes():
                parts = {part: getattr(episode, part) for part in PARTS}
                leaves = flatten(parts, lambda _, part: isinstance(part, dict | tuple))
                leaves["action_repeat"] = self._repeat
                arrays = {k: np.asarray(value) for k, value in leaves.items() if k not in unread}
                with blaming(origin := f"{self._folder}, episode {episode.id}"):
                    episodes = split_episodes(arrays)
                yield origin, episodes

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except ImportError as error:  # Its message names the extra of Minari's to install.
            raise DreamerError(f"Minari cannot read {self._folder}: {error}") from None
        except (OSError, ValueError, TypeError, KeyError, AssertionError, RuntimeError) as error:
            raise DreamerError(
                f"Minari cannot read {self._folder} ({type(error).__name__}: {error}). "
                "Download or copy the dataset again."
            ) from None
