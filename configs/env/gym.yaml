# Any Gymnasium environment: set env.id.
suite: gym
action_repeat: 1
