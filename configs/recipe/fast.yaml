# @package _global_
# Our own recipe, sized for a CPU. docs/recipes.md gives the reasons.
# `per_size` lists the default, then the values for size=1m, 12m and 50m, which suit a GPU.
recipe: fast
train_ratio: ${per_size:32,64,128,256}   # rows trained on per agent step

env:
  action_repeat: 2
  cheap_rendering: true  # no shadows or reflections
  coarse_shapes: true    # with it: few faces on observed round shapes; false drops multisampling instead

collector:
  envs: 4                # in total, over all workers

prefill:
  steps: 1000            # agent steps before the first update
  random: false          # collect them at random, not with the untrained policy
  updates: null          # owed when they are in; null is their share at the train ratio

replay:
  capacity: 1_000_000    # rows; only those in use take memory
  online: true           # train on each new window once before sampling uniformly
  recency: 3             # the oldest share s of the rows gets s^recency of the draws; 1 is uniform

model:
  layer: {activation: silu, norm: true, init: truncated}
  rssm:
    cell: normed
    recurrent: ${per_size:128,256,896,1792}
    width: ${per_size:128,256,896,1792}
    prior_layers: 1
    latent: gaussian
    variables: ${per_size:32,32,64,64}
    classes: 1           # categorical latents only
    deviation: sigmoid   # Gaussian latents only, like min_std
    min_std: 0.03
  vector:
    standardise: true
    width: ${per_size:128,256,896,1792}
    encoder_layers: 1
    decoder_layers: 2
  image:
    network: thumbnail
    channels: ${per_size:16,24,48,64}
    objective: thumbnail
    edges: false         # thumbnails of outlines, not of colours
  reward:
    layers: 2
    width: ${per_size:64,128,512,1024}
    output: gaussian
    unit: 1
    init_scale: 0
  continuation: {enabled: true, layers: 1, width: "${per_size:32,64,128,256}", includes_discount: false}
  critic:
    layers: 2
    width: ${per_size:96,192,640,1408}
    output: gaussian
    unit: 20
    init_scale: 0
  actor:
    layers: 2
    width: ${per_size:96,192,640,1408}
    squash: true         # tanh of the sample
    mean_bound: 5
    deviation: sigmoid
    min_std: 0.1
    init_scale: 0.01
    exploration_std: 0   # extra noise while collecting
    latent_noise: 0      # share of its deviation with which z is drawn while collecting
    evaluation: mode     # mode, sample, or the likeliest of 100 samples
  ensemble: {members: 3, width: 48}   # predictors of the next latent, for learner.rewards

learner:
  batch_size: ${per_size:32,64,128,256}
  length: 8              # trained rows per window
  context: state         # what a window takes from the row before it: state, action or none
  scale_rewards: true    # divide rewards by their running root mean square
  vector_limit: 24       # a longer vector weighs only as much as this many values; null for no limit
  image_compression: 4   # with images, the representation weight is this many times as great
  free_nats: 1
  floor_after_mean: false
  horizon: 8
  imagine_every: 2       # every n-th row starts a rollout
  imagine_from_last: true
  imagination_noise: 0.3   # share of the prior's deviation with which z is drawn; 1 under reinforce
  discount: 0.99
  return_lambda: 0.95
  replay_lambda: 0.7         # along replayed rows; null is return_lambda
  expectile: 0.3             # of imagined returns, which the critic learns; 0.5 is the mean
  value_includes_arrival: false
  actor_gradient: dynamics   # discrete choices always use reinforce
  entropy: 5e-3
  entropy_target: -1.2       # nats per continuous action, for which the weight above is tuned
  scale_returns: true
  slow_critic_rate: 0.1      # 0 for no slow critic
  average_rate: 0.01         # of the moving average of weights that is evaluated and exported; 0 for none
  rewards:               # what the actor is paid in imagination
    task: 1              # 0 explores without the task's reward
    disagreement: ${when:${model.ensemble.members},0.3,0}   # over its running mean; below 0 it is a penalty
    fading: true         # pay it only while the task pays for almost nothing
  weights:
    vector: 6
    category: 10
    image: 3
    thumbnail: 15
    motion: 10
    agreement: 1
    reward: 10
    continuation: 10
    dynamics: 1
    representation: 0.1
    actor: 1
    critic: 1
    replay_value: ${when:${learner.value_includes_arrival},0,2}
    ensemble: 0.1
  optimiser:
    rule: muon
    model_lr: ${per_size:2e-3,1.4e-3,7e-4,5e-4}   # as the inverse root of the width
    actor_lr: ${per_size:3e-3,2e-3,1e-3,7e-4}
    critic_lr: ${per_size:4e-3,2.8e-3,1.4e-3,1e-3}
    epsilon: 1e-8
    clip: 20
    warmup: 0
