"""One start of a run, from its settings to its last save: plan, assemble, loop."""

import logging

from dreamer.learning.ranks import Ranks
from dreamer.runs.directory import RunDirectory, choose_path, is_run
from dreamer.settings.config import Config
from dreamer.system.signals import StopSignal
from dreamer.training.assembly import Launch, assemble
from dreamer.training.plan import make_plan, place

log = logging.getLogger(__name__)


def train(config: Config, stop: StopSignal, started_at: float) -> bool:
    """Whether the run reached its frames. `started_at` is on the monotonic clock."""
    with Launch(stop, started_at) as launch:
        with stop.interruptible():
            placement = place(config)
            ranks = launch.own(Ranks.join(placement.device, config.rank_timeout))
            path = ranks.share(choose_path(config))[0]
            # An existing run is locked before it is read; a new one is made only after the plan.
            directory = launch.own(RunDirectory(path)) if ranks.leads and is_run(path) else None
            trainer = assemble(make_plan(config, path, placement, ranks), launch, directory)
        complete = trainer.run(stop)
        launch.ending = "finished" if complete else "stopped"
    log.info("Done: %s" if complete else "Stopped. Resume with run_dir=%s", path)
    return complete
