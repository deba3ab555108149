# @package _global_
# Our own recipe is the defaults, which dreamer/settings/algorithm.py declares.
recipe: fast
