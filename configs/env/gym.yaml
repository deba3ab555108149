# Any Gymnasium environment, by env.id; or your own of either kind, by env.factory.
suite: gym
action_repeat: 1
