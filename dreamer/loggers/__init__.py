"""What a run tells while it trains: on the console, and to wandb and TensorBoard."""
