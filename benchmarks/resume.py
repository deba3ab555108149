"""Time a resume of walker-walk with a full replay buffer, against the start of a new run.

Both are timed from launch to the first rollout stored. Run it on a quiet machine.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

from dreamer.records import allocate, block_bytes, row_layout
from dreamer.replay.buffer import ReplayBuffer
from dreamer.replay.storage import Storage
from dreamer.runs.checkpoints import Checkpoints, load_newest
from dreamer.runs.journal import entry_files, write_entry
from dreamer.runs.metrics import METRICS

CHUNK = 10_000


def command(run_dir: Path, rows: int, *overrides: str) -> list[str]:
    return [
        *(sys.executable, "-m", "dreamer.train", "env=walker", "frames=1e9", "compile=false"),
        *("wandb.mode=disabled", "eval.episodes=0", "log.every_frames=1"),
        *(f"replay.capacity={rows}", f"run_dir={run_dir}", *overrides),
    ]


def make_run(run_dir: Path, rows: int) -> int:
    """A real short run, given a buffer of random rows. Returns the buffer's bytes."""
    subprocess.run(command(run_dir, rows, "frames=64"), check=True, stdout=subprocess.DEVNULL)
    checkpoint = load_newest(run_dir)
    layout = row_layout(checkpoint.spaces, checkpoint.config.model.rssm)
    streams = checkpoint.config.collector.envs
    buffer = ReplayBuffer(Storage(layout, streams, rows // streams), 2)
    chunk = allocate(layout, (CHUNK, streams))
    for column in filter(torch.is_floating_point, chunk.values()):
        column.normal_()
    while len(buffer) < rows // streams * streams:
        buffer.append(0, chunk)
    content = checkpoint.content | {"replay": [write_entry(run_dir / "replay", buffer, None)]}
    Checkpoints(run_dir).write(content, checkpoint.tensors())
    return block_bytes(layout, (rows,))


def forget_cached(run_dir: Path) -> None:
    for name in entry_files(load_newest(run_dir).content["replay"][0]):
        with (run_dir / "replay" / name).open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def launch(run_dir: Path, rows: int) -> tuple[float, int]:
    """Seconds to the first new metrics row, and the trainer's peak memory."""
    metrics = run_dir / METRICS
    size = load_newest(run_dir).content["metrics_bytes"] if run_dir.exists() else 0
    if size:
        os.truncate(metrics, size)
    start = time.monotonic()
    with subprocess.Popen(command(run_dir, rows), stdout=subprocess.DEVNULL) as process:
        while not metrics.exists() or metrics.stat().st_size <= size:
            if process.poll() is not None:
                sys.exit("Training failed.")
            time.sleep(0.02)
        seconds = time.monotonic() - start
        peak = Path(f"/proc/{process.pid}/status").read_text().split("VmHWM:")[1].split()[0]
        process.kill()  # So that it saves nothing.
    return seconds, 1024 * int(peak)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=float, default=1e6)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    rows, results = int(options.rows), {"new": [], "resumed": [], "resumed, not cached": []}
    with tempfile.TemporaryDirectory() as folder:
        full = Path(folder, "full")
        print(f"{rows:,} rows, {make_run(full, rows) / 1e9:.2f} GB")
        for repeat in range(options.repeats):
            results["new"].append(launch(Path(folder, str(repeat)), rows))
            forget_cached(full)
            results["resumed, not cached"].append(launch(full, rows))
            results["resumed"].append(launch(full, rows))
    for name, pairs in results.items():
        seconds, peak = map(statistics.median, zip(*pairs, strict=True))
        print(f"{name}: {seconds:.1f} s, peak memory {peak / 1e9:.2f} GB")


if __name__ == "__main__":
    main()
