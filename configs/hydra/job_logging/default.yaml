# In place of Hydra's own default, which writes a log file.
defaults: [none]
