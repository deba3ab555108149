"""The algorithm's settings. The defaults are recipe=fast; docs/recipes.md gives their reasons.

A new key also needs a row in `upgrade.py` for stored runs, unless it is a loss's weight.
"""

from dataclasses import dataclass
from typing import Annotated, Literal

from annotated_types import Ge, Le

from dreamer.settings.declaration import (
    Count,
    Fraction,
    NonNegative,
    Positive,
    Whole,
    section,
    setting,
)

GROUPS = 8  # Of a block-linear map.
# Every width of the V3 recipe is its value at size 1m times this factor.
SIZE_FACTORS = {"1m": 1, "12m": 4, "25m": 6, "50m": 8, "100m": 12, "200m": 16, "400m": 24}
FAST_SIZES = ("1m", "12m", "50m")

# An upper limit on a size is far beyond any published use. Below it, memory decides.
Width = Annotated[Count, Le(65_536)]
Layers = Annotated[Whole, Le(100)]
Deviation = Literal["sigmoid", "softplus"]


def per_size(*values: float) -> str:
    """A default for no `size`, which suits a CPU, then one for each of `FAST_SIZES`."""
    return f"${{per_size:{','.join(map(str, values))}}}"


def at_size(size: str, then: float, otherwise: float) -> str:
    """Unlike `per_size`, it also serves a recipe that has other sizes."""
    return f"${{at_size:{size},{then},{otherwise}}}"


def when(key: str, then: float | str, otherwise: float | str) -> str:
    """A default that depends on whether another setting is true, or not 0."""
    return f"${{when:${{{key}}},{then},{otherwise}}}"


@dataclass(frozen=True)
class LayerConfig:
    activation: Literal["silu", "elu"] = setting("silu", "of hidden layers")
    norm: bool = setting(True, "normalise each hidden layer")
    init: Literal["truncated", "glorot"] = setting("truncated", "the weights' first distribution")


@dataclass(frozen=True)
class RSSMConfig:
    cell: Literal["normed", "block", "gru"] = setting("normed", "the recurrent unit; block is V3's")
    recurrent: Width = setting(per_size(128, 256, 896, 1792), "size of h, the recurrent state")
    width: Width = setting(per_size(128, 256, 896, 1792), "of the hidden layers around it")
    prior_layers: Annotated[Count, Le(100)] = setting(1, "hidden layers that predict z from h")
    latent: Literal["gaussian", "categorical"] = setting("gaussian", "the distribution of z")
    variables: Width = setting(per_size(32, 32, 64, 64), "in z")
    classes: Count = setting(1, "of each categorical variable")
    deviation: Deviation = setting("sigmoid", "how a Gaussian z's deviation is kept positive")
    min_std: Positive = setting(0.03, "the least that it can be")
    history: list[Count] = setting([8, 64], "spans of the moving averages that the encoder reads")


@dataclass(frozen=True)
class VectorConfig:
    standardise: bool = setting(True, "scale vector observations by their running statistics")
    width: Width = setting(per_size(128, 256, 896, 1792), "of the vector encoder and decoder")
    encoder_layers: Layers = setting(1, "hidden layers of the vector encoder")
    decoder_layers: Layers = setting(2, "hidden layers of the vector decoder")
    gated: bool = setting(True, "learn a gate on each of the encoder's inputs")
    gate_gain: Positive = setting(10, "factor on the gates' logits, so that they move quickly")
    history_gate: float = setting(-1.5, "the first logit of those on the moving averages")
    history_limit: Positive = setting(24, "together, those are as open as this many others at most")
    noise_limit: Positive | None = setting(1, "values that are white noise weigh as this many")


@dataclass(frozen=True)
class ImageConfig:
    network: Literal["sketch", "thumbnail", "patch", "pooled", "strided"] = setting(
        "sketch", "the image encoder and decoder; pooled is V3's, and strided V1's"
    )
    channels: Annotated[Count, Le(4_096)] = setting(per_size(16, 24, 48, 64), "their base number")
    objective: Literal["thumbnail", "reconstruction", "agreement"] = setting(
        "thumbnail", "what images teach the model"
    )
    keypoints: Annotated[Whole, Le(64)] = setting(16, "that the sketch network finds")
    sharpness: Annotated[Positive, Le(8)] = setting(6, "of their soft-argmax")
    faint: Positive = setting(30, "of 255: a change in a patch that counts in full for them")


