"""The type and valid range of every setting. Defaults and meanings are in `configs/`.

A new key also needs a row in `upgrade.py`, so that stored runs and old recipe files still open.
"""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

from dreamer.settings.schema import Range

Count = Annotated[int, Range(1)]
Whole = Annotated[int, Range(0)]
Positive = Annotated[float, Range(0, exclusive=True)]
NonNegative = Annotated[float, Range(0)]
Fraction = Annotated[float, Range(0, 1)]

GROUPS = 8  # Of a block-linear map.
# Every width of the V3 recipe is its value at size 1m times this factor.
SIZE_FACTORS = {"1m": 1, "12m": 4, "25m": 6, "50m": 8, "100m": 12, "200m": 16, "400m": 24}
DATA_UPDATES = 1_000
FAST_SIZES = ("1m", "12m", "50m")


@dataclass(frozen=True)
class EnvConfig:
    suite: Literal["dmc", "gym", "atari", "minatar", "crafter", "none"]
    obs: Literal["state", "pixels", "both"]
    action_repeat: Count
    domain: str | None
    task: str | None
    camera: list[Whole]
    image_size: list[Count]
    cheap_rendering: bool
    coarse_shapes: bool
    id: str | None
    factory: str | None
    kwargs: dict[str, Any]
    wrappers: list[str]
    exclude: list[str]
    as_vector: list[str]
    as_image: list[str]
    action_range: list[float] | None
    action_mask: str | None
    batched: bool
    instances: Literal["auto", "many", "isolated", "one"]
    close_timeout: Positive

    @property
    def height_width(self) -> tuple[int, int]:
        return self.image_size[0], self.image_size[-1]

    @property
    def name(self) -> str:
        if self.suite == "dmc":
            return f"{self.domain}-{self.task}"
        if self.suite == "none":
            return "offline"
        if self.suite == "gym":
            return str(self.factory or self.id).rpartition(":")[2]
        return f"{self.suite}-{self.task}" if self.task else self.suite


@dataclass(frozen=True)
class LayerConfig:
    activation: Literal["silu", "elu"]
    norm: bool
    init: Literal["truncated", "glorot"]


@dataclass(frozen=True)
class RSSMConfig:
    cell: Literal["normed", "block", "gru"]
    recurrent: Count
    width: Count
    prior_layers: Count
    latent: Literal["gaussian", "categorical"]
    variables: Count
    classes: Count
    deviation: Literal["sigmoid", "softplus"]
    min_std: Positive


@dataclass(frozen=True)
class VectorConfig:
    standardise: bool
    width: Count
    encoder_layers: Whole
    decoder_layers: Whole


@dataclass(frozen=True)
class ImageConfig:
    network: Literal["thumbnail", "patch", "pooled", "strided"]
    channels: Count
    objective: Literal["thumbnail", "reconstruction", "agreement"]
    edges: bool


@dataclass(frozen=True)
class HeadConfig:
    layers: Whole
    width: Count
    output: Literal["gaussian", "twohot"]
    unit: Positive
    init_scale: NonNegative


@dataclass(frozen=True)
class ContinuationConfig:
    enabled: bool
    layers: Whole
    width: Count
    includes_discount: bool


@dataclass(frozen=True)
class ActorConfig:
    layers: Whole
    width: Count
    squash: bool
    mean_bound: Positive
    deviation: Literal["sigmoid", "softplus"]
    min_std: Positive
    init_scale: NonNegative
    exploration_std: NonNegative
    latent_noise: NonNegative
    evaluation: Literal["mode", "sample", "likeliest"]


@dataclass(frozen=True)
class EnsembleConfig:
    members: Whole
    width: Count


@dataclass(frozen=True)
class ModelConfig:
    layer: LayerConfig
    rssm: RSSMConfig
    vector: VectorConfig
    image: ImageConfig
    reward: HeadConfig
    continuation: ContinuationConfig
    critic: HeadConfig
    actor: ActorConfig
    ensemble: EnsembleConfig
    encoders: dict[str, str]


@dataclass(frozen=True)
class LossWeights:
    vector: NonNegative
    category: NonNegative
    image: NonNegative
    thumbnail: NonNegative
    motion: NonNegative
    agreement: NonNegative
    reward: NonNegative
    continuation: NonNegative
    dynamics: NonNegative
    representation: NonNegative
    actor: NonNegative
    critic: NonNegative
    replay_value: NonNegative
    ensemble: NonNegative


