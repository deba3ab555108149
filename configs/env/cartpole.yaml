domain: cartpole
task: swingup
