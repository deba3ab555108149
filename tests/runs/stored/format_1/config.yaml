recipe: fast
size: null
frames: 150
train_ratio: 1.0
seed: 0
run_dir: format_1
device: cpu
precision: float32
compile: 'false'
threads: null
rank_timeout: 600.0
env:
  suite: gym
  obs: state
  action_repeat: 1
  domain: null
  task: null
  camera: 0
  cheap_rendering: true
  id: toy_envs:Counter-v0
  kwargs: {}
  exclude: []
  as_vector: []
  as_image: []
  action_range: null
model:
  layer:
    activation: silu
    norm: true
    init: truncated
  rssm:
    cell: normed
    recurrent: 16
    width: 16
    prior_layers: 1
    latent: gaussian
    variables: 4
    classes: 1
    deviation: sigmoid
    min_std: 0.03
  vector:
    standardise: true
    width: 16
    encoder_layers: 1
    decoder_layers: 2
  image:
    network: patch
    channels: 2
  reward:
    layers: 2
    width: 16
    output: gaussian
    unit: 1.0
    init_scale: 0.0
  continuation:
    enabled: true
    layers: 1
    width: 16
    includes_discount: false
  critic:
    layers: 2
    width: 16
    output: gaussian
    unit: 20.0
    init_scale: 0.0
  actor:
    layers: 2
    width: 16
    squash: true
    mean_bound: 5.0
    deviation: sigmoid
    min_std: 0.1
    init_scale: 0.01
    exploration_std: 0.0
    evaluation: mode
learner:
  batch_size: 4
  length: 4
  context: state
  scale_rewards: true
  free_nats: 1.0
  floor_after_mean: false
  horizon: 3
  imagine_every: 2
  imagine_from_last: true
  discount: 0.98
  return_lambda: 0.95
  value_includes_arrival: false
  actor_gradient: dynamics
  entropy: 0.005
  scale_returns: true
  slow_critic_rate: 0.1
  weights:
    vector: 10.0
    category: 10.0
    image: 3.0
    reward: 10.0
    continuation: 10.0
    dynamics: 1.0
    representation: 0.1
    actor: 1.0
    critic: 1.0
    replay_value: 0.0
  optimiser:
    rule: adam
    model_lr: 0.002
    actor_lr: 0.0015
    critic_lr: 0.002
    epsilon: 1.0e-08
    clip: 20.0
    warmup: 0
  rollout: loop
  cuda_graph: true
  max_skips: 10
collector:
  kind: inline
  workers: 1
  envs: 4
  rollout_length: 8
  policy: agent
  devices:
  - cpu
  handshake_timeout: 120.0
  rollout_timeout: 120.0
  max_failures: 5
  address: null
  cpus: 0.0
prefill:
  steps: 64
  random: false
  updates: null
replay:
  capacity: 1000000
  online: true
  storage: memory
eval:
  every_frames: 50000
  episodes: 0
  max_steps: 10000
log:
  every_frames: 100
  report_every_frames: 0
checkpoint:
  every_seconds: 300.0
wandb:
  mode: disabled
  project: dreamer
  entity: null
  group: null
  timeout: 60.0
profile:
  enabled: false
  warmup: 20
  steps: 10
