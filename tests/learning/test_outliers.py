import re

import numpy as np
import pytest
import torch
from support import STATE_SPACES, make_learner, random_batch

from dreamer.envs.codec import Codec
from dreamer.maths.transforms import typical
from dreamer.records import Column, allocate
from dreamer.replay.buffer import ReplayBuffer
from dreamer.replay.storage import Storage

REWARD_LAYOUT = dict.fromkeys(("is_first", "is_terminal"), Column((), torch.bool))
REWARD_LAYOUT["reward"] = Column((), torch.float32)


@pytest.mark.parametrize("freak", [1e12, -1e6, 3e38, np.inf])
def test_a_freak_observation_stays_out_of_the_moments_from_the_first_batch_on(freak):
    learner = make_learner("learner.batch_size=16")
    batch = random_batch(learner)
    others = batch["vector"][:, 1:, 0].flatten()[1:].numpy().copy()
    observation = {"vector": np.array([freak, 0, 0, 0, 0])}
    Codec(STATE_SPACES).write(observation, {"vector": batch["vector"][0].numpy()}, 1)
    assert learner.update(batch, learner.noise(0)).skips_in_a_row == 0
    mean, variance, _ = learner.agent.world.encoder.moments[:, 0].tolist()
    assert (mean, variance) == pytest.approx((others.mean(), others.var()), abs=1e-5)


def test_frequent_infinite_ranges_leave_the_finite_ones_their_resolution():
    learner = make_learner()
    batch = random_batch(learner)
    batch["vector"][1:, :, 0] = batch["vector"][..., 1] = 1e30
    learner.update(batch, learner.noise(0))
    targets = learner.agent.world.encoder.targets({"vector": batch["vector"][:, 1:]})["vector"]
    assert targets[0, :, 0].std() > 0.5
    assert targets[1:, :, :2].unique().tolist() == pytest.approx([3], abs=1e-4)


def test_rare_events_and_heavy_tails_count_in_the_moments():
    torch.manual_seed(0)
    samples = torch.stack(
        [torch.zeros(256), 1e-9 * torch.randn(256), 1e9 * torch.randn(256) ** 3], 1
    )
    samples[0, :2] = torch.tensor([500, 30])
    assert typical(samples).all()


@pytest.mark.parametrize(
    ("usual", "rare", "trained"),
    [
        ((1, 3), [1e4], [23]),
        ((1, 3), [-1e4], [-19]),
        ((-501, -500), [-1e4], [-511]),  # An offset is no range, and nor is a first row's 0.
        ((1e-3, 3e-3), [1], [0.023]),
        ((1, 3), [23], [23]),
        ((1, 3), [-1e4, -1e4], [-1e4, -1e4]),  # It has come again, so it is meant.
        ((1, 3), [1e4, 1001], [1e4, 1001]),  # Or nearly.
        ((1, 3), [1e4, 101], [1101, 101]),
        ((1, 3), [1e4, -1e4], [23, -19]),
        ((0, 0), [1e4], [1e4]),  # The first reward of a sparse task.
    ],
)
def test_a_lone_reward_is_held_to_ten_ranges_until_it_comes_again(usual, rare, trained, caplog):
    layout = REWARD_LAYOUT
    others = [*usual * 10][: 19 - len(rare)]
    rows = allocate(layout, (20, 1))
    rows["reward"][:, 0], rows["is_first"][0] = torch.tensor([0, *rare, *others]), True
    replay, resumed = (ReplayBuffer(Storage(layout, 1, 20), 20, lone_reward=10) for _ in "ab")
    replay.append(0, rows[:2]), replay.append(0, rows[2:])
    resumed.load_state_dict(replay.state_dict(), replay.unsaved_rows(everything=True))
    for buffer in (replay, resumed, replay):
        assert buffer.sample(1)[0]["reward"][0].tolist() == pytest.approx([0, *trained, *others])
        assert buffer.storage.columns["reward"][1] == rare[0]
    held = [(paid, counted) for paid, counted in zip(rare, trained, strict=True) if paid != counted]
    assert len(caplog.messages) == 2 * len(held)  # Each buffer says it once.
    for paid, counted in held:
        assert re.search(f"paid {paid:g},.* counts as {counted:g} ", caplog.text)


def test_a_lone_reward_that_terminates_an_episode_counts_in_full(caplog):
    rows = allocate(REWARD_LAYOUT, (6, 1))
    rows["reward"][:, 0] = torch.tensor([0, -1, -2, -1, -2, 500])
    rows["is_first"][0] = rows["is_terminal"][5] = True
    replay = ReplayBuffer(Storage(REWARD_LAYOUT, 1, 6), 6, lone_reward=10)
    replay.append(0, rows)
    assert replay.sample(1)[0]["reward"][0, -1] == 500
    assert not caplog.messages
