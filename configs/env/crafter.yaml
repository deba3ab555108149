# @package _global_
frames: 1_000_000
env:
  suite: crafter
  action_repeat: 1
