domain: quadruped
task: walk
camera: 2
