"""What the world model predicts from actions alone, beside what really happened."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dreamer.models.agent import Agent
from dreamer.records import OBSERVATION_KEYS

OBSERVED_ROWS = 5
PREDICTED_ROWS = 25


class OpenLoop(NamedTuple):
    """[B, T, ...] per key: `vector` in the environment's units, `image` in [0, 1]."""

    truth: dict[str, np.ndarray]
    prediction: dict[str, np.ndarray]
    error: float  # Mean square over the predicted rows, in the decoder's units.


@torch.no_grad()
def predict_open_loop(agent: Agent, batch: Mapping[str, Tensor]) -> OpenLoop:
    """Observe the first rows of `batch` [B, T, ...], then imagine the rest, without noise."""
    rssm, device = agent.rssm, agent.return_range.device
    rows = {key: value.to(device).transpose(0, 1) for key, value in batch.items()}
    shape = rows["reward"].shape
    observation = {key: rows[key].flatten(0, 1) for key in OBSERVATION_KEYS if key in rows}
    embedding = agent.encoder(observation).unflatten(0, shape)
    state = rssm.initial(shape[1])
    noise, features = torch.zeros_like(state.z), []
    for t in range(shape[0]):
        action = rows["action"][t - 1]
        if t < OBSERVED_ROWS:
            state, _ = rssm.observe(
                state, action, embedding[t], rows["is_first"][t] | (t == 0), noise
            )
        else:
            state = rssm.imagine(state, action, noise)
        features.append(state.features())

    targets, predictions = (
        agent.encoder.targets(observation),
        agent.decoder(rssm.split(torch.cat(features))),
    )
    if "category" in predictions:
        logits = predictions["category"].split(agent.decoder.classes, -1)
        predictions["category"] = torch.cat([part.softmax(-1) for part in logits], -1)
    errors = [
        (predictions[key] - targets[key])[OBSERVED_ROWS * shape[1] :].square().mean()
        for key in targets
    ]

    def for_people(values: dict[str, Tensor]) -> dict[str, np.ndarray]:
        if "vector" in values:
            values = values | {"vector": agent.encoder.raw_vector(values["vector"])}
        return {
            key: value.unflatten(0, shape).transpose(0, 1).cpu().numpy()
            for key, value in values.items()
        }

    return OpenLoop(for_people(targets), for_people(predictions), float(torch.stack(errors).mean()))
