"""`python -m dreamer.train`, with the fault that SABOTAGE names planted in it."""

import os
import shutil
import signal
import sys
import time

from dreamer import train
from dreamer.cli.command import run_command

fault, _, detail = os.environ["SABOTAGE"].partition(":")
real_fsync = os.fsync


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
run_command(train.main)
