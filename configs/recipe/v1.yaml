# @package _global_
# Dreamer as danijar/dreamer runs it at commit 56d4d44.
# It states all that the method fixes, so that no change of a default moves it.
# `per_suite` picks a value for dm_control or for Gymnasium, whose episodes can terminate.
recipe: v1
train_ratio: 500

env: {action_repeat: 2, cheap_rendering: false, coarse_shapes: false}
collector: {envs: 1}
prefill: {steps: 2500, random: true, updates: 100}
replay: {capacity: 5_000_000, online: false, recency: 1, lone_reward: null, hindsight: 0}

model:
  layer: {activation: elu, norm: false, init: glorot}
  rssm:
    cell: gru
    recurrent: 200
    width: 200
    prior_layers: 1
    latent: gaussian
    variables: 30
    classes: 1
    deviation: softplus
    min_std: 0.1
    history: []
  vector:
    standardise: false
    width: 400
    encoder_layers: 2
    decoder_layers: 2
    gated: false
    noise_limit: null
  image: {network: strided, channels: 32, objective: reconstruction}
  outcomes_from: state
  reward: {layers: 2, width: 400, output: gaussian, unit: 1, init_scale: 1}
  continuation: {enabled: "${per_suite:false,true}", layers: 3, width: 400, includes_discount: true}
  critic: {layers: 3, width: 400, output: gaussian, unit: 1, init_scale: 1}
  actor:
    layers: 4
    width: 400
    squash: true
    mean_bound: 5
    deviation: softplus
    min_std: 1e-4
    init_scale: 1
    exploration_std: 0.3
    latent_noise: 1
    longest_hold: 0
    evaluation: likeliest
  ensemble: {members: 0}
  magnitude_width: 0

learner:
  batch_size: 50
  length: 50
  context: action
  scale_rewards: false
  vector_limit: null
  vector_floor: 0
  image_compression: 1
  free_nats: 3
  floor_after_mean: true
  horizon: 15
  imagine_every: 1
  imagine_from_last: ${per_suite:true,false}
  imagination_noise: 1
  discount: 0.99
  least_risk: 0
  return_lambda: 0.95
  replay_lambda: null
  replay_regret: null
  real_steps: 0
  expectile: 0.5
  value_includes_arrival: true
  actor_gradient: dynamics
  entropy: 0
  entropy_target: null
  barrier: 0
  scale_returns: false
  slow_critic_rate: 0
  baseline_rate: 0
  average_rate: 0
  rewards: {task: 1, disagreement: 0, fading: false}
  weights:               # a unit Gaussian's loss is half the squared error
    vector: 0.5
    category: 1
    image: 0.5
    reward: 0.5
    continuation: 10
    dynamics: 1          # these two together have the gradient of one plain KL
    representation: 1
    value_gap: 0
    actor: 1
    critic: 0.5
    replay_value: 0
  optimiser:
    rule: adam
    model_lr: 6e-4
    actor_lr: 8e-5
    critic_lr: 8e-5
    epsilon: 1e-7
    clip: 100
    actor_spike: null
    warmup: 0
