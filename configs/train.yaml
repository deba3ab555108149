# Files to choose, as in env=cheetah. They, and then key=value, replace the settings' defaults.
# A default ${per_size:a,b,c,d} is a with no size, and b, c or d with size=1m, 12m or 50m.
# A default ${at_size:1m,a,b} is a with size=1m, and otherwise b.
defaults:
  - _self_
  - collector: process   # process, inline (in this process, and repeatable) or ray
  - recipe: fast         # fast, v3 or v1
  - env: walker          # a domain of dm_control, or gym, dmc, metaworld, atari, minatar, crafter
  - experiment: null     # a file of your own, which may set any group or key
