"""Checks that a run can work, assembles its parts, and takes them down again."""

import logging
import math
from contextlib import ExitStack
from typing import TypeVar

import torch

from dreamer.collection.collector import Collector, make_workers
from dreamer.collection.evaluation import Evaluator
from dreamer.collection.limiter import Limiter, RealTimeLimiter
from dreamer.collection.plan import affordable, check_repeat, plan_collection
from dreamer.collection.turns import TakingTurns
from dreamer.envs.probe import Probe, describe_instances, probe_environment
from dreamer.errors import import_extra
from dreamer.learning.compilation import CompileSchedule, resolve_mode
from dreamer.learning.learner import Learner
from dreamer.learning.pipeline import make_pipeline
from dreamer.learning.ranks import Ranks
from dreamer.replay import budget
from dreamer.replay.buffer import ReplayBuffer
from dreamer.runs.checkpoints import Checkpoint, Checkpoints
from dreamer.runs.compatibility import check_resumable, differences
from dreamer.runs.console import Progress, print_summary
from dreamer.runs.directory import RunDirectory, choose_path, is_run
from dreamer.runs.metrics import MetricsFile
from dreamer.runs.monitor import Counters, Monitor
from dreamer.runs.sinks import Ending, Sink
from dreamer.runs.tensorboard_sink import open_tensorboard
from dreamer.runs.wandb_sink import check_login, open_wandb
from dreamer.settings.config import Config
from dreamer.spaces import Spaces
from dreamer.system.devices import (
    Placement,
    choose_device,
    choose_placement,
    configure_process,
    kernel_threads,
    learner_threads,
)
from dreamer.system.profiling import Timers, Trace
from dreamer.system.signals import StopSignal
from dreamer.training.loop import Trainer
from dreamer.training.reports import Reports
from dreamer.training.room import check_room
from dreamer.training.snapshots import Snapshots

log = logging.getLogger(__name__)

T = TypeVar("T")


def train(config: Config, stop: StopSignal, launched_at: float) -> bool:
    """Whether the run reached its frames. `launched_at` is on the monotonic clock."""
    with ExitStack() as stack:
        with stop.interruptible():
            launch = Launch(config, stop, launched_at, stack)
            trainer = launch.assemble()
        complete = trainer.run()
        launch.ending = "finished" if complete else "stopped"
    log.info("Done: %s" if complete else "Stopped. Resume with run_dir=%s", launch.path)
    return complete


