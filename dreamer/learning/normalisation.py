"""The running moments by which observations and rewards are scaled."""

from collections.abc import Callable

from torch import Tensor

from dreamer.learning.window import Window
from dreamer.maths.transforms import typical, updated_moments
from dreamer.models.world import WorldModel, reward_unit
from dreamer.settings.algorithm import LearnerConfig

Gather = Callable[[Tensor], Tensor]  # Joins a tensor's first axis over all learners.


def normalised(
    world: WorldModel, config: LearnerConfig, window: Window, gather: Gather
) -> tuple[Window, dict[str, Tensor]]:
    """The window with thumbnails and with rewards in the agent's unit, and the new moments."""
    encoder, statistics = world.encoder, {}
    if encoder.standardises and "vector" in window.observation:
        vectors = gather(window.observation["vector"])
        statistics["world.encoder.moments"] = updated_moments(
            encoder.moments, vectors, config.moments_rate, typical(vectors)
        )
    if (thumbnails := encoder.thumbnails) is not None:
        raw = thumbnails.raw(window.observation["image"])
        # A window's rows look alike, so its first stands for them.
        firsts = gather(raw[: window.reward.shape[1]])
        statistics["world.encoder.thumbnails.moments"] = updated_moments(
            thumbnails.moments, firsts, config.moments_rate
        )
        observation = window.observation | {"thumbnail": thumbnails.standardised(raw)}
        window = window._replace(observation=observation)
    if config.scale_rewards:
        # Updated before use, so that the first reward after many of 0 is not huge.
        rewards = gather(window.reward.view(-1, 1))
        moments = updated_moments(world.reward_moments, rewards, config.moments_rate)
        statistics["world.reward_moments"] = moments
        window = window._replace(reward=window.reward / reward_unit(moments))
    return window, statistics
