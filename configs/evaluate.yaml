run_dir: null
episodes: 10
video: auto   # of the first episode, into the run's videos/; auto skips it where nothing can render
seed: 0
