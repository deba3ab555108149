# Settings of `python -m dreamer.train` and `dreamer.fit`. Those of the algorithm are in recipe/.
defaults:
  - _self_
  - collector: process   # process, inline (in this process, and repeatable) or ray
  - recipe: fast         # fast, v3 or v1
  - env: walker          # a domain of dm_control, or gym, dmc, atari, minatar or crafter
  - experiment: null     # a file of your own, which may set any group or key

frames: 200_000        # simulator steps to train for; 0 learns from data.path alone
seed: 0                # of the weights, the environments and all sampling
run_dir: null          # null makes a new one under runs/; an existing one is resumed
init_from: null        # a run directory; a new run then starts from its weights
trust: false           # lets a run that someone else made run the code that it names
device: auto           # auto, cpu, cuda or cuda:N
precision: auto        # of activations; auto is bfloat16 where the hardware has it
compile: auto          # fused kernels on a CPU; on a GPU, torch.compile if the run is long
threads: null          # of the learner; null leaves a core to each worker
rank_timeout: 600      # seconds that a torchrun rank waits for the others
size: null             # 1m, 12m or 50m; V3 also has 25m, 100m, 200m and 400m

env:
  suite: dmc           # dmc, gym, atari, minatar or crafter; env= sets it
  obs: state           # state or pixels; for dm_control, also both
  domain: null         # of dm_control, such as walker
  task: null           # of that domain, or the game of env=atari or env=minatar
  camera: 0            # of dm_control, or a list of them, as in [0,1]; videos use the first
  image_size: 64       # or [height,width], in multiples of 16; other images are resized to it
  id: null             # Gymnasium: [module:]Name-v0
  factory: null        # module:callable, which returns your own Gymnasium or dm_env environment
  kwargs: {}           # passed to the factory, to gymnasium.make, or to the dm_control task
  wrappers: []         # [module:callable, ...], each given the environment; the first is innermost
  exclude: []          # observation keys to leave out
  as_vector: []        # observation keys to send to the vector encoder
  as_image: []         # observation keys to send to the image encoder
  action_range: null   # [low, high] for actions that have no bounds
  action_mask: auto    # the key of the legal actions, in the observation or info; null for none
  batched: false       # true takes the id's VectorEnv even if it has a single environment too
  instances: auto      # how many can be open: many, isolated (one per process) or one; auto tests it
  close_timeout: 10    # seconds that each instance's close() may take

collector:
  workers: null            # null is 1, or by the free cores when the learner is on a GPU
  rollout_length: 8        # steps per environment in one slot
  policy: agent            # random or constant show the collector's own cost
  devices: [cpu]           # for the workers' policies, dealt out in turn
  handshake_timeout: 120   # seconds for a worker to start and take its first weights
  rollout_timeout: 120     # seconds for one rollout, after which a worker counts as hung
  max_failures: 5          # in a row, of one environment or one worker, before giving up
  address: null            # Ray: the cluster to join; null starts a local Ray
  cpus: 0                  # Ray: CPUs reserved per worker; with 0, one always finds a node
  realtime: false          # one device that sets the pace, and never waits for the learner

model:
  encoders: {}         # your own, by observation key: KEY: module:callable

learner:
  terms: {}            # your own losses: NAME: {factory: module:callable, weight: 1}
  rollout: loop        # has no effect; accepted so that older commands still run
  cuda_graph: true     # capture the whole update on a GPU
  max_skips: 10        # updates in a row that are not finite before giving up

replay:
  storage: memory      # or disk, in the run directory

data:
  path: null           # logged episodes: a folder of episode files, a run directory or a Minari dataset
  updates: null        # on them alone, before any collection; null is 1,000
  share: 0.25          # of each batch, once there are collected rows
  cloning: 0.02        # how strongly the actor is held to the logged actions; 0 not at all

eval:
  every_frames: 50_000   # 0 evaluates only at the end
  episodes: 10           # 0 never evaluates
  max_steps: 10_000      # agent steps after which an episode is cut short

log:
  every_frames: 2_000           # between rows of losses and timings
  report_every_frames: 50_000   # open-loop predictions; 0 for none
  info: []                      # keys of an episode's last info to log; is_success and success always are
  tensorboard: false            # also write event files, into the run's tensorboard/

checkpoint:
  every_seconds: 300   # between saves; every ending saves too

wandb:                 # auto and null leave the choice to WANDB_* variables and wandb's own files
  mode: auto           # online, offline or disabled; auto is offline if you are not logged in
  project: null        # failing those, dreamer
  entity: null         # a user or team
  group: null          # for runs that belong together
  name: null           # failing those, the run directory's name
  tags: null           # [a, b]
  notes: null          # free text
  timeout: 60          # seconds to let wandb finish after a complete run

profile:
  enabled: false       # write Chrome traces into the run's profile/
  warmup: 20           # updates, or a worker's rollouts, before the trace
  steps: 10            # traced
