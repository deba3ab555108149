"""Train until the mean of the latest 16 training episodes reaches a score; report time and memory.

Arguments of the form key=value go to training. Run it on a quiet machine.
"""

import argparse
import os
import statistics
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from dreamer.loggers.monitor import RECENT_EPISODES
from dreamer.runs.metrics import METRICS, read_metrics

CACHES = ("XDG_CACHE_HOME", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "TMPDIR")


def first_reaching(run_dir: Path, score: float) -> dict[str, float] | None:
    rows = read_metrics(run_dir) if (run_dir / METRICS).exists() else []
    episodes = [row for row in rows if "episode/return" in row]
    for end in range(RECENT_EPISODES, len(episodes) + 1):
        latest = episodes[end - RECENT_EPISODES : end]
        if statistics.fmean(row["episode/return"] for row in latest) >= score:
            return latest[-1]
    return None


def resident_bytes(process: psutil.Process) -> int:
    """Of the process and all its descendants, the compiler included."""
    total = 0
    with suppress(psutil.NoSuchProcess):
        for member in (process, *process.children(recursive=True)):
            with suppress(psutil.NoSuchProcess):
                total += member.memory_info().rss
    return total


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--score", type=float, default=900)
    parser.add_argument("--cold", action="store_true", help="start with empty caches")
    parser.add_argument("--out", type=Path, required=True, help="a new run directory")
    options = parser.parse_intermixed_args()
    with tempfile.TemporaryDirectory() as empty:
        cache = dict.fromkeys(CACHES, empty) if options.cold else {}
        command = [
            sys.executable,
            "-m",
            "dreamer.train",
            *options.overrides,
            f"run_dir={options.out}",
        ]
        process, peak = psutil.Popen(command, env=os.environ | cache), 0
        while process.poll() is None and not first_reaching(options.out, options.score):
            peak = max(peak, resident_bytes(process))
            time.sleep(1)
        if process.poll() is None:
            process.terminate()
            process.wait()
    if (row := first_reaching(options.out, options.score)) is None:
        sys.exit(f"The run did not reach {options.score:g}.")
    print(
        f"{options.score:g} after {row['frames']:,} frames and {row['seconds']:.0f} s; "
        f"peak memory {peak / 1e9:.2f} GB"
    )


if __name__ == "__main__":
    main()
