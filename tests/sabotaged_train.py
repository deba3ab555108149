"""`python -m dreamer.train`, with the fault that SABOTAGE names planted in it."""

import datetime
import os
import shutil
import signal
import sys
import time

from dreamer import train
from dreamer.cli.command import run_command

fault, _, detail = os.environ["SABOTAGE"].partition(":")
real_fsync = os.fsync
RANK_TIMEOUT = 3


def signal_in_save(fd):
    if "learner.safetensors" in os.readlink(f"/proc/self/fd/{fd}"):
        os.fsync = real_fsync
        os.kill(os.getpid(), signal.SIGTERM)
    real_fsync(fd)


def stall(*_, **__):
    print("stalled", flush=True)
    time.sleep(600)


def photograph_every_stage(save):
    """Copy the run before each file operation of a save: what a kill at that point would leave."""

    def saving(self, monitor, distrust):
        run_dir, active = self._checkpoints.directory.parent, [True]

        def photograph(event, _):
            if active[0] and event in ("open", "os.rename", "os.mkdir", "os.remove", "os.rmdir"):
                active[0] = False
                shutil.copytree(run_dir, f"{detail}/{len(os.listdir(detail)):03d}")
                active[0] = True

        sys.addaudithook(photograph)
        save(self, monitor)
        active[0] = False
        os.kill(os.getpid(), signal.SIGKILL)

    return saving


def shorten_rank_timeout(run):
    """Only once every rank is up, as they may start far apart."""

    def running(self, *arguments):
        from torch.distributed.distributed_c10d import _set_pg_timeout

        self.ranks.share(None)
        self.ranks._timeout = RANK_TIMEOUT
        _set_pg_timeout(datetime.timedelta(seconds=RANK_TIMEOUT), self.ranks._host_group)
        return run(self, *arguments)

    return running


if fault == "signal_in_save":
    os.fsync = signal_in_save
elif fault == "stall_in_compile":
    from dreamer.kernels.compilation import CompileSchedule

    CompileSchedule.advance = stall  # Where a GPU's update is compiled.
elif fault == "stall_in_save":
    from dreamer.training.snapshots import Snapshots

    Snapshots.save = stall
elif fault == "photograph_save":
    from dreamer.training.snapshots import Snapshots

    Snapshots.save = photograph_every_stage(Snapshots.save)
elif fault == "slow_evaluation":
    from dreamer.collection import evaluation
    from dreamer.training.supervisor import Supervisor

    Supervisor.run, play = shorten_rank_timeout(Supervisor.run), evaluation._evaluate
    evaluation._evaluate = lambda *given: time.sleep(RANK_TIMEOUT + 1) or play(*given)
run_command(train.main)
