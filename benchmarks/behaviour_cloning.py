"""The baseline of logged.py: a network from observations to actions, fitted by least squares."""

import statistics

import numpy as np
import torch
from torch import nn

from dreamer.data.loading import open_source, read_source
from dreamer.envs.codec import Codec, pick
from dreamer.envs.opening import make_environment
from dreamer.settings.config import Config

WIDTH, BATCH, STEPS = 256, 256, 3000


def cloned_score(config: Config, metric: str) -> float:
    """The mean return, or the mean of that key of the last info, over `eval.episodes`."""
    torch.set_num_threads(1)
    torch.manual_seed(config.seed)
    env = make_environment(config.env, 1000 + config.seed)
    rows = read_source(open_source(config), config, env.spaces)
    acted = ~rows.column("is_last")
    seen, taken = (torch.from_numpy(rows.column(key)[acted]) for key in ("vector", "action"))
    mean, spread = seen.mean(0), seen.std(0) + 1e-3
    network = nn.Sequential(
        *(nn.Linear(seen.shape[1], WIDTH), nn.ReLU(), nn.Linear(WIDTH, WIDTH), nn.ReLU()),
        *(nn.Linear(WIDTH, taken.shape[1]), nn.Tanh()),
    )
    optimiser = torch.optim.Adam(network.parameters(), 2e-3, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, STEPS)
    for batch in torch.randint(len(seen), (STEPS, BATCH)):
        optimiser.zero_grad()
        (network((seen[batch] - mean) / spread) - taken[batch]).square().mean().backward()
        optimiser.step()
        schedule.step()

    codec, row, scores = Codec(env.spaces), {"vector": np.zeros_like(seen[:1].numpy())}, []
    for _ in range(config.eval.episodes):
        observation, total, is_last = env.reset(), 0.0, False
        while not is_last:
            codec.write(observation, row, 0)
            action = network((torch.from_numpy(row["vector"]) - mean) / spread).detach()
            step = env.step(pick(codec.actions(action.numpy()), 0))
            observation, total, is_last = step.observation, total + step.reward, step.is_last
        scores.append(float(total if metric == "return" else step.info[metric]))
    env.close()
    return statistics.fmean(scores)
