"""Find what holds a run back: the model, the critic or exploration. The last line is JSON."""

import dataclasses
import json
import math
from contextlib import closing
from typing import Annotated

import torch
from annotated_types import Ge, Le

from dreamer.cli.command import read_settings, run_command
from dreamer.cli.output import output_path, write_output
from dreamer.collection.acting import Behaviour
from dreamer.collection.protocol import Job
from dreamer.deciding.uncertainty import Uncertainty
from dreamer.diagnosis.calibration import calibration
from dreamer.diagnosis.measures import measure
from dreamer.diagnosis.page import conclusion, page, shown
from dreamer.diagnosis.verdict import checks, culprit
from dreamer.envs.reward_function import reward_function_of
from dreamer.learning.agent import Agent
from dreamer.models.clone import Clone
from dreamer.records import allocate_columns, numpy_views
from dreamer.replay.buffer import rewards_at
from dreamer.runs.checkpoints import Checkpoint, Choice, load_for_use
from dreamer.runs.metrics import read_metrics
from dreamer.runs.networks import restored
from dreamer.settings.config import Config
from dreamer.settings.declaration import Whole, setting
from dreamer.spaces import Spaces
from dreamer.system.devices import configure_process

LONGEST_HOLD = 200  # Steps.


@dataclasses.dataclass(frozen=True)
class Settings:
    run_dir: str = setting(None, "the run to diagnose")
    checkpoint: Choice = setting("latest", "the best is by evaluation return")
    trust: bool = setting(False, "lets a run that someone else made run the code that it names")
    steps: Annotated[int, Ge(20), Le(100_000)] = setting(3000, "to play; several episodes' worth")
    random: bool | None = setting(
        None, "play as many again at random; null does, unless real-time or learner.held_share=0"
    )
    seed: Whole = setting(0, "of the episodes, and of what is imagined")
    out: str | None = setting(None, "null writes diagnosis.html into the run directory")


def opened(checkpoint: Checkpoint) -> tuple[Config, Agent]:
    """The run's agent, made to hold a random action at every step on which it explores."""
    config = checkpoint.config
    actor = dataclasses.replace(config.model.actor, longest_hold=LONGEST_HOLD)
    model = dataclasses.replace(config.model, actor=actor)
    learner = dataclasses.replace(config.learner, terms={})  # They have no part in the measures.
    tensors = checkpoint.tensors() | {"agent.actor.held_share": torch.ones(())}
    cpu = torch.device("cpu")
    agent = restored(lambda: Agent(model, learner, checkpoint.spaces, cpu), tensors, "agent.")
    return dataclasses.replace(config, model=model, learner=learner), agent


def is_cloning(checkpoint: Checkpoint) -> bool:
    """Whether its batches held the actor to the logs, as `MixedReplay` marks them."""
    data = checkpoint.config.data
    if not data.path:
        return False
    if not checkpoint.content["counters"]["steps"]:
        return True
    if not data.cloning or "agent.clone.in_charge" not in (tensors := checkpoint.tensors()):
        return False
    clone = restored(lambda: Clone(checkpoint.spaces), tensors, "agent.clone.")
    return bool(clone.in_charge) and clone.predicts_logs


def play(
    config: Config, spaces: Spaces, agent: Agent, behaviour: Behaviour, steps: int, seed: int
) -> dict[str, torch.Tensor]:
    """Rows [T, ...] of one environment."""
    collector = dataclasses.replace(config.collector, rollout_length=steps, devices=["cpu"])
    no_limit = dataclasses.replace(config.constraint, key=None)  # So that every episode explores.
    config = dataclasses.replace(config, collector=collector, constraint=no_limit)
    job = Job(config, spaces, 0, 1, seed, None)
    slot = allocate_columns(job.layout, job.slot_shape)
    with closing(job.stepper()) as stepper:
        stepper.load(0, torch.cat(agent.acting_tensors()))
        kept = stepper.fill(slot, behaviour).kept
    rows = {key: rows[:, 0] if kept is None else rows[kept] for key, rows in slot.items()}
    if function := reward_function_of(config, spaces):
        columns = numpy_views(rows)
        after = (~columns["is_first"]).nonzero()[0]
        columns["reward"][after] = rewards_at(function.of_rows, columns, after - 1, after)
    return rows


def main() -> None:
    settings = read_settings(Settings, "diagnose", __doc__)
    configure_process(threads=1)
    checkpoint = load_for_use(
        settings.run_dir, settings.checkpoint, settings.trust, ("env", "model", "reward_function")
    )
    run_dir, steps, seed = checkpoint.run_dir, settings.steps, settings.seed
    out = output_path(settings.out, run_dir / "diagnosis.html")
    (config, agent), metrics = opened(checkpoint), read_metrics(run_dir)
    if (random := settings.random) is None:  # Such actions may harm a real machine.
        random = config.learner.held_share > 0 and not config.collector.realtime

    # Sampled actions are the policy that the critic has learnt to judge.
    rows = play(config, checkpoint.spaces, agent, "sample", steps, seed)
    others = play(config, checkpoint.spaces, agent, "explore", steps, seed + 1) if random else None
    measures = measure(agent, config.learner, rows, others, seed, is_cloning(checkpoint))
    bands = calibration(agent.world, Uncertainty(agent.world, checkpoint, settings.trust), rows)
    returns = [row["episode/return"] for row in metrics if "episode/return" in row]
    found = checks(measures, returns, config.learner.horizon)
    title = f"{config.env.name} at {checkpoint.content['counters'][config.axis]:,} {config.axis}"
    write_output(out, page(title, measures, found, metrics, config.axis, bands).encode())

    for check in found:
        print(f"{'!' if check.fails else ' '} {check.part:<12}{shown(check):>13}  {check.meaning}")
    if bands:
        print(bands)
    print(f"{conclusion(found)}\nWrote {out}")
    figures = {check.key: None if math.isnan(check.value) else check.value for check in found}
    figures |= {
        "imagined_return": float(measures.returns.imagined.mean()),
        "real_return": float(measures.returns.real.mean()),
        "entropy": measures.entropy,
    }
    figures |= bands.figures() if bands else {}
    first = culprit(found)
    verdict = {"suspect": first and first.part, "cause": first and first.key}
    print(json.dumps({**verdict, **figures, "page": str(out)}))


if __name__ == "__main__":
    run_command(main)
