runs: []                 # run directories, folders of them, or glob patterns
out: curves.png          # or .svg, .pdf
x: frames                # frames, updates or seconds; runs on logs alone are drawn by updates
metric: episode/return   # any key of metrics.jsonl, such as eval/return
reference: null          # a CSV of published scores: method, obs, task, frames, mean, std
methods: []              # those of the reference to draw, such as [dreamerv3,sac]; all if empty