@dataclass(frozen=True)
class HeadConfig:
    layers: Layers = setting(2, "hidden layers")
    width: Width = setting(per_size(64, 128, 512, 1024), "of each of them")
    output: Literal["gaussian", "twohot", "heavy_tailed"] = setting(
        "heavy_tailed", "the distribution it predicts; twohot is V3's"
    )
    unit: Positive = setting(1, "what an output of 1 stands for")
    bins: Annotated[int, Ge(2), Le(1_000)] = setting(32, "of heavy_tailed")
    reach: Annotated[Positive, Le(20)] = setting(11, "the outermost are at sinh of this, in units")
    tail: Positive | None = setting(2, "heavy_tailed chances beyond this many units change slowly")
    tail_gain: Positive = setting(20, "factor on the logits of their base rates")
    init_scale: NonNegative = setting(0, "factor on the last layer's first weights")


@dataclass(frozen=True)
class ContinuationConfig:
    enabled: bool = setting(True, "predict whether an episode goes on; otherwise it always does")
    layers: Layers = setting(1, "hidden layers")
    width: Width = setting(per_size(32, 64, 128, 256), "of each of them")
    includes_discount: bool = setting(False, "train the prediction towards the discount, not 1")


@dataclass(frozen=True)
class ActorConfig:
    layers: Layers = setting(2, "hidden layers")
    width: Width = setting(per_size(96, 192, 640, 1408), "of each of them")
    squash: bool = setting(True, "put the sampled action through tanh")
    mean_bound: Positive = setting(5, "the largest that its mean can be")
    deviation: Deviation = setting("sigmoid", "how its deviation is kept positive")
    min_std: Positive = setting(0.1, "the least that it can be")
    init_scale: NonNegative = setting(0.01, "factor on the last layer's first weights")
    exploration_std: NonNegative = setting(0, "extra noise on actions while collecting")
    latent_noise: NonNegative = setting(0, "factor on the noise in z while collecting")
    longest_hold: Whole = setting(200, "steps for which a random action may be held; 0 for none")
    hold_widening: NonNegative = setting(2, "above 1, held values lie nearer to their bounds")
    mask_logit: float = setting(
        -3, "imagination bars a choice if its logit of being legal is lower"
    )
    evaluation: Literal["mode", "sample", "likeliest"] = setting(
        "mode", "the action to evaluate; the likeliest is that of 100 samples"
    )


@dataclass(frozen=True)
class EnsembleConfig:
    members: Annotated[Whole, Le(100)] = setting(3, "networks that guess the next z; 0 for none")
    width: Width = setting(48, "of each of them")


@dataclass(frozen=True)
class ModelConfig:
    layer: LayerConfig = section()
    rssm: RSSMConfig = section()
    vector: VectorConfig = section()
    image: ImageConfig = section()
    outcomes_from: Literal["h", "state"] = setting(
        when("model.continuation.includes_discount", "state", "h"),
        "what predicts rewards and endings; h has not seen the chance that they hold",
    )
    reward: HeadConfig = section()
    continuation: ContinuationConfig = section()
    critic: HeadConfig = section(width=per_size(96, 192, 640, 1408), unit=0.2, tail=None)
    actor: ActorConfig = section()
    ensemble: EnsembleConfig = section()
    magnitude_width: Annotated[Whole, Le(65_536)] = setting(
        32, "of the head that predicts the logarithm of faint rewards; 0 for none"
    )
    encoders: dict[str, str] = setting({}, "your own, by observation key: KEY: module:callable")


@dataclass(frozen=True)
class LossWeights:
    vector: NonNegative = setting(6, "of the loss on reconstructing vector observations")
    category: NonNegative = setting(10, "of that on discrete ones")
    history: NonNegative = setting(5, "of that on the moving averages of model.rssm.history")
    image: NonNegative = setting(3, "of that on images, with model.image.objective=reconstruction")
    thumbnail: NonNegative = setting(15, "of predicting it, with model.image.objective=thumbnail")
    motion: NonNegative = setting(10, "of predicting its change")
    next_reward: NonNegative = setting(10, "with keypoints, of the encoder's own guess of it")
    inverse: NonNegative = setting(10, "of its guess of the action that led to an image")
    cue: NonNegative = setting(10, "of the state's holding that guess of the reward")
    agreement: NonNegative = setting(1, "of that loss, with model.image.objective=agreement")
    reward: NonNegative = setting(10, "of the loss on predicting rewards")
    observed_reward: NonNegative = setting(10, "of that on them once z has seen the outcome")
    continuation: NonNegative = setting(10, "of that on predicting whether an episode goes on")
    dynamics: NonNegative = setting(1, "of the KL that moves the prior towards the posterior")
    representation: NonNegative = setting(0.1, "of the KL that moves the posterior")
    value_gap: NonNegative = setting(0.2, "of the prior's error in value, beyond vector_limit")
    actor: NonNegative = setting(1, "of the actor's loss in imagination")
    critic: NonNegative = setting(1, "of the critic's loss in imagination")
    replay_value: NonNegative = setting(
        when("learner.value_includes_arrival", 0, 0.5), "of the critic's loss on replayed rows"
    )
    gates: NonNegative = setting(0.03, "of the sum of the encoder's gates, which shuts idle inputs")
    ensemble: NonNegative = setting(0.1, "of the ensemble's loss")
    magnitude: NonNegative = setting(1, "of that on the logarithm of faint rewards")


