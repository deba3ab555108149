run_dir: null        # the run to evaluate
checkpoint: latest   # or best, by evaluation return
trust: false         # lets a run that someone else made run the code that it names
episodes: 10         # to play
video: auto          # of the first episode, into the run's videos/; auto skips it where nothing can render
seed: 0              # of the episodes' starts, and of a policy that samples
save_episodes: null  # a folder, to which each episode is written as an episode file

# A run that learnt offline with no environment takes one as train does: env=gym env.id=Name-v0.
env:                 # changes to the run's environment, to test robustness
  kwargs: {}         # in place of the run's values for the same names
  wrappers: null     # [module:callable, ...] in place of the run's; null keeps those
