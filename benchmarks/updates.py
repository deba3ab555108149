"""What the update benchmarks share. Needs only torch and tensordict."""

import json
import statistics
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from dreamer.kernels.execution import uncompiled
from dreamer.learning.learner import Learner
from dreamer.records import allocate, row_layout
from dreamer.settings.algorithm import LearnerConfig, ModelConfig
from dreamer.settings.schema import parse
from dreamer.spaces import Field, Spaces
from dreamer.system.devices import Placement

# The recipes with Hydra's work already done. A test keeps this equal to configs/.
RECIPES = json.loads(Path(__file__).with_name("recipes.json").read_text())
WALKER = Spaces(
    tuple(
        Field((key,), "vector", shape, "float64")
        for key, shape in (("height", ()), ("orientations", (14,)), ("velocity", (9,)))
    ),
    (Field((), "vector", (6,), "float32", (-1,) * 6, (1,) * 6),),
)
WALKER_PIXELS = replace(
    WALKER, observations=(Field(("image",), "image", (64, 64, 3), "uint8", (0,), (255,)),)
)


def make_learner(
    recipe: str, placement: Placement, spaces: Spaces = WALKER, **changes: Any
) -> Learner:
    """`recipe` is a key of RECIPES, and may end in " pixels"."""
    spaces = WALKER_PIXELS if recipe.endswith(" pixels") else spaces
    recipe = recipe.removesuffix(" pixels")
    model, learner = (
        parse(ModelConfig, RECIPES[recipe]["model"]),
        parse(LearnerConfig, RECIPES[recipe]["learner"]),
    )
    made = Learner(model, replace(learner, **changes), spaces, placement)
    made.execute_with(uncompiled(placement))
    made.optimisers["model"].steps.fill_(1000)  # As in a run that is under way.
    return made


def random_batch(learner: Learner) -> dict[str, torch.Tensor]:
    """On the host."""
    shape = (learner.config.batch_size, learner.config.window)
    batch = dict(allocate(row_layout(learner.spaces, learner.model.rssm), shape).items())
    for key in batch.keys() & {"vector", "reward", "action", "h"}:
        batch[key].uniform_(-1, 1)
    if "image" in batch:
        batch["image"].random_(256)
    if steps := learner.config.real_steps:  # Training adds what follows each window.
        batch |= {f"sequel_{key}": batch[key][:, -1].clone() for key in ("h", "z", "is_terminal")}
        batch["sequel_reward"] = torch.rand(shape[0], steps)
        batch["sequel_steps"] = torch.full(shape[:1], float(steps))
    return batch


def median_seconds(*works: Callable[[], object], budget: float = 3.0) -> list[float]:
    """Of at least five calls of each, after one to warm up.

    They take turns, so that their ratio holds on a machine whose speed drifts.
    """

    def seconds(work: Callable[[], object]) -> float:
        start = time.perf_counter()
        work()
        return time.perf_counter() - start

    rounds = [[seconds(work) for work in works]]
    while len(rounds) < 6 or sum(map(sum, rounds[1:])) < budget:
        rounds.append([seconds(work) for work in works])
    return [statistics.median(times) for times in zip(*rounds[1:], strict=True)]
