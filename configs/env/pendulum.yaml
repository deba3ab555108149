domain: pendulum
task: swingup
