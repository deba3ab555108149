# @package hydra
# In place of Hydra's own defaults: a run directory holds all that Hydra would write.
run:
  dir: .   # any other stands in for run_dir
sweep:
  dir: ${sweep_dir:${run_dir},runs/sweep-${now:%Y%m%d-%H%M%S-%f}}
  subdir: ${job_name:}
