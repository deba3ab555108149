"""Builds the parts of a planned run, and takes them down again."""

import functools
import logging
import math
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import TypeVar

import torch

from dreamer.collection.collector import Collector, make_workers
from dreamer.collection.evaluation import Evaluator
from dreamer.collection.limiter import Limiter, RealTimeLimiter
from dreamer.collection.turns import TakingTurns
from dreamer.envs.probe import describe_instances, describe_task
from dreamer.errors import DreamerError
from dreamer.learning.filtering import fill_latents
from dreamer.learning.learner import Learner
from dreamer.loggers.console import Progress, print_summary
from dreamer.loggers.monitor import Counters, Monitor
from dreamer.loggers.sinks import Ending, Sink
from dreamer.loggers.tensorboard_sink import open_tensorboard
from dreamer.loggers.wandb_sink import open_wandb
from dreamer.models.clone import Clone
from dreamer.replay.buffer import ReplayBuffer
from dreamer.replay.logged import LoggedRows, MixedReplay
from dreamer.runs.checkpoints import Checkpoint, Checkpoints
from dreamer.runs.compatibility import check_tensors, differences
from dreamer.runs.directory import RunDirectory
from dreamer.runs.files import HeldFolder, own_folder
from dreamer.runs.metrics import Listener, MetricsFile
from dreamer.settings.config import Config
from dreamer.system.devices import configure_process, learner_threads
from dreamer.system.profiling import Trace
from dreamer.system.signals import StopSignal
from dreamer.training.best import Best
from dreamer.training.contest import Contest
from dreamer.training.evaluations import Evaluations
from dreamer.training.held_out import HeldOut
from dreamer.training.hindsight import with_hindsight
from dreamer.training.limit import Limit, tensors_for
from dreamer.training.logged_data import prepare_clone
from dreamer.training.loop import Loop
from dreamer.training.new_reward import relabel
from dreamer.training.plan import Plan
from dreamer.training.pretraining import pretrain
from dreamer.training.reports import Reports
from dreamer.training.snapshots import Snapshots
from dreamer.training.supervisor import Phase, Supervisor
from dreamer.training.updates import Updates
from dreamer.training.warm_start import start_from

log = logging.getLogger(__name__)

T = TypeVar("T")


class Launch(ExitStack):
    """One start of a run. It closes the parts that it owns, the last first."""

    def __init__(self, stop: StopSignal, launched_at: float, listener: Listener | None) -> None:
        super().__init__()
        self.stop, self.launched_at, self.listener = stop, launched_at, listener
        self.folder: HeldFolder  # Of the run, once that exists.
        self.ending: Ending = "failed"  # Until it is known to be another.

    def own(self, part: T) -> T:
        @self.callback
        def close() -> None:
            with self.stop.droppable():
                part.close()  # type: ignore[attr-defined]

        return part

    def own_sink(self, sink: Sink) -> Sink:
        self.callback(lambda: sink.close(self.ending, hurried=lambda: bool(self.stop.number)))
        return sink