@dataclass(frozen=True)
class RewardWeights:
    task: NonNegative
    disagreement: float
    fading: bool


@dataclass(frozen=True)
class TermConfig:
    factory: str
    weight: NonNegative = 1.0


@dataclass(frozen=True)
class OptimiserConfig:
    rule: Literal["adam", "laprop", "muon"]
    model_lr: NonNegative
    actor_lr: NonNegative
    critic_lr: NonNegative
    epsilon: Positive
    clip: Positive
    warmup: Whole


@dataclass(frozen=True)
class LearnerConfig:
    batch_size: Count
    length: Annotated[int, Range(2)]
    context: Literal["state", "action", "none"]
    scale_rewards: bool
    vector_limit: Count | None
    image_compression: Positive
    free_nats: NonNegative
    floor_after_mean: bool
    horizon: Annotated[int, Range(2)]
    imagine_every: Count
    imagine_from_last: bool
    imagination_noise: NonNegative
    discount: Fraction
    return_lambda: Fraction
    replay_lambda: Fraction | None
    expectile: Fraction
    value_includes_arrival: bool
    actor_gradient: Literal["dynamics", "reinforce"]
    entropy: NonNegative
    entropy_target: float | None
    scale_returns: bool
    slow_critic_rate: Fraction
    average_rate: Fraction
    rewards: RewardWeights
    weights: LossWeights
    optimiser: OptimiserConfig
    rollout: Literal["loop", "scan", "unroll"]
    cuda_graph: bool
    max_skips: Count
    terms: dict[str, TermConfig]

    @property
    def window(self) -> int:
        """Rows drawn per window: the trained ones, after a context row if there is one."""
        return self.length + (self.context != "none")


@dataclass(frozen=True)
class CollectorConfig:
    kind: Literal["process", "inline", "ray"]
    workers: Count | None
    envs: Count
    rollout_length: Count
    policy: Literal["agent", "random", "constant"]
    devices: list[str]
    handshake_timeout: Positive
    rollout_timeout: Positive
    max_failures: Count
    address: str | None
    cpus: NonNegative
    realtime: bool

    @property
    def worker_count(self) -> int:
        """A launch fills in `workers` before it starts any."""
        return self.workers or 1


@dataclass(frozen=True)
class PrefillConfig:
    steps: Whole
    random: bool
    updates: Whole | None


@dataclass(frozen=True)
class ReplayConfig:
    capacity: Count
    online: bool
    recency: Annotated[float, Range(1)]
    storage: Literal["memory", "disk"]


@dataclass(frozen=True)
class DataConfig:
    path: str | None
    updates: Whole | None
    share: Fraction
    cloning: NonNegative

    @property
    def first_updates(self) -> int:
        """Those before any collection."""
        return DATA_UPDATES * bool(self.path) if self.updates is None else self.updates


@dataclass(frozen=True)
class EvalConfig:
    every_frames: Whole
    episodes: Whole
    max_steps: Count


@dataclass(frozen=True)
class LogConfig:
    every_frames: Count
    report_every_frames: Whole
    tensorboard: bool
    info: list[str]


@dataclass(frozen=True)
class CheckpointConfig:
    every_seconds: Positive


@dataclass(frozen=True)
class WandbConfig:
    mode: Literal["auto", "online", "offline", "disabled"]
    project: str | None
    entity: str | None
    group: str | None
    timeout: Positive
    name: str | None
    tags: list[str] | None
    notes: str | None


@dataclass(frozen=True)
class ProfileConfig:
    enabled: bool
    warmup: Whole
    steps: Count


@dataclass(frozen=True)
class Config:
    recipe: str
    size: str | None
    frames: Whole
    train_ratio: NonNegative
    seed: Annotated[int, Range(0, 2**32 - 1)]
    run_dir: str | None
    init_from: str | None
    trust: bool
    device: str
    precision: Literal["auto", "float32", "bfloat16"]
    compile: Literal["auto", "true", "false"]
    threads: Count | None
    rank_timeout: Positive
    env: EnvConfig
    model: ModelConfig
    learner: LearnerConfig
    collector: CollectorConfig
    prefill: PrefillConfig
    replay: ReplayConfig
    data: DataConfig
    eval: EvalConfig
    log: LogConfig
    checkpoint: CheckpointConfig
    wandb: WandbConfig
    profile: ProfileConfig

    @property
    def axis(self) -> str:
        """The counter that curves are drawn against."""
        return "frames" if self.frames else "updates"
