# env.task is asterix, breakout, freeway, seaquest or space_invaders.
suite: minatar
task: breakout
action_repeat: 1
