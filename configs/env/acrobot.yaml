domain: acrobot
task: swingup
