"""Find what holds a run back: the model, the critic or exploration. The last line is JSON."""

import dataclasses
import json
import math
from contextlib import closing
from typing import Annotated

import torch
from annotated_types import Ge, Le

from dreamer.api.policy import restored
from dreamer.cli.command import read_settings, run_command
from dreamer.cli.output import output_path, write_output
from dreamer.collection.protocol import Job
from dreamer.diagnosis.measures import measure
from dreamer.diagnosis.page import conclusion, page, shown
from dreamer.diagnosis.verdict import checks, suspect
from dreamer.learning.agent import Agent
from dreamer.records import allocate_columns
from dreamer.runs.checkpoints import Checkpoint, Choice, load_for_use
from dreamer.runs.metrics import read_metrics
from dreamer.settings.declaration import Whole, setting
from dreamer.system.devices import configure_process


@dataclasses.dataclass(frozen=True)
class Settings:
    run_dir: str = setting(None, "the run to diagnose")
    checkpoint: Choice = setting("latest", "the best is by evaluation return")
    trust: bool = setting(False, "lets a run that someone else made run the code that it names")
    steps: Annotated[int, Ge(20), Le(100_000)] = setting(3000, "to play; several episodes' worth")
    seed: Whole = setting(0, "of the episodes, and of what is imagined")
    out: str | None = setting(None, "null writes diagnosis.html into the run directory")


def play(checkpoint: Checkpoint, agent: Agent, steps: int, seed: int) -> dict[str, torch.Tensor]:
    """Rows [T, ...] of one environment, under the policy that the critic has learnt to judge."""
    config = checkpoint.config
    collector = dataclasses.replace(config.collector, rollout_length=steps, devices=["cpu"])
    job = Job(dataclasses.replace(config, collector=collector), checkpoint.spaces, 0, 1, seed, None)
    slot = allocate_columns(job.layout, job.slot_shape)
    with closing(job.stepper()) as stepper:
        stepper.load(0, torch.cat(agent.acting_tensors()))
        kept = stepper.fill(slot, "sample").kept
    return {key: rows[:, 0] if kept is None else rows[kept] for key, rows in slot.items()}


def main() -> None:
    settings = read_settings(Settings, "diagnose", __doc__)
    configure_process(threads=1)
    checkpoint = load_for_use(
        settings.run_dir, settings.checkpoint, settings.trust, ("env", "model")
    )
    config, run_dir = checkpoint.config, checkpoint.run_dir
    out = output_path(settings.out, run_dir / "diagnosis.html")
    # The user's terms have no part in what is measured.
    learner = dataclasses.replace(config.learner, terms={})
    cpu, metrics = torch.device("cpu"), read_metrics(run_dir)
    agent = restored(
        lambda: Agent(config.model, learner, checkpoint.spaces, cpu), checkpoint.tensors(), "agent."
    )

    rows = play(checkpoint, agent, settings.steps, settings.seed)
    measures = measure(agent, learner, rows, settings.seed)
    returns = [row["episode/return"] for row in metrics if "episode/return" in row]
    found = checks(measures, returns, learner.horizon)
    title = f"{config.env.name} at {checkpoint.content['counters'][config.axis]:,} {config.axis}"
    write_output(out, page(title, measures, found, metrics, config.axis).encode())

    for check in found:
        print(f"{'!' if check.fails else ' '} {check.part:<12}{shown(check):>6}  {check.meaning}")
    print(f"{conclusion(found)}\nWrote {out}")
    figures = {check.key: None if math.isnan(check.value) else check.value for check in found}
    figures |= {
        "imagined_return": float(measures.returns.imagined.mean()),
        "real_return": float(measures.returns.real.mean()),
        "entropy": measures.entropy,
    }
    print(json.dumps({"suspect": suspect(found), **figures, "page": str(out)}))


if __name__ == "__main__":
    run_command(main)