@dataclass(frozen=True)
class RewardWeights:
    task: NonNegative = setting(1, "weight of the environment's reward, for the actor")
    disagreement: float = setting(
        when("model.ensemble.members", 0.3, 0), "weight of the ensemble's; below 0 it is a penalty"
    )
    caution: NonNegative = setting(2, "offline, the penalty on disagreement above the logs' level")
    fading: bool = setting(True, "pay the disagreement only while the task pays for almost nothing")
    fading_power: NonNegative = setting(6, "of the share of such steps, by which it is multiplied")
    fading_updates: Count = setting(  # 120k steps at each size, since a search needs new data.
        at_size("1m", 30_000, 15_000), "after rewards first differ, by which bonuses end"
    )
    magnitude: NonNegative = setting(
        when("model.magnitude_width", 0.4, 0),
        "for each nat of a reward, while nearly all are faint",
    )
    magnitude_floor: Fraction = setting(0.8, "the quantile of rewards above which nats count")
    faint_share: Fraction = setting(
        0.9, "of rewards, the least that must be between 0 and the mean"
    )
    faint_spread: NonNegative = setting(3, "and the least deviation of their logarithms")
    rate: Fraction = setting(0.02, "how fast statistics of exploring, noise and spikes follow")


@dataclass(frozen=True)
class TermConfig:
    factory: str
    weight: NonNegative = 1.0


@dataclass(frozen=True)
class OptimiserConfig:
    rule: Literal["adam", "laprop", "muon"] = setting("muon", "of all three optimisers")
    model_lr: NonNegative = setting(per_size(2e-3, 8e-4, 7e-4, 5e-4), "learning rate")
    actor_lr: NonNegative = setting(per_size(3e-3, 1e-3, 1e-3, 7e-4), "learning rate")
    critic_lr: NonNegative = setting(per_size(4e-3, 1.4e-3, 1.4e-3, 1e-3), "learning rate")
    epsilon: Positive = setting(1e-8, "added to the denominator of a step")
    clip: Positive = setting(20, "the largest gradient norm; with laprop, relative to the tensor's")
    actor_spike: Positive | None = setting(3, "the largest of the actor's, over its running mean")
    warmup: Whole = setting(0, "updates over which the learning rates rise from 0")


