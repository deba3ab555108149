# @package _global_
# DreamerV3 as danijar/dreamerv3 runs it at commit e3f0224.
# It states all that the method fixes, so that no change of a default moves it.
# `per_obs` picks the authors' preset for state or for pixels, and `per_game` puts theirs for
# Atari 100k or for Crafter in its place. `sized` scales a 1m width to `size`.
recipe: v3
size: ${per_game:${per_obs:1m,200m},200m,200m}
train_ratio: ${per_game:${per_obs:1024,256},256,512}

env: {action_repeat: 1, cheap_rendering: false, coarse_shapes: false}
collector: {envs: "${per_game:16,1,1}"}
# Until 16 x 64 windows exist, which takes 64 more steps for each stream.
prefill: {steps: "${per_game:2048,1088,1088}", random: false, updates: 0}
replay: {capacity: 5_000_000, online: true, recency: 1, lone_reward: null, hindsight: 0}

model:
  layer: {activation: silu, norm: true, init: truncated}
  rssm:
    cell: block
    recurrent: ${sized:512}
    width: ${sized:64}
    prior_layers: 2
    latent: categorical
    variables: 32
    classes: ${sized:4}
    deviation: sigmoid
    min_std: 0.1
    history: []
  vector:
    standardise: false
    width: ${sized:64}
    encoder_layers: 3
    decoder_layers: 3
    gated: false
    noise_limit: null
  image: {network: pooled, channels: "${sized:4}", objective: reconstruction}
  outcomes_from: state
  reward: {layers: 1, width: "${sized:64}", output: twohot, unit: 1, init_scale: 0}
  continuation: {enabled: true, layers: 1, width: "${sized:64}", includes_discount: true}
  critic: {layers: 3, width: "${sized:64}", output: twohot, unit: 1, init_scale: 0}
  actor:
    layers: 3
    width: ${sized:64}
    squash: false
    mean_bound: 1
    deviation: sigmoid
    min_std: 0.1
    init_scale: 0.01
    exploration_std: 0
    latent_noise: 1
    longest_hold: 0
    evaluation: sample
  ensemble: {members: 0}
  magnitude_width: 0

learner:
  batch_size: 16
  length: 64
  context: state
  scale_rewards: false
  vector_limit: null
  vector_floor: 0
  image_compression: 1
  free_nats: 1
  floor_after_mean: false
  horizon: 15
  imagine_every: 1
  imagine_from_last: true
  imagination_noise: 1
  discount: 0.996996996996997   # 1 - 1/333
  least_risk: 0
  return_lambda: 0.95
  replay_lambda: null
  replay_regret: null
  real_steps: 0
  expectile: 0.5
  value_includes_arrival: false
  actor_gradient: reinforce
  entropy: 3e-4
  entropy_target: null
  barrier: 0
  scale_returns: true
  slow_critic_rate: 0.02
  baseline_rate: 0
  average_rate: 0
  rewards: {task: 1, disagreement: 0, fading: false, fading_updates: 15000}
  weights:
    vector: 1
    category: 1
    image: 1
    agreement: 0.05
    reward: 1
    continuation: 1
    dynamics: 1
    representation: 0.1
    value_gap: 0
    actor: 1
    critic: 1
    replay_value: 0.3
  optimiser:
    rule: laprop
    model_lr: 4e-5
    actor_lr: ${.model_lr}
    critic_lr: ${.model_lr}
    epsilon: 1e-20
    clip: 0.3
    actor_spike: null
    warmup: 1000
