domain: walker
task: walk
