# @package _global_
# Our own recipe, sized for a CPU. docs/recipes.md gives the reasons.
recipe: fast
train_ratio: 24          # rows trained on per agent step

env:
  action_repeat: 2
  cheap_rendering: true  # no shadows, reflections or multisampling

collector:
  envs: 4                # in total, over all workers

prefill:
  steps: 1000            # agent steps before the first update
  random: false          # collect them at random, not with the untrained policy
  updates: null          # owed when they are in; null is their share at the train ratio

replay:
  capacity: 1_000_000    # rows; only those in use take memory
  online: true           # train on each new window once before sampling uniformly

model:
  layer: {activation: silu, norm: true, init: truncated}
  rssm:
    cell: normed
    recurrent: 128
    width: 128
    prior_layers: 1
    latent: gaussian
    variables: 32
    classes: 1           # categorical latents only
    deviation: sigmoid   # Gaussian latents only, like min_std
    min_std: 0.03
  vector: {standardise: true, width: 128, encoder_layers: 1, decoder_layers: 2}
  image: {network: patch, channels: 16}
  reward: {layers: 2, width: 64, output: gaussian, unit: 1, init_scale: 0}
  continuation: {enabled: true, layers: 1, width: 32, includes_discount: false}
  critic: {layers: 2, width: 96, output: gaussian, unit: 20, init_scale: 0}
  actor:
    layers: 2
    width: 96
    squash: true         # tanh of the sample
    mean_bound: 5
    deviation: sigmoid
    min_std: 0.1
    init_scale: 0.01
    exploration_std: 0   # extra noise while collecting
    evaluation: mode     # mode, sample, or the likeliest of 100 samples

learner:
  batch_size: 32
  length: 8              # trained rows per window
  context: state         # what a window takes from the row before it: state, action or none
  scale_rewards: true    # divide rewards by their running root mean square
  free_nats: 1
  floor_after_mean: false
  horizon: 8
  imagine_every: 2       # every n-th row starts a rollout
  imagine_from_last: true
  discount: 0.98
  return_lambda: 0.95
  value_includes_arrival: false
  actor_gradient: dynamics   # discrete choices always use reinforce
  entropy: 5e-3
  scale_returns: true
  slow_critic_rate: 0.1      # 0 for no slow critic
  weights:
    vector: 10
    category: 10
    image: 3
    reward: 10
    continuation: 10
    dynamics: 1
    representation: 0.1
    actor: 1
    critic: 1
    replay_value: 0
  optimiser:
    rule: muon
    model_lr: 2e-3
    actor_lr: 1.5e-3
    critic_lr: 2e-3
    epsilon: 1e-8
    clip: 20
    warmup: 0
