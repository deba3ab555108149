domain: hopper
task: hop