class Launch:
    """Everything that can refuse comes before anything is written. `stack` undoes the rest."""

    def __init__(
        self, config: Config, stop: StopSignal, launched_at: float, stack: ExitStack
    ) -> None:
        self.config, self.stop, self.launched_at, self.stack = config, stop, launched_at, stack
        self.ending: Ending = "failed"  # Until it is known to be another.
        self.placement = _place(config)
        self._compile = resolve_mode(config.compile, self.placement.device)
        self.ranks = self._own(Ranks.join(self.placement.device, config.rank_timeout))
        self.path = self.ranks.share(choose_path(config))[0]

    def assemble(self) -> Trainer:
        asked, ranks = self.config, self.ranks
        # An existing run is locked before it is read; a new one is made only after the checks.
        resuming = ranks.share(ranks.leads and is_run(self.path))[0]
        directory = self._own(RunDirectory(self.path)) if ranks.leads and resuming else None
        found = Checkpoints(self.path).newest_sound() if ranks.leads and resuming else None
        checkpoint = ranks.share(found)[0]
        probe = self._plan_collection(checkpoint.config if checkpoint else None)
        config = self.config
        if checkpoint:
            self._begin_resuming(checkpoint, probe.spaces)
        # A run goes on reading its environment as it began to.
        spaces = checkpoint.spaces if checkpoint else probe.spaces
        check_repeat(config, spaces)
        if ranks.leads:
            check_login(config.wandb)
        if config.log.tensorboard:
            import_extra("tensorboard", "tensorboard")
        plan = budget.plan_replay(
            config, spaces, ranks.count, checkpoint.rows_per_stream if checkpoint else 0
        )
        disk = check_room(config, spaces, self.placement, plan, self.path)
        learner = Learner(config.model, config.learner, spaces, self.placement, config.seed, ranks)
        workers = make_workers(config, sum(map(len, learner.agent.acting_tensors())))
        self.stack.callback(workers.close)  # Environments get their time, even after a stop.
        if ranks.leads:
            directory = directory or self._own(RunDirectory(self.path))
            directory.write_config(asked)  # So that a resume elsewhere plans anew.
            self._introduce(learner, probe, str(plan), disk)
        ranks.share(None)  # The directory exists from here on.

        counters = Counters(**checkpoint.content["counters"]) if checkpoint else Counters()
        traces = self.path / "profile" if config.profile.enabled and ranks.leads else None
        entropy = [config.seed, ranks.index, counters.steps]
        kind = TakingTurns if config.env.instances == "one" else Collector
        collector = kind(config, spaces, workers, entropy, traces)
        storage, seed = plan.allocate(self.path), config.seed + (ranks.index << 32)
        replay = ReplayBuffer(
            storage, config.learner.window, config.replay.online, seed, config.learner.scale_rewards
        )
        limiter = _make_limiter(config, ranks.count)
        snapshots = Snapshots(config, self.path, learner, replay, limiter)
        if checkpoint:
            snapshots.restore(checkpoint)
        monitor, timers = self._make_monitor(counters, checkpoint, directory), Timers()
        pipeline = make_pipeline(learner, timers)
        # A device that sets the pace keeps a core to itself.
        threads = torch.get_num_threads() if config.collector.realtime else kernel_threads()
        schedule = CompileSchedule(learner, self._compile, config.threads or threads)
        reports = trace = None
        if ranks.leads:
            borrow = collector.evaluate if isinstance(collector, TakingTurns) else None
            reports = Reports(
                config, self.path, learner, pipeline, storage, monitor, timers, self.stop,
                Evaluator(config, spaces, borrow),
            )  # fmt: skip
            self.stack.callback(reports.close)
        if traces:
            trace = self._own(
                Trace(traces / "learner.json", config.profile.warmup, config.profile.steps)
            )
        return Trainer(
            config, collector, limiter, replay, pipeline, schedule, ranks, monitor, snapshots,
            reports, timers, trace, self.stop,
        )  # fmt: skip

    def _own(self, part: T) -> T:
        @self.stack.callback
        def close() -> None:
            with self.stop.droppable():
                part.close()  # type: ignore[attr-defined]

        return part

    def _plan_collection(self, begun: Config | None) -> Probe:
        env, collector = self.config.env, self.config.collector
        probe = probe_environment(
            env, collector.handshake_timeout, collector.max_failures, hands_off=collector.realtime
        )
        probe = affordable(probe, self.config, begun)
        self.config = config = plan_collection(self.config, probe, self.placement.device)
        configure_process(config.threads or learner_threads(config.collector.worker_count))
        return probe

    def _own_sink(self, sink: Sink) -> Sink:
        self.stack.callback(lambda: sink.close(self.ending, hurried=lambda: self.stop.requested))
        return sink

    def _begin_resuming(self, checkpoint: Checkpoint, spaces: Spaces) -> None:
        check_resumable(checkpoint, self.config, spaces, self.ranks.count)
        if self.ranks.leads:
            Checkpoints(self.path).set_aside_newer(checkpoint)
            changes = ", ".join(differences(checkpoint.config, self.config).values())
            frames = checkpoint.content["counters"]["frames"]
            log.info("Resuming at %s frames%s.", f"{frames:,}", changes and f", with {changes}")
            if frames >= self.config.frames:
                log.info("The run has reached its frames; raise frames to train on.")

    def _make_monitor(
        self,
        counters: Counters,
        checkpoint: Checkpoint | None,
        directory: RunDirectory | None,
    ) -> Monitor:
        if directory is None:
            return Monitor(counters, self.launched_at, None, [], None)
        config, sinks = self.config, []
        kept = checkpoint.content["metrics_bytes"] if checkpoint else 0
        metrics = self._own(MetricsFile(self.path, kept))
        if config.wandb.mode != "disabled":
            sinks.append(self._own_sink(open_wandb(config, self.path, directory.id)))
        if config.log.tensorboard:
            sinks.append(self._own_sink(open_tensorboard(self.path, counters.frames)))
        progress = self._own(Progress(counters.frames, config.frames))
        return Monitor(counters, self.launched_at, metrics, sinks, progress)

    def _introduce(self, learner: Learner, probe: Probe, replay: str, disk: str) -> None:
        config, env, collector = self.config, self.config.env, self.config.collector
        recipe = f"{config.recipe} {config.size or ''}".strip()
        threads = torch.get_num_threads()
        facts = {
            "task": f"{env.name} from {env.obs}, action repeat {env.action_repeat}",
            "instances": describe_instances(probe),
            "renderer": probe.renderer,
            "recipe": f"{recipe}, train ratio {config.train_ratio:g}",
            "parameters": f"{sum(parameter.numel() for parameter in learner.parameters):,}",
            "device": f"{self.placement}, threads {threads}, ranks {self.ranks.count}",
            "collector": f"{collector.kind}, workers {collector.workers}, envs {collector.envs}",
            "replay": replay,
            "disk": disk,
            "run_dir": self.path,
        }
        print_summary(learner.spaces, facts)
        for warning in probe.warnings if probe.spaces == learner.spaces else ():
            log.warning("%s", warning)


def _place(config: Config) -> Placement:
    placement = choose_placement(config.device, config.precision)
    if config.collector.kind != "ray":  # Its workers may have other machines' devices.
        for name in config.collector.devices:
            choose_device(name, "collector.devices")
    if placement.device.type == "cuda":
        torch.cuda.set_device(placement.device)
    return placement


def _make_limiter(config: Config, ranks: int) -> Limiter:
    rows_per_update = config.learner.batch_size * config.learner.length * ranks
    if config.collector.realtime:
        last_step = math.ceil(config.frames / config.env.action_repeat)
        return RealTimeLimiter(config.train_ratio / rows_per_update, last_step, config.prefill)
    # Two rounds of rollouts keep workers busy. Inline, running ahead would only age the weights.
    rounds = 0 if config.collector.kind == "inline" else 2
    lead = rounds * config.collector.rollout_length * config.collector.envs * ranks
    return Limiter(config.train_ratio / rows_per_update, lead, config.prefill)
