domain: humanoid
task: walk
