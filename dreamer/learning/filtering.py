"""Latents for rows that no collector has seen."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from dreamer.models.user_parts import evaluating
from dreamer.models.world import Belief, StateEstimator
from dreamer.records import OBSERVATION_KEYS

PIECES = 256  # Side by side.
LONGEST_PIECE = 1024  # Rows. A longer episode starts again from the initial state.


@torch.no_grad()
def fill_latents(world: StateEstimator, rows: Mapping[str, Tensor]) -> None:
    """Write the likeliest `h`, `z` and `history` of `rows` [N, ...]: episodes back to back."""
    count = len(rows["is_first"])
    firsts = np.flatnonzero(rows["is_first"].numpy())
    episodes = zip(firsts, [*firsts[1:], count], strict=True)
    starts = np.concatenate([np.arange(first, end, LONGEST_PIECE) for first, end in episodes])
    lengths = np.diff(starts, append=count)
    longest_first = np.argsort(-lengths, kind="stable")
    with evaluating(world):
        for group in np.split(longest_first, range(PIECES, len(starts), PIECES)):
            state = world.initial(len(group))
            device = state.h.device
            for step in range(lengths[group[0]]):
                at = torch.from_numpy(starts[group[lengths[group] > step]] + step)
                state = Belief(*(part[: len(at)] for part in state))
                state = world.observe(
                    state,
                    rows["action"][at - 1].to(device),
                    {key: rows[key][at].to(device) for key in OBSERVATION_KEYS if key in rows},
                    torch.full((len(at),), step == 0, device=device),
                    torch.zeros_like(state.z),
                )
                rows["h"][at], rows["z"][at] = state.h.cpu(), world.rssm.latent.pack(state.z).cpu()
                if "history" in rows:
                    rows["history"][at] = state.history.cpu()
