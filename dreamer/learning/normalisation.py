"""What is measured of the task before each update: its scales, its sparsity and its horizon."""

import torch
from torch import Tensor

from dreamer.learning import magnitude
from dreamer.learning.agent import Agent
from dreamer.learning.exploration import unrewarded_share
from dreamer.learning.window import Gather, Window
from dreamer.learning.world_model import emphasis, lagged_correlations
from dreamer.maths.reward_scale import RewardScale
from dreamer.maths.transforms import typical, updated_moments
from dreamer.models.heads import HeavyTailedHead
from dreamer.models.world import WorldModel
from dreamer.settings.algorithm import LearnerConfig

Statistics = dict[str, Tensor]  # New values for the agent's buffers of these names.


def with_observation_statistics(
    world: WorldModel, config: LearnerConfig, window: Window, gather: Gather
) -> tuple[Window, Statistics]:
    """The window as the encoder reads it, and the statistics of its observations."""
    encoder, decoder, seen, statistics = world.encoder, world.decoder, window.observation, {}
    if encoder.standardises and "vector" in seen:
        vectors = gather(seen["vector"])
        statistics["world.encoder.moments"] = updated_moments(
            encoder.moments, vectors, config.moments_rate, typical(vectors)
        )
    if encoder.history is not None:
        statistics["world.encoder.history.moments"] = updated_moments(
            encoder.history.moments, gather(seen["history"]), config.moments_rate
        )
    if decoder.noise_limit:
        values = encoder.targets({"vector": seen["vector"]})["vector"]
        found = lagged_correlations(values.unflatten(0, window.reward.shape), window, gather)
        correlations = decoder.correlations.lerp(found, config.rewards.rate)
        statistics["world.decoder.correlations"] = correlations
        statistics["world.decoder.emphasis"] = emphasis(
            correlations, decoder.noise_limit, config.white_below
        )
    if (thumbnails := encoder.thumbnails) is not None:
        raw, windows = thumbnails.raw(seen["image"]), window.reward.shape[1]
        firsts = gather(raw[:windows])  # A window's rows look alike, so its first stands for them.
        statistics["world.encoder.thumbnails.moments"] = updated_moments(
            thumbnails.moments, firsts, config.moments_rate
        )
        if encoder.keypoints is not None:
            mean = encoder.left_channels(seen["image"][:windows]).float().mean(0, keepdim=True)
            rate = (1 / (thumbnails.moments[2, 0] + 1)).clamp(min=config.moments_rate)
            background = encoder.keypoints.background.lerp(gather(mean).mean(0), rate)
            statistics["world.encoder.keypoints.background"] = background
        window = window._replace(observation=seen | {"thumbnail": thumbnails.standardised(raw)})
    return window, statistics


def with_scaled_rewards(
    agent: Agent, config: LearnerConfig, window: Window, gather: Gather
) -> tuple[Window, Statistics]:
    """The window with its discount and with rewards in the agent's unit, and their statistics."""
    reward, is_first, is_terminal = map(
        gather, (window.reward, window.is_first, window.is_terminal)
    )
    batches = agent.batches + 1
    rate = (1 / batches).clamp(min=config.moments_rate)
    starts = agent.start_share.lerp(is_first.float().mean(), rate)
    endings = agent.terminal_share.lerp(is_terminal.float().mean(), rate)
    ties = unrewarded_share(reward, is_first, terminates=endings > 0)
    statistics = {}
    if "magnitude" in agent.terms:
        mean = RewardScale(*agent.world.reward_scale).centre
        # Where episodes terminate, a bonus would be a reason to end one or to prolong it.
        faint = magnitude.faint_share(config.rewards, reward, mean) * (endings == 0)
        statistics["terms.magnitude.faint"] = agent.magnitude.faint.lerp(faint, config.rewards.rate)
        nats = magnitude.in_nats(window.reward, mean)
        window = window._replace(magnitude=magnitude.excess(config.rewards, nats, gather))
        ties = ties.maximum(faint * magnitude.need(config.rewards, agent.magnitude.faint))
    unrewarded = agent.unrewarded.lerp(ties, config.rewards.rate)
    statistics |= {
        "batches": batches,
        "start_share": starts,
        "terminal_share": endings,
        "unrewarded": unrewarded,
    }
    window = window._replace(discount=discount(config, starts, endings))
    for name, head in agent.world.named_children():
        if isinstance(head, HeavyTailedHead) and head.tail:
            # Where most steps tie, rare rewards are all that there is to learn from.
            statistics[f"world.{name}.trust"] = head.least_trust ** (1 - unrewarded)
    if config.scale_rewards:
        # Updated before use, so that the first reward after many of 0 is not huge. Without a
        # discount, no finite value of an ending could make up for a centre.
        sparse, centred = (4 * ties - 2).clamp(0, 1), config.discount != 1
        scale = RewardScale(*agent.world.reward_scale).updated(
            reward, is_first, is_terminal, config.moments_rate, centred, sparse
        )
        statistics["world.reward_scale"] = torch.stack(scale)
        window = window._replace(
            reward=((window.reward - scale.centre) / scale.unit).masked_fill(window.is_first, 0),
            ending=scale.ending(window.discount),
        )
        if (sequel := window.sequel) is not None:
            # The scale has not seen these, so a first prize would be any number of units.
            most = scale.largest(reward.numel(), config.moments_rate, sparse)
            scaled = ((sequel.reward - scale.centre) / scale.unit).clamp(-most, most)
            window = window._replace(sequel=sequel._replace(reward=scaled))
    return window, statistics


def with_values_kept(
    agent: Agent, config: LearnerConfig, statistics: Statistics, discount: Tensor | float
) -> Statistics:
    """Converts the critic's baseline and unit to the rewards' new scale, as PopArt does.

    Otherwise values swell with a growing unit. The critic then lowers them where the actor goes,
    and the actor flees to wherever they are still too high. That takes a policy far better than
    the replayed ones. Short of that, the swelling is slight and speeds learning, so it is left.
    """
    if not (config.scale_rewards and config.baseline_rate and config.rewards.task):
        return statistics
    old = RewardScale(*agent.world.reward_scale)
    factor, shift = old.conversion(RewardScale(*statistics["world.reward_scale"]), discount)
    share = ((1 - discount) * agent.baseline.abs() - config.kept_beyond).clamp(0, 1)
    factor, shift = 1 + share * (factor - 1), share * shift
    return statistics | {
        "baseline": factor * statistics["baseline"] + config.rewards.task * shift,
        "return_range": factor * statistics.get("return_range", agent.return_range),
    }


def discount(config: LearnerConfig, start_share: Tensor, terminal_share: Tensor) -> Tensor | float:
    """The one that is set, or one that sees to the end of episodes that terminate.

    A time limit says nothing of how far ahead to look, and a short horizon learns faster.
    """
    if config.discount is not None:
        return config.discount
    length = 1 / start_share.clamp(min=1e-6)
    terminating = (terminal_share * length).clamp(max=1)
    horizon = config.foresight * length * terminating
    return 1 - 1 / horizon.clamp(config.foresight_min, config.foresight_max)
