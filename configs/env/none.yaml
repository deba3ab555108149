# No environment: an offline run takes its spaces, and any action repeat, from data.path.
suite: none
action_repeat: 1
