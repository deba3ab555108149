"""Compare what a trained agent imagines with what happens when it acts.

For dm_control runs of a recipe with a stored context, such as the default one.
"""

import argparse

import torch

from dreamer.collection.stepper import Stepper
from dreamer.learning.learner import Learner
from dreamer.learning.open_loop import OBSERVED_ROWS, PREDICTED_ROWS, predict_open_loop
from dreamer.models.world import reward_unit
from dreamer.records import allocate, row_layout
from dreamer.runs.checkpoints import load_newest
from dreamer.system.devices import Placement, configure_process

CPU = torch.device("cpu")
EPISODES = 4
FRAMES = 1000  # Of an episode.


@torch.no_grad()
def diagnose(run_dir: str) -> str:
    checkpoint = load_newest(run_dir)
    config, spaces, settings = checkpoint.config, checkpoint.spaces, checkpoint.config.learner
    learner = Learner(config.model, settings, spaces, Placement(CPU))
    learner.load_state_dict(checkpoint.tensors())
    stepper, steps = Stepper(config, spaces, EPISODES, 0, CPU), FRAMES // config.env.action_repeat
    stepper.load(0, torch.cat(learner.agent.acting_tensors()))
    rows = allocate(row_layout(spaces, config.model.rssm), (steps, EPISODES))
    stepper.fill(rows, "explore")

    def windows(length: int) -> dict[str, torch.Tensor]:
        """[B, length], from each episode's first half, so that the future is known."""
        starts = torch.linspace(0, steps // 2, settings.batch_size).long()
        episodes = torch.arange(settings.batch_size) % EPISODES
        picked = rows[starts[:, None] + torch.arange(length), episodes[:, None]]
        return dict(picked.items())

    future = steps // 2 - settings.window - settings.horizon
    rewards = windows(settings.window + settings.horizon + future)["reward"][:, 2:]
    real = rewards.unfold(1, future, 1) @ settings.discount ** torch.arange(future)
    metrics = learner.objective(windows(settings.window), learner.noise(0)).metrics
    imagined = metrics["critic/imagined_return"] * reward_unit(learner.agent.world.reward_moments)
    error = predict_open_loop(
        learner.agent.world, windows(OBSERVED_ROWS + PREDICTED_ROWS)
    ).errors.mean()
    saturation = metrics["actor/saturation"]
    figures = f"{imagined:.1f} | {real.mean():.1f} | {error:.2f} | {saturation:.0%}"
    return f"| {config.env.name} | {figures} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run_dirs", nargs="+")
    configure_process(1)
    print("| Task | Imagined return | Real return | Open-loop error | Saturated actions |")
    print("|---" * 5 + "|")
    for run_dir in parser.parse_args().run_dirs:
        print(diagnose(run_dir), flush=True)


if __name__ == "__main__":
    main()
