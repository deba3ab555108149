"""The .npz files of the `imitation` package.

Episodes lie back to back, each with its final observation, and action t follows observation t.
`indices` has the first step of all but the first. `terminal` has a flag for each episode, which a
time limit sets too.
"""

from collections.abc import Collection, Mapping

import numpy as np

from dreamer.data.endings import as_flags
from dreamer.data.episodes import Episodes, Misfit
from dreamer.data.named_arrays import split_episodes


def is_imitation_file(names: Collection[str]) -> bool:
    return {"obs", "acts", "terminal", "indices"} <= {*names}


def read_imitation_file(saved: Mapping[str, np.ndarray]) -> Episodes:
    steps, starts = len(np.atleast_1d(saved["acts"])), saved["indices"].ravel()
    done = as_flags(np.atleast_1d(saved["terminal"]), "terminal")
    lengths = np.diff(starts, prepend=0, append=steps)
    if len(done) != len(lengths) or (lengths < 1).any() or (lengths % 1).any():
        raise Misfit(
            f"'indices' does not split {steps:,} 'acts' into the {len(done):,} episodes of "
            "'terminal'. Save the trajectories again."
        )
    numbers = np.repeat(np.arange(len(done)), lengths.astype(int))
    dones = np.zeros(steps, bool)
    dones[lengths.astype(int).cumsum() - 1] = done
    arrays = {name: array for name, array in saved.items() if name != "terminal"}
    return split_episodes(arrays | {"episode": numbers, "dones": dones})
