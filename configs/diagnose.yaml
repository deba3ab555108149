run_dir: null        # the run to diagnose
checkpoint: latest   # or best, by evaluation return
trust: false         # lets a run that someone else made run the code that it names
steps: 3000          # agent steps to play; several episodes' worth is best
seed: 0              # of the episodes, and of what is imagined
out: null            # null writes diagnosis.html into the run directory
