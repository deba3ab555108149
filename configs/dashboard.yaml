entity: null       # your wandb user or team
project: dreamer
