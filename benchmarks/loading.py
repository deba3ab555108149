"""CPU seconds to read walker-sized logs of each format into rows, and to give them latents."""

import argparse
import tempfile
import time
from pathlib import Path

import h5py
import numpy as np
import pyarrow.csv
import pyarrow.parquet
import torch

from dreamer.data.loading import open_source, read_source
from dreamer.learning.filtering import fill_latents
from dreamer.models.world import WorldModel
from dreamer.training.run_settings import load_config

EPISODE_ROWS = 500
FORMATS = ("npz", "hdf5", "parquet", "csv")


def write_logs(rows: int, folder: Path) -> None:
    """A file for each episode as .npz, and one for all in each other format."""
    random, number = np.random.default_rng(0), np.arange(rows) // EPISODE_ROWS
    seen, actions = random.random((rows, 24), np.float32), random.random((rows, 6), np.float32)
    steps = {"actions": actions, "rewards": random.random(rows), "terminals": np.zeros(rows, bool)}
    (folder / "logs.npz").mkdir()
    for start in range(0, rows, EPISODE_ROWS):
        episode = {key: each[start : start + EPISODE_ROWS - 1] for key, each in steps.items()}
        np.savez(folder / f"logs.npz/{start}", obs=seen[start : start + EPISODE_ROWS], **episode)
    with h5py.File(folder / "logs.hdf5", "w") as file:
        file.update(steps, observations=seen, timeouts=np.diff(number, append=-1) != 0)
    columns = {"time": np.datetime64("2026-01-01T00:00:00") + np.arange(rows) + 100 * number}
    for name, values in (("obs", seen), ("action", actions)):
        columns |= {f"{name}_{index}": column for index, column in enumerate(values.T)}
    table = pyarrow.table(columns | {"reward": steps["rewards"]})
    pyarrow.parquet.write_table(table, folder / "logs.parquet")
    pyarrow.csv.write_csv(table, folder / "logs.csv")


def measure(rows: int, folder: Path, storage: str) -> str:
    write_logs(rows, folder)
    seconds = []
    for name in FORMATS:
        path = f"data.path={folder}/logs.{name}"
        config = load_config(["frames=0", "data.updates=0", path, f"replay.storage={storage}"])
        start = time.process_time()
        source = open_source(config)
        spaces = source.describe()[0]
        logged = read_source(source, config, spaces, run_dir=folder)
        seconds.append(time.process_time() - start)
    start = time.process_time()
    fill_latents(WorldModel(config.model, spaces), logged.tensors())
    seconds.append(time.process_time() - start)
    return f"| {len(logged):,} | {' | '.join(f'{each:.2f}' for each in seconds)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", type=float, default=[1e5, 1e6])
    parser.add_argument("--storage", default="disk", help="as replay.storage")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    print(f"| Rows | {' | '.join(FORMATS)} | Latents |\n{'|---' * (len(FORMATS) + 2)}|")
    for rows in arguments.rows:
        with tempfile.TemporaryDirectory() as folder:
            print(measure(int(rows), Path(folder), arguments.storage), flush=True)


if __name__ == "__main__":
    main()
