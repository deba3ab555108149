domain: finger
task: spin
