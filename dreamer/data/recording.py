"""Writes the episodes that an environment plays as episode files."""

import io
import json
import re
import tempfile
from typing import Any

import numpy as np

from dreamer.data.episodes import key_of
from dreamer.data.npz_files import SPACES, TASK
from dreamer.data.tasks import task_of
from dreamer.envs.codec import Codec, leaf
from dreamer.envs.protocol import Environment, Transition
from dreamer.errors import os_errors_as, user_path
from dreamer.runs.files import write_durably
from dreamer.settings.config import Config
from dreamer.spaces import Field, Spaces


class EpisodeFolder:
    """Numbers its files on from those that are there, and so overwrites none."""

    def __init__(self, path: str, config: Config, spaces: Spaces) -> None:
        self.path, self.spaces, self.max_steps = user_path(path), spaces, config.eval.max_steps
        self._about: dict[str, Any] = {
            "action_repeat": np.asarray(config.env.action_repeat),
            SPACES: np.asarray(json.dumps(spaces.to_json())),
            TASK: np.asarray(json.dumps(task_of(config))),
        }
        with os_errors_as(f"Cannot write to save_episodes={path}."):
            self.path.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self.path).close()
            names = (re.fullmatch(r"episode_(\d+)\.npz", p.name) for p in self.path.iterdir())
            self._next = 1 + max((int(name[1]) for name in names if name), default=-1)

    def write(self, arrays: dict[str, Any]) -> None:
        np.savez_compressed(content := io.BytesIO(), **arrays | self._about)
        with os_errors_as(f"Cannot write an episode to {self.path}."):
            write_durably(self.path / f"episode_{self._next:06d}.npz", content.getvalue())
        self._next += 1


class Recorded:
    """An `Environment` that writes each episode as it ends, or reaches `eval.max_steps`."""

    def __init__(self, env: Environment, folder: EpisodeFolder) -> None:
        self._env, self._folder, self._codec = env, folder, Codec(spaces := folder.spaces)
        self.spaces, self.seconds_per_step = env.spaces, env.seconds_per_step
        self.render, self.close = env.render, env.close
        self._observed = spaces.needed
        self.seed: int | None = None  # Of the next reset.
        self._arrays: dict[str, list[Any]] = {}

    def reset(self) -> Any:
        if self.seed is not None:
            self._env.seed, self.seed = self.seed, None  # type: ignore[attr-defined]
        self._arrays, self._observation = {}, self._env.reset()
        self._add(self._leaves("observations", self._observed, self._observation))
        return self._observation

    def step(self, action: Any) -> Transition:
        spaces = self._folder.spaces
        taken = self._leaves("actions", list(spaces.actions), action)
        if spaces.masked and not spaces.mask_keys:
            self._add({"action_masks": self._codec.legal(self._observation)})
        step = self._env.step(action)
        if step.executed is not None:
            taken = self._leaves("actions", list(spaces.actions), step.executed)
        self._add(taken)
        self._observation = step.observation
        last = step.is_last or len(self._arrays.get("rewards", ())) + 1 == self._folder.max_steps
        ended = bool(step.is_last and step.is_terminal)
        self._add(
            {"rewards": step.reward, "terminations": ended, "truncations": last and not ended}
        )
        self._add(self._observed_after(step))
        if last:
            self._folder.write(self._arrays)
        return step

    def _observed_after(self, step: Transition) -> dict[str, np.ndarray]:
        """As in replay, the one before stands in for a final observation that a crash spoilt."""
        if step.observation is not None:
            leaves = self._leaves("observations", self._observed, step.observation)
            if not any(np.isnan(value).any() for value in leaves.values()):
                return leaves
        keys = (key_of("observations", field.path) for field in self._observed)
        return {key: self._arrays[key][-1] for key in keys}

    @staticmethod
    def _leaves(role: str, fields: list[Field], value: Any) -> dict[str, np.ndarray]:
        """Copies, as an environment may reuse its arrays."""
        return {key_of(role, field.path): leaf(value, field).copy() for field in fields}

    def _add(self, values: dict[str, Any]) -> None:
        for key, value in values.items():
            self._arrays.setdefault(key, []).append(value)
