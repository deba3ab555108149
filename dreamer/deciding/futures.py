"""What the model imagines for given actions: the likeliest future, and others that chance makes."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from dreamer.maths.distributions import one_hot
from dreamer.maths.reward_scale import RewardScale
from dreamer.maths.transforms import deviation, symexp
from dreamer.models.heads import GaussianHead, HeavyTailedHead
from dreamer.models.rssm import State
from dreamer.models.world import WorldModel
from dreamer.spaces import FAR

IMAGE_READING = 16  # The numbers that stand for the images.


class Situation(NamedTuple):
    """A `Belief`, and a `reading` of its last observation, which a saturated h may not show."""

    h: Tensor
    z: Tensor
    history: Tensor
    reading: Tensor

    @property
    def state(self) -> State:
        return State(self.h, self.z)


def reading(world: WorldModel, state: State, observation: Mapping[str, Tensor]) -> Tensor:
    """[N, R]: a real or decoded `observation` at `state`, as a point to measure distances from."""
    parts = []
    if "vector" in observation:
        parts.append(symexp(world.encoder.targets({"vector": observation["vector"]})["vector"]))
    if (category := observation.get("category")) is not None:
        real = not category.is_floating_point()
        parts.append(
            world.encoder.targets({"category": category})["category"] if real else category
        )
    if world.decoder.image is not None:
        parts.append(state.features() @ _projection(world.rssm.feature_size))
    return torch.cat(parts, -1)


@cache
def _projection(size: int) -> Tensor:
    return torch.randn(size, IMAGE_READING, generator=torch.Generator().manual_seed(0))


def numbers(world: WorldModel, state: State) -> dict[str, Tensor]:
    """`WorldModel.decode` without the images, which cost far more."""
    return world.decode(state, ("vector", "category"))


def outcomes(world: WorldModel, observation: Mapping[str, Tensor], reward: Tensor) -> Tensor:
    """[..., V + 1]: the values that get a band, which are the vector and then the reward."""
    if (vector := observation.get("vector")) is None:
        return reward[..., None]
    # An infinite value, as the model would predict it.
    finite = world.encoder.raw_vector(world.encoder.targets({"vector": vector})["vector"])
    return torch.cat([vector.where(vector.abs() < FAR, finite), reward[..., None]], -1)


def units(world: WorldModel) -> Tensor:
    """[V + 1]: the size of each of the `outcomes`."""
    return torch.cat(
        [deviation(world.encoder.moments), RewardScale(*world.reward_scale).unit[None]]
    )


def roll(
    world: WorldModel, state: State, actions: Tensor, generator: torch.Generator | None = None
) -> Iterator[State]:
    """The state [N, ...] after each of `actions` [T, N, A]: the likeliest, or else a drawn one."""
    for action in actions:
        noise = torch.zeros_like(state.z)
        if generator:
            noise = world.rssm.latent.noise((len(action),), generator)
        yield (state := world.imagine(state, action, noise))


def chance_to_go_on(world: WorldModel, state: State, discount: float | None) -> Tensor:
    """[N], without any `discount` that the head was trained with."""
    discount = max(discount or 1, 1e-6)
    return (world.continuation(state, discount) / discount).clamp(max=1)


def joined(path: Iterable[State]) -> State:
    """T states [N, ...] -> [T * N, ...]"""
    return State(*map(torch.cat, zip(*path, strict=True)))


def drawn_categories(chances: Tensor, classes: Sequence[int], generator: torch.Generator) -> Tensor:
    """One-hots [N, C], from the decoder's `chances` [N, C] of the `classes` of each entry."""
    parts = chances.split(list(classes), -1)
    drawn = (part.multinomial(1, generator=generator)[:, 0] for part in parts)
    return torch.cat(list(map(one_hot, drawn, classes)), -1)


def reward_deviation(world: WorldModel, state: State) -> Tensor:
    """[N]: of the reward's predicted distribution, less what sharing between two bins adds."""
    if isinstance(head := world.reward_head, GaussianHead):
        return torch.zeros_like(state.h[:, 0])
    output, bins = head(world.cause(state)), head.bins
    chances = (head._logits(output) if isinstance(head, HeavyTailedHead) else output).softmax(-1)
    mean = head.mean(output)
    above = torch.bucketize(mean, bins).clamp(1, len(bins) - 1)
    variance = (chances * (bins - mean[:, None]).square()).sum(-1)
    shared = (mean - bins[above - 1]) * (bins[above] - mean)
    return RewardScale(*world.reward_scale).unit * (variance - shared).relu().sqrt()
