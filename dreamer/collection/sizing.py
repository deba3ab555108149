"""How many workers and environments a run gets, once its environment has been tried."""

import dataclasses

import torch

from dreamer.envs.probe import Probe
from dreamer.envs.sharing import UNPROVEN, Sharing
from dreamer.errors import DreamerError
from dreamer.settings.config import Config
from dreamer.spaces import Spaces
from dreamer.system.devices import choose_workers, learner_threads

MOST_IN_DOUBT = 16  # Processes that are started on no more than a suspicion.


def affordable(probe: Probe, config: Config, begun: Config | None = None) -> Probe:
    """The probe's advice, as far as these settings, and those of a run that resumes, allow."""
    sharing, collector = probe.sharing, config.collector
    if begun and config.env.instances == "auto" and not collector.realtime:
        # The number of environments is the number of streams in replay, and cannot change.
        if begun.env.instances == "one" != sharing.instances:
            sharing = Sharing("one", "The run began so")
        elif sharing.instances == "one" != begun.env.instances and begun.collector.envs > 1:
            sharing = Sharing("isolated", f"{sharing.reason}, but the run began with several")
    if sharing == UNPROVEN and (collector.envs > MOST_IN_DOUBT or probe.batch is not None):
        advice = "if they share a simulator, set env.instances=isolated"
        sharing = Sharing("many", f"{sharing.reason}; {advice}")
    if sharing.instances == "isolated" and probe.batch is not None and collector.kind == "inline":
        sharing = sharing._replace(instances="one")
    return probe._replace(sharing=sharing)


def size_collection(config: Config, probe: Probe, learner: torch.device) -> Config:
    """`config` with what it leaves open filled in, and with no more than the environment allows."""
    collector, instances = config.collector, probe.sharing.instances
    workers, envs, batched = collector.workers, collector.envs, probe.batch is not None
    if instances == "one":
        workers, envs = 1, envs if batched else 1
    elif workers is None:
        spread = collector.kind == "process" and not batched
        workers = choose_workers(envs, learner) if spread else 1
    if probe.batch:
        envs = workers * probe.batch
    least_rows = envs * max(config.learner.window, collector.rollout_length)
    if config.replay.capacity < least_rows:
        raise DreamerError(f"replay.capacity must be at least {least_rows}, for {envs} copies.")
    return dataclasses.replace(
        config,
        # The kernels would take every core, the device's too.
        threads=config.threads or (learner_threads(workers) if collector.realtime else None),
        env=dataclasses.replace(config.env, instances=instances, batched=batched),
        collector=dataclasses.replace(collector, workers=workers, envs=envs),
    )


def check_repeat(config: Config, spaces: Spaces) -> None:
    if spaces.masked and config.env.action_repeat > 1:
        raise DreamerError(
            "An action that is repeated may no longer be legal. Set env.action_repeat=1, or "
            "ignore the environment's action mask with env.action_mask=null."
        )
