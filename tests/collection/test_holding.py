"""Random actions that are held for a while."""

import itertools
import math

import pytest
import torch
from support import CHOICE, STATE_SPACES, TORQUES, VECTOR, make_learner

from dreamer.collection.acting import Acting
from dreamer.collection.holding import Holding
from dreamer.spaces import Spaces

OWN = 9.0  # Stands for the policy's action.


def holding(share, longest, rows, spaces=STATE_SPACES):
    actor = make_learner(f"model.actor.longest_hold={longest}", spaces=spaces).agent.actor
    actor.held_share.fill_(share)
    return Holding(actor, rows, torch.Generator().manual_seed(0)), torch.full(
        (rows, actor.size), OWN
    )


@pytest.mark.parametrize("share", [0, 0.1, 0.5, 1])
def test_the_share_of_steps_that_hold_is_as_asked(share):
    hold, own = holding(share, 100, 500)
    held = torch.stack([hold(own, None) for _ in range(600)])[200:] != OWN
    assert held.float().mean() == pytest.approx(share, rel=0.08)
    assert torch.equal(held.any(-1), held.all(-1))


def test_lengths_are_log_uniform_and_values_lean_to_their_bounds():
    hold, own = holding(0.5, 15, 100)
    actions = torch.stack([hold(own, None) for _ in range(500)], 1)
    runs = [list(run) for row in actions.tolist() for _, run in itertools.groupby(row)]
    lengths = torch.tensor([len(run) for run in runs if run[0][0] != OWN])
    assert lengths.max() == 15
    shares = [(lengths < n).float().mean().item() for n in (2, 4, 8)]
    assert shares == pytest.approx([0.25, 0.5, 0.75], abs=0.03)
    held = actions[actions != OWN]
    assert held.abs().max() <= 1
    assert held.mean() == pytest.approx(0, abs=0.03)
    assert held.abs().median() == pytest.approx(math.erf(2 * 0.6745 / 2**0.5), abs=0.03)


def test_a_held_choice_gives_way_to_the_mask_and_returns():
    hold, own = holding(1, 10**15, 50, Spaces((VECTOR,), (TORQUES, CHOICE)))
    legal = torch.ones(50, 3, dtype=torch.bool)
    first = hold(own, legal)
    assert first[:, 3:].any(0).all()
    barred = hold(own, first[:, 3:] == 0)
    assert (barred[:, 3:].sum(1) == 1).all()
    assert not (barred[:, 3:] * first[:, 3:]).any()
    assert (hold(own, legal) == first).all(1).float().mean() > 0.8


@pytest.mark.parametrize("behaviour", ["explore", "mode", "sample", "likeliest"])
def test_only_collection_holds_and_the_state_is_told_of_it(behaviour):
    def act(share):
        agent = make_learner().agent
        agent.actor.held_share.fill_(share)
        acting, seen = Acting(agent, 8, 0), {"vector": torch.ones(8, 5)}
        first = acting(seen, torch.ones(8, dtype=torch.bool), behaviour)
        acting(seen, torch.zeros(8, dtype=torch.bool), behaviour)
        span = agent.world.encoder.history.spans[-1]
        torch.testing.assert_close(acting.belief.history[:, -3:], first / span)
        return first

    assert torch.equal(act(0), act(1)) == (behaviour != "explore")
