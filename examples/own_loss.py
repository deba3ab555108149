"""Add a term to the world model's objective: guess the action from the two states around it."""

import torch
from torch import nn

import dreamer


class InverseDynamics(nn.Module):
    def __init__(self, sizes):
        super().__init__()
        self.guess = nn.Sequential(
            nn.Linear(2 * sizes.features, 64), nn.SiLU(), nn.Linear(64, sizes.action)
        )

    def forward(self, world, steps):
        """Everything in `steps` is [time, batch, ...]. The mean of the result is the loss."""
        guess = self.guess(torch.cat([steps.features[:-1], steps.features[1:]], -1))
        error = (guess - steps.last_action[1:]).square().sum(-1)
        return error * ~steps.is_first[1:]  # No action leads to an episode's first step.


term = {"factory": InverseDynamics, "weight": 1.0}
run = dreamer.fit("Pendulum-v1", settings={"frames": 6000, "learner.terms.inverse": term})
for row in run.metrics():
    if "loss/inverse" in row:
        print(f"{row['frames']} frames: loss/inverse {row['loss/inverse']:.3f}")
