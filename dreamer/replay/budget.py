"""How much room replay needs, and whether this machine has it."""

import errno
import math
import mmap
import os
import shutil
import tempfile
from pathlib import Path

import psutil

from dreamer.config import Config
from dreamer.errors import DreamerError

# Reset rows come on top of agent steps, and some workers run ahead of others.
HEADROOM = 1.25
PROCESS_BYTES = 400 * 2**20  # Roughly, of the trainer and of each worker, before replay.
CGROUP_LIMITS = ("memory.max", "memory/memory.limit_in_bytes")


def rows_per_stream(config: Config, ranks: int = 1) -> int:
    """`replay.capacity` shared between the streams, or less if the run cannot fill that."""
    streams = config.collector.envs
    steps = config.frames / config.env.action_repeat / ranks
    needed = math.ceil(HEADROOM * steps / streams) + 2 * config.collector.rollout_length
    return min(config.replay.capacity // streams, max(needed, config.learner.window))


def memory_limit(
    cgroups: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")
) -> int:
    """Bytes of memory that this process may use: the machine's, or its container's or job's."""
    limits = [psutil.virtual_memory().total]
    files = [cgroups / name for name in CGROUP_LIMITS]
    for line in membership.read_text().splitlines() if membership.exists() else ():
        group = Path(line.split(":", 2)[2].lstrip("/"))
        for level in (group, *group.parents):
            files += [
                cgroups / level / "memory.max",
                cgroups / "memory" / level / "memory.limit_in_bytes",
            ]
    for file in files:
        if file.exists() and (text := file.read_text().strip()).isdigit():
            limits.append(int(text))
    return min(limits)


def check_room(config: Config, nbytes: int, run_dir: Path) -> None:
    """Refuse a buffer of `nbytes` that cannot fit in memory, or on disk beside its saved copy."""
    local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    nbytes *= local_ranks
    on_disk = config.replay.storage == "disk"
    workers = config.collector.workers if config.collector.kind == "process" else 0
    memory = memory_limit() - PROCESS_BYTES * local_ranks * (1 + workers)
    if not on_disk and nbytes > max(memory, PROCESS_BYTES):
        raise DreamerError(
            f"Replay needs {readable_size(nbytes)}, "
            f"but only {readable_size(max(memory, 0))} of memory is left for it. "
            "Lower replay.capacity, or set replay.storage=disk."
        )
    existing = next(path for path in (run_dir, *run_dir.parents) if path.exists())
    saved = sum(file.stat().st_size for file in run_dir.glob("replay/*.safetensors"))
    needed, free = nbytes * (1 + on_disk) - saved, shutil.disk_usage(existing).free
    if needed > free:
        raise DreamerError(
            f"Replay and its checkpoints need {readable_size(needed)} of disk, but {existing} has "
            f"{readable_size(free)} free. Lower replay.capacity, or choose another run_dir."
        )


def reserve_on_disk(directory: Path, nbytes: int) -> mmap.mmap:
    """Memory backed by a nameless file. A sparse one would turn a full disk into SIGBUS later."""
    with tempfile.TemporaryFile(dir=directory) as file:
        try:
            if hasattr(os, "posix_fallocate"):
                os.posix_fallocate(file.fileno(), 0, nbytes)
            else:
                for _ in range(0, nbytes, 2**20):
                    file.write(bytes(2**20))
                file.flush()
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise
            raise DreamerError(
                f"Cannot reserve {readable_size(nbytes)} for replay in {directory}. "
                "Lower replay.capacity, or free some space."
            ) from None
        return mmap.mmap(file.fileno(), nbytes)


def readable_size(nbytes: float) -> str:
    return f"{nbytes / 1e9:,.1f} GB" if nbytes >= 1e9 else f"{nbytes / 1e6:.1f} MB"
