"""A run's world model, loaded to be asked what would happen. Like policy.py, it imports little."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from dreamer.deciding.experience import NoExperience
from dreamer.deciding.futures import (
    Situation,
    chance_to_go_on,
    drawn_categories,
    joined,
    reading,
    roll,
)
from dreamer.deciding.uncertainty import Uncertainty
from dreamer.envs.codec import Codec, leaf, nest, pick
from dreamer.envs.inverse import agent_actions, env_observations
from dreamer.errors import DreamerError
from dreamer.models.rssm import State
from dreamer.models.world import Belief, WorldModel
from dreamer.records import allocate_columns, numpy_views, observation_layout
from dreamer.runs.checkpoints import Choice, load_for_use
from dreamer.runs.networks import restored
from dreamer.settings.config import Config
from dreamer.spaces import Field, KeyPath, Spaces

log = logging.getLogger(__name__)

MOST_SAMPLES = 10_000
FAR_ACTION = 1e6  # Where its bounds are ±1.


def load_world_model(
    run_dir: str | Path, checkpoint: Choice = "latest", *, trust: bool = False
) -> LoadedWorldModel:
    """A run's world model, on the CPU.

    Args:
        run_dir: The run's directory.
        checkpoint: "latest", or "best" by evaluation return.
        trust: Lets a run that someone else made run the code that it names: an encoder, and for
            error bars its `reward_function`.
    """
    saved = load_for_use(run_dir, checkpoint, trust)
    config, spaces = saved.config, saved.spaces
    if spaces.caveat:
        log.warning("%s", spaces.caveat)
    world = restored(lambda: WorldModel(config.model, spaces), saved.tensors(), "agent.world.")
    return LoadedWorldModel(world, spaces, config, Uncertainty(world, saved, trust))


class _Outcomes(NamedTuple):
    observations: Any
    rewards: np.ndarray
    continues: np.ndarray


class Prediction(_Outcomes):
    """What follows each action, as arrays [steps, ...]. It unpacks into the first three.

    Attributes:
        observations: In the environment's structure.
        rewards: Each is the sum over the step's `action_repeat`.
        continues: The chance that the step does not terminate the episode. In a sampled future
            it is 1 until the episode terminates, and then 0.
        novelty: Shaped like `rewards`. Up to 1 for steps like those trained on, and above 1 from
            the first step that is [beyond them](decide.md#novelty). It is worked out when read.
    """

    _novelty: Callable[[], np.ndarray]

    novelty = cached_property(lambda self: self._novelty())


class LoadedWorldModel:
    """Dreamer's world model (Hafner et al., 2020, "Dream to Control"), in the environment's terms.

    A sequence is a list of steps, or the environment's structure with arrays [steps, ...]. Arrays
    [steps, N, ...] are a batch. The same question always gets the same answer.

    Attributes:
        action_repeat: The calls of the environment's `step` that one of its steps lasts.
    """

    def __init__(
        self, world: WorldModel, spaces: Spaces, config: Config, uncertainty: Uncertainty
    ) -> None:
        self._uncertainty = uncertainty
        self.action_repeat = spaces.calls_per_action(config.env.action_repeat)
        self._world, self._spaces, self._codec = world, spaces, Codec(spaces)
        self._observed = spaces.included
        self._discount = config.learner.discount

    @torch.no_grad()
    def observe(self, observations: Any, actions: Any, state: Situation | None = None) -> Situation:
        """The state after some steps, to give to `imagine` or to `observe` again.

        Args:
            observations: T + 1 from an episode's start. With `state`, the T that followed it.
            actions: The T that led to them, which is [] at an episode's start.
            state: An earlier result, to go on from.
        """
        seen, (count, *batch) = _arrays(observations, self._observed, "Observation")
        taken, (steps, *acted) = self._actions(actions)
        if count != steps + (state is None) or (steps and acted != batch):
            wanted = "one more observation than actions" if state is None else "as many of each"
            raise DreamerError(
                f"observe needs {wanted}, in batches of one size, but got {[count, *batch]} "
                f"observations and {[steps, *acted]} actions."
            )
        size = math.prod(batch)
        rows, taken = self._rows(seen, count, size), taken.reshape(steps, size, taken.shape[-1])
        starts = state is None
        if starts:
            taken = torch.cat([taken.new_zeros(1, *taken.shape[1:]), taken])
        world = self._world
        if state is None:
            belief = world.initial(size)
        else:
            *parts, read = self._spread(state, batch)
            belief = Belief(*parts)
        for t in range(count):
            observation = {key: column[t] for key, column in rows.items()}
            is_first = torch.full((size,), starts and t == 0)
            belief = world.observe(
                belief, taken[t].clamp(-1, 1), observation, is_first, torch.zeros_like(belief.z)
            )
        if count:
            read = reading(world, belief.state, observation)
        return Situation(*(part.reshape(*batch, part.shape[-1]) for part in (*belief, read)))

    @torch.no_grad()
    def imagine(
        self, state: Situation, actions: Any, samples: int | None = None, seed: int = 0
    ) -> Prediction:
        """What would happen, with nothing more observed.

        Args:
            state: From `observe`. A batch of sequences may start from a single one.
            actions: A sequence of at least one. They are cut off at their bounds.
            samples: None gives the likeliest future. K, up to 10,000, gives that many possible
                ones as arrays [steps, K, ...], whose spread is an
                [error bar](decide.md#error-bars).
            seed: Of the samples.
        """
        taken, (steps, *batch) = self._actions(actions)
        if not steps:
            raise DreamerError("imagine needs at least one action.")
        world, start = self._world, self._spread(state, batch)
        taken = taken.unflatten(0, (steps, -1))
        if samples is None:
            path = roll(world, start.state, taken.clamp(-1, 1))
            future = joined(path)
            decoded, rewards = world.decode(future), world.reward(future)
            continues, shape = chance_to_go_on(world, future, self._discount), (steps, *batch)
        else:
            generator = _generator(samples, seed)
            decoded, rewards, continues = self._sample(start, taken, samples, generator)
            shape = (steps, samples, *batch)
        arrays = {kind: values.unflatten(0, shape).numpy() for kind, values in decoded.items()}
        prediction = Prediction(
            env_observations(self._spaces, arrays),
            rewards.reshape(shape).numpy(),
            continues.reshape(shape).numpy(),
        )
        prediction._novelty = partial(self._novelty, start, taken, samples or 1, shape)
        return prediction

    def _sample(
        self, start: Situation, actions: torch.Tensor, count: int, generator: torch.Generator
    ) -> tuple[dict[str, torch.Tensor], torch.Tensor, torch.Tensor]:
        """Observations, rewards and whether the episode goes on, each [steps * count * N, ...]."""
        try:
            novelty, bands = self._uncertainty.novelty(start, actions), self._uncertainty.bands
        except NoExperience as error:
            raise DreamerError(f"There are no error bars: {error}") from None
        states, outcomes = bands(start, actions, novelty, count, generator)
        future, outcomes = State(*(x.flatten(0, 2) for x in states)), outcomes.flatten(0, 2)
        decoded = self._world.decode(future, ("category", "image"))
        if classes := self._spaces.category_classes:
            decoded["category"] = drawn_categories(decoded["category"], classes, generator)
        chances = chance_to_go_on(self._world, future, self._discount)
        goes_on = chances.bernoulli(generator=generator)
        decoded["vector"] = outcomes[:, :-1]
        return decoded, outcomes[:, -1], goes_on.view(len(actions), -1).cumprod(0)

    @torch.no_grad()
    def _novelty(
        self, start: Situation, actions: torch.Tensor, copies: int, shape: tuple[int, ...]
    ) -> np.ndarray:
        try:
            novelty = self._uncertainty.novelty(start, actions)
        except NoExperience as error:
            raise DreamerError(f"There is no novelty: {error}") from None
        return novelty.repeat(1, copies).view(shape).numpy()

    def _actions(self, actions: Any) -> tuple[torch.Tensor, tuple[int, ...]]:
        """[steps * N, A], not yet cut off, and the leading axes that they came with."""
        arrays, leading = _arrays(actions, self._spaces.actions, "Action")
        return torch.from_numpy(agent_actions(self._spaces, arrays, FAR_ACTION)), leading

    def _rows(
        self, seen: dict[KeyPath, np.ndarray], steps: int, size: int
    ) -> dict[str, torch.Tensor]:
        """The agent's arrays, [steps, size, ...]."""
        layout = observation_layout(self._spaces.with_mask(False))
        rows, structure = allocate_columns(layout, (max(1, steps * size),)), nest(seen, ())
        columns = numpy_views(rows)
        try:
            for index in range(steps * size):
                self._codec.write(pick(structure, index), columns, index)
        except FloatingPointError as error:
            raise DreamerError(f"{error} No state follows from it.") from None
        return {key: rows[key][: steps * size].unflatten(0, (steps, size)) for key in rows}

    def _spread(self, state: Situation, batch: Sequence[int]) -> Situation:
        """[N, ...], with N = 1 where there is no batch."""
        if not isinstance(state, Situation):
            raise DreamerError(f"state must come from observe, not be a {type(state).__name__}.")
        if (held := list(state.h.shape[:-1])) not in ([], batch):
            raise DreamerError(f"The state is of a batch of {held}, and the actions of {batch}.")
        size = math.prod(batch)
        return Situation(*(x.expand(*batch, -1).reshape(size, x.shape[-1]) for x in state))


def _generator(samples: Any, seed: Any) -> torch.Generator:
    for name, value, least, most in (
        ("samples", samples, 1, MOST_SAMPLES),
        ("seed", seed, 0, 2**32),
    ):
        whole = isinstance(value, int | np.integer) and not isinstance(value, bool)
        if not (whole and least <= value <= most):
            raise DreamerError(
                f"{name} must be a whole number from {least} to {most:,}, not {value!r:.40}."
            )
    return torch.Generator().manual_seed(int(seed))


def _arrays(
    sequence: Any, fields: Sequence[Field], what: str
) -> tuple[dict[KeyPath, np.ndarray], tuple[int, ...]]:
    """Each field's values [steps * N, ...], and their leading axes: steps, and any N."""
    in_tuple = bool(fields[0].path) and isinstance(fields[0].path[0], int)
    is_list = isinstance(sequence, Sequence) and not (in_tuple and isinstance(sequence, tuple))
    arrays, leading = {}, None
    for field in fields:
        name = f"{what} '{field.name(what.lower())}'"
        if is_list:
            parts = [leaf(step, field, what) for step in sequence]
            if len({part.shape for part in parts}) > 1:
                raise DreamerError(f"{name} should have the same shape at every step.")
            array = np.stack(parts) if parts else np.zeros((0, *field.shape))
        else:
            array = leaf(sequence, field, what)
        axes = array.shape[: array.ndim - len(field.shape)]
        if array.shape != (*(leading or axes), *field.shape) or len(axes) not in (1, 2):
            start = ", ".join(map(str, leading)) if leading else "steps"
            raise DreamerError(
                f"{name} should have shape [{', '.join([start, *map(str, field.shape)])}], "
                f"but has {list(array.shape)}. Time comes first, and then any batch axis."
            )
        arrays[field.path], leading = array.reshape(math.prod(axes), *field.shape), axes
    assert leading
    return arrays, leading
