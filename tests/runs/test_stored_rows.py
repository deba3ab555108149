"""What a real run leaves in replay."""

import numpy as np
from support import toy, train_here

from dreamer.learning.learner import Learner
from dreamer.records import row_layout
from dreamer.replay.buffer import ReplayBuffer
from dreamer.replay.storage import Storage
from dreamer.runs.checkpoints import Checkpoints
from dreamer.runs.journal import read_segments


def stored_streams(run_dir):
    """The columns [rows, ...] of each stream in the newest checkpoint, oldest row first."""
    checkpoint = Checkpoints(run_dir).newest_intact()
    config, (entry,) = checkpoint.config, checkpoint.content["replay"]
    layout = row_layout(checkpoint.spaces, config.model.rssm)
    storage = Storage(layout, config.collector.envs, checkpoint.rows_per_stream)
    segments = read_segments(run_dir / "replay", entry)
    ReplayBuffer(storage, 1).load_state_dict(entry["state"], segments)
    held = storage.held_since(storage.oldest)
    streams = (storage.read(held.select(held.stream == s)) for s in range(storage.streams))
    return [{key: column.numpy() for key, column in stream.items()} for stream in streams]


def test_each_row_holds_the_latents_that_were_last_computed_for_it(tmp_path, monkeypatch):
    latest, update = {}, Learner.update

    def recording(self, batch, noise):
        result, fresh = update(self, batch, noise), {}
        # Counter's episode tag and step name a row. The first row of a window is only context.
        names = batch["vector"][:, 1:, :2].flatten(0, 1).tolist()
        h, z = (result.latents[key].flatten(0, 1).tolist() for key in "hz")
        for name, *latents in zip(names, h, z, strict=True):
            fresh.setdefault(tuple(name), []).append(latents)  # Windows may overlap.
        latest.update(fresh)
        return result

    monkeypatch.setattr(Learner, "update", recording)
    train_here(tmp_path, *toy("Counter"), "collector=inline", "replay.capacity=300")
    streams, trained = stored_streams(tmp_path), 0
    assert sum(len(stream["h"]) for stream in streams) == 300, "the rings have not wrapped"
    for stream in streams:
        for vector, h, z in zip(
            *(stream[key].tolist() for key in ("vector", "h", "z")), strict=True
        ):
            if candidates := latest.get(tuple(vector[:2])):
                assert [h, z] in candidates
                trained += 1
    assert trained > 150


def test_a_random_prefill_is_uniform_and_then_the_policy_takes_over(tmp_path):
    def actions(name, *overrides):
        # With this deviation the untrained policy puts 60% of its actions beyond 0.99.
        settings = ("collector=inline", "train_ratio=0", "model.actor.deviation=softplus")
        settings += ("model.actor.longest_hold=0",)
        settings += ("frames=1200", "prefill.steps=600", *toy("Counter", length=1000))
        train_here(tmp_path / name, *settings, *overrides)
        return np.stack([stream["action"][:, 0] for stream in stored_streams(tmp_path / name)], 1)

    def saturated(rows):
        return (abs(rows) > 0.99).mean()

    # Four environments reach 600 steps within the rollout of rows 144 to 151.
    random = actions("random", "prefill.random=true")
    quantiles = np.linspace(0, 1, 11)
    assert abs(np.quantile(random[:152], quantiles) - (2 * quantiles - 1)).max() < 0.15
    assert saturated(random[144:152]) < 0.2
    assert saturated(random[152:160]) > 0.3
    assert saturated(random[152:]) > 0.5
    assert saturated(actions("policy", "prefill.random=false")[:152]) > 0.5
