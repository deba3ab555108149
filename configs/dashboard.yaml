entity: null    # a wandb user or team; null is WANDB_ENTITY, or your default
project: null   # null is WANDB_PROJECT, or dreamer