def assemble(plan: Plan, launch: Launch, directory: RunDirectory | None) -> Callable[[], bool]:
    """Returns what trains the run. `directory` is that of a run which exists. A new one is made
    once the agent is built, as the user's own parts may still be refused.
    """
    config, spaces, ranks, checkpoint = plan.config, plan.spaces, plan.ranks, plan.checkpoint
    configure_process(config.threads or learner_threads(config.collector.worker_count))
    learner = Learner(
        config.model, config.learner, spaces, plan.placement, config.seed, ranks, config.constraint
    )
    if checkpoint:
        _restore(learner, checkpoint)
    elif plan.source:
        start_from(plan.source, learner)
    if config.model.actor.longest_hold:  # The stored share would be used until the next update.
        learner.agent.actor.held_share.clamp_(max=config.learner.held_share)
    learner.has_logs, contest = plan.logged is not None, None
    if config.data.clones:
        learner.clone = Clone(spaces).to(plan.placement.device)
        contest = Contest(learner.clone, config, ranks)
    workers = make_workers(config, len(learner.weights()))
    launch.callback(workers.close)  # Environments get their time, even after a stop.
    if ranks.leads:
        directory = directory or launch.own(RunDirectory(plan.path))
        if not directory.is_at(plan.path):  # What was read from there may be another run's.
            raise DreamerError(f"run_dir {plan.path} was moved during start-up. Start it again.")
        directory.write_config(plan.asked)  # So that a resume elsewhere plans anew.
        if checkpoint:
            Checkpoints(directory.path).set_aside_newer(checkpoint)
            _announce_resume(plan, checkpoint)
        _introduce(plan, learner)
    ranks.share(None)  # The directory exists from here on.
    launch.folder = folder = directory or launch.own(HeldFolder(plan.path))

    counters = Counters(**checkpoint.content["counters"]) if checkpoint else Counters()
    traces = _traces_folder(config, folder) if config.profile.enabled and ranks.leads else None
    collector = None
    if config.frames:
        kind = TakingTurns if config.env.instances == "one" else Collector
        collector = kind(
            config, spaces, workers, [config.seed, ranks.index, counters.steps], traces
        )
    replay, limiter = _make_replay(plan), _make_limiter(config, ranks.count)
    snapshots = Snapshots(config, folder, learner, replay, limiter)
    if checkpoint:
        snapshots.restore(checkpoint)
    relabel(config, learner, replay, plan.logged if checkpoint else None, plan.source)
    batches = (
        MixedReplay(plan.logged, replay, config.data, learner.clone) if plan.logged else replay
    )
    drawn = with_hindsight(batches, replay.storage, config, learner, launch)
    monitor = _make_monitor(plan, launch, counters, directory)
    profile, trace = config.profile, None
    if traces:
        trace = launch.own(Trace(traces / "learner.json", profile.warmup, profile.steps))
    updates, reports = Updates(plan, learner, drawn, replay, monitor, launch.stop, trace), None
    if ranks.leads:
        borrow = collector.evaluate if isinstance(collector, TakingTurns) else None
        evaluator = Evaluator(config, spaces, borrow)
        launch.callback(evaluator.close)
        best = Best(plan, folder, learner)
        enabled = config.eval.episodes > 0 and config.env.suite != "none"
        evaluations = Evaluations(
            enabled, evaluator, best, learner, monitor, launch.stop, config.constraint, contest
        )
        reports = Reports(
            config, folder, updates, replay.storage, evaluations, monitor, launch.stop
        )
    limit = None
    if config.constraint.key:
        limit = Limit(config, learner, plan.logged, limiter.updates_per_step)
        if reports:
            reports.measures.append(limit.status)
    supervisor, phases = Supervisor(ranks, launch.stop, updates, monitor, snapshots, reports), []
    if plan.logged:
        phases.append(_take_in_logs(plan, plan.logged, supervisor, limiter, contest))
    if collector:
        phases.append(Loop(config, supervisor, collector, replay, limiter, limit, contest))
    return functools.partial(supervisor.run, phases)


def _take_in_logs(
    plan: Plan,
    logged: LoggedRows,
    supervisor: Supervisor,
    limiter: Limiter,
    contest: Contest | None,
) -> Phase:
    config = plan.config
    supervisor.snapshots.include("logged", logged, logged.saved_as)
    if logged.saved_as is None:
        with supervisor.stop.interruptible():
            fill_latents(supervisor.updates.learner.agent.world, logged.tensors())
    if contest:
        with supervisor.stop.interruptible():
            prepare_clone(contest.clone, config, logged, plan.checkpoint, plan.ranks)
    if reports := supervisor.reports:
        reports.measures.append(HeldOut(logged).errors)
        if not config.frames:
            reports.dreamt_from = logged.storage
    steps = config.frames / plan.spaces.frames_per_action(config.env.action_repeat)
    later_updates = steps * limiter.updates_per_step
    return functools.partial(pretrain, config, supervisor, logged, contest, later_updates)


def _restore(learner: Learner, checkpoint: Checkpoint) -> None:
    tensors = tensors_for(learner, checkpoint)
    needed = {key: live for key, live in learner.state_dict().items() if key != "average"}
    check_tensors(tensors, needed)
    learner.load_state_dict(tensors)


