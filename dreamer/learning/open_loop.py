"""What the world model predicts from actions alone, beside what really happened."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dreamer.models.user_parts import evaluating
from dreamer.models.world import WorldModel
from dreamer.records import OBSERVATION_KEYS

OBSERVED_ROWS = 5
PREDICTED_ROWS = 25


class OpenLoop(NamedTuple):
    """[B, T, ...] per key: `vector` in the environment's units, `image` in [0, 1]."""

    truth: dict[str, np.ndarray]
    prediction: dict[str, np.ndarray]
    errors: np.ndarray  # [predicted rows]: the mean square, in the decoder's units.


@torch.no_grad()
def predict_open_loop(
    world: WorldModel, batch: Mapping[str, Tensor], observed: int = OBSERVED_ROWS
) -> OpenLoop:
    """Observe the first rows of `batch` [B, T, ...], then imagine the rest, without noise."""
    rows = {key: value.to(world.reward_scale.device) for key, value in batch.items()}
    shape, states = rows["reward"].shape, []
    belief = world.initial(shape[0])
    state, noise = belief.state, torch.zeros_like(belief.z)
    with evaluating(world):
        for t in range(shape[1]):
            action = rows["action"][:, t - 1]
            if t < observed:
                seen = {key: rows[key][:, t] for key in OBSERVATION_KEYS if key in rows}
                is_first = rows["is_first"][:, t] | (t == 0)
                belief = world.observe(belief, action, seen, is_first, noise)
                state = belief.state
            else:
                state = world.imagine(state, action, noise)
            states.append(state.features())

    predicted = world.decode(world.rssm.split(torch.stack(states, 1).flatten(0, 1)))
    predicted = {key: value.unflatten(0, shape) for key, value in predicted.items()}
    truth = world.encoder.targets({key: rows[key] for key in predicted})
    guess = predicted.copy()
    if "vector" in truth:
        guess |= world.encoder.targets({"vector": predicted["vector"]})
    errors = [(guess[key] - truth[key]).square().flatten(2).mean((0, 2)) for key in truth]
    if "vector" in truth:
        truth["vector"] = world.encoder.raw_vector(truth["vector"])
    return OpenLoop(
        {key: value.cpu().numpy() for key, value in truth.items()},
        {key: value.cpu().numpy() for key, value in predicted.items()},
        torch.stack(errors).mean(0)[observed:].cpu().numpy(),
    )
