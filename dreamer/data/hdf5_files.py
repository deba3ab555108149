"""HDF5 files, flat as D4RL's or with a group for each demonstration as robomimic's.

In both, action t follows observation t, and the next observations may be left out. robomimic's
`dones` mark success, after which a demonstration goes on, so they end nothing here.
"""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from dreamer.data.episodes import (
    FLAGS,
    Log,
    Misfit,
    Named,
    NoEpisodes,
    blaming,
    by_numbers,
    standard_key,
)
from dreamer.data.named_arrays import MARKS, split_episodes
from dreamer.data.npz_files import most_steps
from dreamer.errors import DreamerError, import_extra
from dreamer.settings.config import Config

BLOCK_BYTES = 2**26  # Of a flat file, read at once.


def open_hdf5(file: Path, config: Config) -> Log:
    with _opened(file) as root:
        demos = [f"data/{name}" for name in _members(root.get("data")) if name.startswith("demo")]
        if demos:
            return _robomimic(file, root, sorted(demos, key=by_numbers), config)
        if not any(map(standard_key, root)):
            raise NoEpisodes(
                f"it has neither 'actions' nor 'data/demo_0', only: {', '.join(root):.200}. "
                "Save it as D4RL or robomimic does."
            )
        return _flat(file, _datasets(root), config)


def _robomimic(file: Path, root: Any, demos: list[str], config: Config) -> Log:
    steps = nbytes = 0
    for demo in demos:
        datasets = _datasets(root[demo])
        if "states" in root[demo] and "obs" not in root[demo]:
            raise Misfit(
                f"'{demo}/obs' is missing. Extract it with robomimic's dataset_states_to_obs.py."
            )
        steps += most_steps({name: dataset.shape for name, dataset in datasets.items()})
        nbytes = max(nbytes, sum(dataset.nbytes for dataset in datasets.values()))
    observed = _observed(config, known=True)

    def load() -> Named:
        with _opened(file) as root:
            for demo in demos:
                saved = {k: np.asarray(x) for k, x in _datasets(root[demo]).items()}
                saved.pop("dones", None)
                steps = most_steps({name: array.shape for name, array in saved.items()})
                if "terminations" not in map(standard_key, saved):
                    saved["terminations"] = np.zeros(steps, bool)
                with blaming(origin := f"{file}, {demo}"):
                    yield origin, split_episodes(saved, observed)

    return Log(steps, nbytes, load)


def _flat(file: Path, datasets: dict[str, Any], config: Config) -> Log:
    shapes = {name: dataset.shape for name, dataset in datasets.items()}
    steps, nbytes = most_steps(shapes), sum(dataset.nbytes for dataset in datasets.values())
    d4rl = {"observations", "actions", "terminals"} <= shapes.keys()
    in_rows = all(shape[:1] == (steps,) for shape in shapes.values())
    if d4rl and in_rows and not shapes.keys() & {"timeouts", "next_observations", *MARKS}:
        raise Misfit(
            "'timeouts' is missing, so nothing says where a time limit ended an episode. Add it, "
            "or use a later version of the dataset."
        )
    cuts = [0, steps]
    flags = [dataset for name, dataset in datasets.items() if standard_key(name) in FLAGS]
    if in_rows and flags and nbytes > BLOCK_BYTES:
        last = np.any([np.reshape(flag, (steps, -1)).any(1) for flag in flags], 0)
        starts = np.flatnonzero(last[:-1] & ~last[1:])[:-1] + 1
        blocks = np.diff(starts // (1 + steps * BLOCK_BYTES // nbytes), prepend=0)
        cuts[1:1] = starts[blocks > 0].tolist()
    observed = _observed(config, known=d4rl)

    def load() -> Named:
        with _opened(file) as root:
            for start, stop in itertools.pairwise(cuts):
                part = np.s_[start:stop] if len(cuts) > 2 else ()
                saved = {name: np.asarray(root[name][part]) for name in shapes}
                with blaming(origin := f"{file}" + f", from step {start:,}" * bool(start)):
                    yield origin, split_episodes(saved, observed)

    return Log(steps, nbytes * int(np.diff(cuts).max()) // max(1, steps), load)


def _observed(config: Config, known: bool) -> str:
    return "before" if known and config.data.observed == "auto" else config.data.observed


def _members(node: Any) -> list[str]:
    return list(node) if hasattr(node, "keys") else []


def _datasets(group: Any) -> dict[str, Any]:
    """Those of use, by their paths in `group`."""
    found, waiting = {}, [name for name in _members(group) if standard_key(name) or name in MARKS]
    for name in waiting:
        node = group[name]
        waiting += [f"{name}/{member}" for member in _members(node)]
        if hasattr(node, "dtype"):
            found[name] = node
    return found


@contextmanager
def _opened(file: Path) -> Iterator[Any]:
    h5py = import_extra("h5py", "logs")
    try:
        with h5py.File(file, "r") as root:
            yield root
    except (OSError, KeyError, RuntimeError) as error:
        raise DreamerError(
            f"Cannot read {file} as HDF5 ({' '.join(str(error).split())}). Copy or save it "
            "again, or move it out of the folder."
        ) from None
