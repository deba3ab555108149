run_dir: null
steps: 3000   # agent steps to play; several episodes' worth is best
seed: 0
out: null     # null writes diagnosis.html into the run directory