@dataclass(frozen=True)
class LearnerConfig:
    batch_size: Annotated[Count, Le(10**6)] = setting(per_size(32, 32, 128, 256), "in windows")
    length: Annotated[int, Ge(2), Le(10_000)] = setting(8, "trained rows in a window of replay")
    context: Literal["state", "action", "none"] = setting("state", "taken from the row before it")
    scale_rewards: bool = setting(True, "centre rewards, and divide by their deviation")
    moments_rate: Fraction = setting(0.002, "how fast observations' and rewards' statistics follow")
    vector_limit: Count | None = setting(24, "a longer vector weighs only as this many values do")
    vector_floor: Whole = setting(12, "and a shorter one as much as this many")
    white_below: Positive = setting(0.2, "a value with no correlation as great counts as noise")
    image_compression: Positive = setting(4, "with images, the factor on weights.representation")
    reward_gradient: Fraction = setting(0.1, "share that reaches h, if h predicts the reward")
    free_nats: NonNegative = setting(1, "the KL below which it gives no gradient")
    floor_after_mean: bool = setting(False, "apply that floor to the batch's mean, not to each row")
    horizon: Annotated[int, Ge(2), Le(1_000)] = setting(8, "imagined steps from each start")
    imagine_every: Count = setting(2, "every n-th row of a window is a start")
    imagine_from_last: bool = setting(True, "whether a window's last row may be one")
    imagination_noise: NonNegative = setting(1, "factor on imagined z's noise; 1 under reinforce")
    discount: Fraction | None = setting(None, "per agent step; null follows the episodes' length")
    foresight: Positive = setting(2, "1 / (1 - discount) is then this many episodes that terminate")
    foresight_min: Annotated[float, Ge(1)] = setting(100, "but at least this many steps")
    foresight_max: Annotated[float, Ge(1)] = setting(500, "and at most this many")
    least_risk: Fraction = setting(3e-4, "a step's chance of terminating that counts as none")
    return_lambda: Fraction = setting(0.95, "of the lambda-return: 0 is one step, 1 the horizon")
    replay_lambda: Fraction | None = setting(0.7, "that along replayed rows; null is return_lambda")
    real_steps: Annotated[Whole, Le(10_000)] = setting(256, "of real returns past a window's end")
    real_share: Fraction = setting(1, "of those in targets, if sparse and hardly discounted")
    replay_regret: Positive | None = setting(1, "how far under the critic's such a return may be")
    expectile: Fraction = setting(0.5, "of imagined returns, for the critic; 0.5 is their mean")
    value_includes_arrival: bool = setting(False, "a state's value counts its own reward, as in V1")
    actor_gradient: Literal["dynamics", "reinforce"] = setting(
        "dynamics", "through the model, or by the score function, which choices always use"
    )
    entropy: NonNegative = setting(5e-3, "weight of the actor's entropy")
    entropy_target: float | None = setting(-1.5, "nats per continuous action; tunes that weight")
    choice_entropy: Fraction = setting(0.4, "that target for a choice, over a uniform one's")
    barrier: NonNegative = setting(1, "weight of the log barrier on choices, over the entropy's")
    log_alpha_rate: NonNegative = setting(
        0.01, "the most that the weight's logarithm moves at once"
    )
    log_alpha_min: float = setting(-6, "its limits, so that it soon returns from a hopeless target")
    log_alpha_max: float = setting(4, "both are relative to the weight that was set")
    held_share: Fraction = setting(0.5, "of collected steps, the most that hold a random action")
    held_updates: Count = setting(500, "after which that share has halved")
    held_below: Positive = setting(8, "the spread of states' values above which none is held")
    held_power: Positive = setting(100, "unless this power of the unrewarded share is near 1")
    scale_returns: bool = setting(True, "divide advantages by the running spread of returns")
    baseline_rate: Fraction = setting(0.2, "how fast the level of all values follows; 0 for none")
    kept_beyond: NonNegative = setting(3, "in rewards a step: a larger level keeps its worth")
    centring: Fraction = setting(0.02, "least share of its median that the critic's targets lose")
    slow_critic_rate: Fraction = setting(0.1, "how fast the slow critic follows; 0 for none")
    average_rate: Fraction = setting(0.01, "how fast the evaluated weights follow; 0 for at once")
    average_share: Fraction = setting(0.1, "of all updates, the most that this average spans")
    rewards: RewardWeights = section()
    weights: LossWeights = section()
    optimiser: OptimiserConfig = section()
    cuda_graph: bool = setting(True, "capture the whole update on a GPU")
    max_skips: Count = setting(10, "updates in a row that are not finite before giving up")
    terms: dict[str, TermConfig] = setting({}, "your losses: NAME: {factory: module:f, weight: 1}")

    @property
    def window(self) -> int:
        """Rows drawn per window: the trained ones, after a context row if there is one."""
        return self.length + (self.context != "none")


@dataclass(frozen=True)
class PrefillConfig:
    steps: Whole = setting(1000, "agent steps before the first update")
    random: bool = setting(False, "take them at random, not with the untrained policy")
    updates: Whole | None = setting(None, "owed once they are in; null is as the train ratio says")


@dataclass(frozen=True)
class ReplayConfig:
    capacity: Count = setting(1_000_000, "rows; only those in use take memory")
    online: bool = setting(True, "train on each new window once, before drawing at random")
    recency: Annotated[float, Ge(1)] = setting(3, "the oldest share s gets s^recency of the draws")
    lone_reward: Positive | None = setting(
        10, "a reward paid only once counts as at most this many ranges beyond the others"
    )
    hindsight: Fraction = setting(0.5, "of a goal environment's windows, given a goal it met")
    storage: Literal["memory", "disk"] = setting("memory", "disk is in the run directory")