def _announce_resume(plan: Plan, checkpoint: Checkpoint) -> None:
    changes = ", ".join(differences(checkpoint.config, plan.config).values())
    frames = checkpoint.content["counters"]["frames"]
    log.info("Resuming at %s frames%s.", f"{frames:,}", changes and f", with {changes}")
    if checkpoint.content["format"] < 3 and plan.config.learner.scale_rewards:
        log.info(
            "From here on it learns under corrected rules: rewards are centred, and rare ones "
            "count in full. It keeps its own networks and settings, which handle chance and "
            "memory worse than a new run's."
        )
    if frames >= plan.config.frames > 0:
        log.info("The run has reached its frames; raise frames to train on.")


def _introduce(plan: Plan, learner: Learner) -> None:
    config, env, collector, probe = plan.config, plan.config.env, plan.config.collector, plan.probe
    recipe = f"{config.recipe} {config.size or ''}".strip()
    facts = {
        "task": describe_task(env, plan.spaces),
        "instances": describe_instances(probe),
        "renderer": probe.renderer,
        "recipe": f"{recipe}, train ratio {config.train_ratio:g}",
        "parameters": f"{sum(parameter.numel() for parameter in learner.parameters):,}",
        "weights": plan.source and f"from {plan.source.path}",
        "device": f"{plan.placement}, threads {torch.get_num_threads()}, ranks {plan.ranks.count}",
        "collector": f"{collector.kind}, workers {collector.workers}, envs {collector.envs}",
        "replay": plan.replay,
        "data": plan.logged,
        "disk": plan.disk,
        "run_dir": plan.path,
    }
    if not config.frames:
        facts |= {"recipe": recipe, "collector": None, "replay": None}
    print_summary(plan.spaces, facts)
    for warning in probe.warnings if probe.spaces == plan.spaces else ():
        log.warning("%s", warning)


def _traces_folder(config: Config, folder: HeldFolder) -> Path:
    """Ray's workers may not be able to use this process's handle of the folder."""
    traces = own_folder(folder.path / "profile")
    return folder.location / traces.name if config.collector.kind == "ray" else traces


def _make_replay(plan: Plan) -> ReplayBuffer:
    config, storage = plan.config, plan.replay.allocate(plan.path)
    seed = config.seed + (plan.ranks.index << 32)
    return ReplayBuffer(
        storage,
        config.learner.window,
        online=config.replay.online,
        seed=seed,
        lone_reward=config.replay.lone_reward,
        recency=config.replay.recency,
    )


def _make_limiter(config: Config, ranks: int) -> Limiter:
    rows_per_update = config.learner.batch_size * config.learner.length * ranks
    if config.collector.realtime:
        last_step = math.ceil(config.frames / config.env.action_repeat)
        return RealTimeLimiter(config.train_ratio / rows_per_update, last_step, config.prefill)
    # Two rounds of rollouts keep workers busy. Inline, running ahead would only age the weights.
    rounds = 0 if config.collector.kind == "inline" else 2
    lead = rounds * config.collector.rollout_length * config.collector.envs * ranks
    return Limiter(config.train_ratio / rows_per_update, lead, config.prefill)


def _make_monitor(
    plan: Plan, launch: Launch, counters: Counters, directory: RunDirectory | None
) -> Monitor:
    if directory is None:
        return Monitor(counters, (), launch.launched_at, None, [], None)
    config, sinks = plan.config, []
    kept = plan.checkpoint.content["metrics_bytes"] if plan.checkpoint else 0
    metrics = launch.own(MetricsFile(directory.path, kept, launch.listener))
    if config.wandb.mode != "disabled":
        sinks.append(
            launch.own_sink(open_wandb(config, directory.path, directory.id, launch.stop.request))
        )
    if config.log.tensorboard:
        reached = getattr(counters, config.axis)
        sinks.append(launch.own_sink(open_tensorboard(directory.path, reached, config.axis)))
    progress = launch.own(Progress(counters.frames, config.frames)) if config.frames else None
    return Monitor(counters, config.info_keys, launch.launched_at, metrics, sinks, progress)
