domain: cheetah
task: run
