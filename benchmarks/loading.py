"""CPU seconds to read walker-sized episode files into rows, and to give the rows their latents."""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

from dreamer.data.loading import open_source, read_source
from dreamer.learning.filtering import fill_latents
from dreamer.models.world import WorldModel
from dreamer.training.run_settings import load_config

EPISODE_ROWS = 500


def measure(rows: int, folder: Path) -> str:
    random, steps = np.random.default_rng(0), EPISODE_ROWS - 1
    for number in range(rows // EPISODE_ROWS):
        np.savez(
            folder / f"{number}.npz",
            observations=random.normal(size=(EPISODE_ROWS, 24)),
            actions=random.uniform(-1, 1, (steps, 6)),
            rewards=random.random(steps),
            terminations=np.zeros(steps, bool),
        )
    config = load_config(["frames=0", "data.updates=0", f"data.path={folder}"])
    times = [time.process_time()]
    source = open_source(config)
    spaces = source.describe()[0]
    times.append(time.process_time())
    logged = read_source(source, config, spaces)
    times.append(time.process_time())
    fill_latents(WorldModel(config.model, spaces), logged.tensors())
    times.append(time.process_time())
    return f"| {len(logged):,} | {' | '.join(f'{seconds:.2f}' for seconds in np.diff(times))} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", type=float, default=[1e5, 1e6])
    counts = parser.parse_args().rows
    torch.set_num_threads(1)
    print("| Rows | Index and spaces | Reading | Latents |\n|---|---|---|---|")
    for rows in counts:
        with tempfile.TemporaryDirectory() as folder:
            print(measure(int(rows), Path(folder)), flush=True)


if __name__ == "__main__":
    main()
