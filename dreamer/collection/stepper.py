"""Steps a batch of environments and writes each step in place into a rollout slot."""

import math
import time
import traceback
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from tensordict import TensorDict

from dreamer.config import Config
from dreamer.envs.codec import Codec, SpaceError, pick
from dreamer.envs.protocol import Environment, make_environment
from dreamer.errors import DreamerError
from dreamer.maths.fusion.build import build_problem
from dreamer.models.acting import Acting, Behaviour
from dreamer.models.agent import Controller
from dreamer.profiling import Timers, Trace
from dreamer.records import OBSERVATION_KEYS, numpy_views
from dreamer.spaces import Spaces

# An episode that ends, or lasts this long, shows that its environment works.
HEALTHY_STEPS = 100
FLOAT32_MAX = float(np.finfo(np.float32).max)


class Episode(NamedTuple):
    total_reward: float
    length: int  # Agent steps.


@dataclass
class Summary:
    """What happened while one slot was filled."""

    version: int = 0  # Of the weights that acted.
    steps: int = 0
    frames: int = 0
    episodes: list[Episode] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)  # One line for each episode that was cut.
    seconds: dict[str, float] = field(default_factory=dict)


@dataclass
class Lane:
    """One environment and its episode so far."""

    env: Environment
    running: bool = False
    total_reward: float = 0.0
    length: int = 0
    failures: int = 0


class Stepper:
    def __init__(
        self,
        config: Config,
        spaces: Spaces,
        envs: int,
        seed: int,
        device: torch.device,
        trace: Trace | None = None,
    ) -> None:
        policy_seed, *env_seeds = np.random.SeedSequence(seed).generate_state(envs + 1).tolist()
        self.lanes = [Lane(make_environment(config.env, env_seed)) for env_seed in env_seeds]
        fused = config.compile != "false" and device.type == "cpu" and not build_problem()
        self.acting = Acting(Controller(config.model, spaces, device), envs, policy_seed, fused)
        self.version = -1
        self._codec = Codec(spaces)
        self._actions: Any = None
        self._max_failures = config.collector.max_failures
        self._timers, self._trace = Timers(), trace

    def load(self, version: int, weights: torch.Tensor) -> None:
        if version != self.version:
            self.acting.controller.load_flat(weights)
            self.version = version

    def fill(self, slot: TensorDict, behaviour: Behaviour) -> Summary:
        """Write the next rows of every environment into `slot` [steps, envs]."""
        if self._trace:
            self._trace.step()
        columns, summary, start = numpy_views(slot), Summary(self.version), time.perf_counter()
        for step in range(len(slot)):
            rows = {key: column[step] for key, column in columns.items()}
            with self._timers("environment"):
                for index in range(len(self.lanes)):
                    self._advance(index, rows, summary)
            with self._timers("policy"):
                self._act(rows, behaviour, summary)
        summary.seconds = self._timers.take() | {"collecting": time.perf_counter() - start}
        return summary

    def close(self) -> None:
        if self._trace:
            self._trace.close()
        for lane in self.lanes:
            lane.env.close()

    def _advance(self, index: int, rows: dict[str, np.ndarray], summary: Summary) -> None:
        """Write a step, or a reset. After a fault the reset takes the place of the faulty row."""
        lane = self.lanes[index]
        while True:
            try:
                if lane.running:
                    return self._step(index, rows, summary)
                return self._reset(index, rows)
            except SpaceError:
                raise
            except Exception as error:
                self._cut(lane, summary, f"{type(error).__name__}: {error}", traceback.format_exc())

    def _reset(self, index: int, rows: dict[str, np.ndarray]) -> None:
        lane = self.lanes[index]
        self._write(index, rows, lane.env.reset(), 0.0)
        rows["is_first"][index], rows["is_last"][index], rows["is_terminal"][index] = (
            True,
            False,
            False,
        )
        lane.running, lane.total_reward, lane.length = True, 0.0, 0

    def _step(self, index: int, rows: dict[str, np.ndarray], summary: Summary) -> None:
        lane = self.lanes[index]
        observation, reward, is_last, is_terminal, frames = lane.env.step(
            pick(self._actions, index)
        )
        self._write(index, rows, observation, reward)
        rows["is_first"][index], rows["is_last"][index], rows["is_terminal"][index] = (
            False,
            is_last,
            is_terminal,
        )
        summary.steps += 1
        summary.frames += frames
        lane.total_reward += reward
        lane.length += 1
        if is_last or lane.length == HEALTHY_STEPS:
            lane.failures = 0
        if is_last:
            summary.episodes.append(Episode(float(lane.total_reward), lane.length))
            lane.running = False

    def _write(
        self, index: int, rows: dict[str, np.ndarray], observation: Any, reward: float
    ) -> None:
        if not abs(reward) <= FLOAT32_MAX:
            raise FloatingPointError(f"The reward is {reward}.")
        rows["reward"][index] = reward
        self._codec.write(observation, rows, index)
        if "vector" in rows and not math.isfinite(np.add.reduce(rows["vector"][index])):
            raise FloatingPointError("The observation is not finite.")

    def _act(self, rows: dict[str, np.ndarray], behaviour: Behaviour, summary: Summary) -> None:
        observation = {key: torch.from_numpy(rows[key]) for key in OBSERVATION_KEYS if key in rows}
        action = self.acting(observation, torch.from_numpy(rows["is_first"]), behaviour)
        h, z = self.acting.state
        z = self.acting.controller.rssm.latent.pack(z)
        for key, value in (("action", action), ("h", h), ("z", z)):
            rows[key][:] = value.cpu().numpy()
        checksum = rows["action"].sum(1) + rows["h"].sum(1) + rows["z"].sum(1)
        for index in np.flatnonzero(~np.isfinite(checksum)):
            rows["is_last"][index], rows["h"][index], rows["z"][index] = True, 0, 0
            self._cut(self.lanes[index], summary, "The policy's output is not finite.", "")
        rows["action"][rows["is_last"]] = 0
        self._actions = self._codec.actions(rows["action"])

    def _cut(self, lane: Lane, summary: Summary, cause: str, details: str) -> None:
        lane.running = False
        lane.failures += 1
        summary.faults.append(cause)
        if lane.failures >= self._max_failures:
            raise DreamerError(
                f"An environment failed {lane.failures} times in a row (collector.max_failures). "
                f"The last failure:\n{details.rstrip() or cause}"
            )
