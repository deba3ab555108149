"""The clone: what it copies, when it collects, and when it is the run's policy."""

import numpy as np
import onnxruntime
import pytest
import torch
from logs import play, save
from support import (
    CATEGORY,
    CHOICE,
    CPU,
    IMAGE,
    MIXED_SPACES,
    STATE_SPACES,
    VECTOR,
    make_stepper,
    resume,
    small_config,
    toy,
    train_here,
    values,
)

import dreamer
from dreamer.collection.acting import Acting
from dreamer.collection.handover import DRIVER, Driver
from dreamer.collection.stepper import Episode
from dreamer.export import export_onnx
from dreamer.learning.cloning import fit_clone, shortfalls
from dreamer.learning.ranks import Ranks
from dreamer.models.clone import Clone
from dreamer.models.controller import Controller
from dreamer.records import allocate_columns, row_layout
from dreamer.runs.checkpoints import load_newest
from dreamer.runs.networks import load_controller
from dreamer.spaces import FAR, Spaces
from dreamer.training.contest import Contest


def blank_rows(spaces, count=400, length=20):
    torch.manual_seed(0)
    rows = allocate_columns(row_layout(spaces, small_config().model.rssm), (count,))
    rows["is_first"][::length] = True
    rows["vector"].normal_()
    return rows | {"held_out": torch.zeros(count, dtype=torch.bool)}


def fitted(spaces, rows, updates=100):
    fit_clone(clone := Clone(spaces), rows, updates, seed=0)
    return clone


def test_it_copies_the_best_of_mixed_episodes_and_no_row_that_is_last_or_held_out():
    rows = blank_rows(STATE_SPACES, length=2)
    good = torch.arange(400) < 80
    rows["reward"][good], rows["vector"][:, 4], rows["vector"][100, 3] = 1, 0.1, FAR
    rows["action"][:] = torch.where(good, 0.5, -0.5)[:, None] * rows["vector"][:, :1].tanh()
    rows["held_out"][300:] = True
    rows["action"][1::2] = rows["action"][300:] = torch.nan
    clone, seen = fitted(STATE_SPACES, rows), torch.randn(100, 5)
    seen[:, 4] = 7  # It was constant in the logs.
    error = clone.act({"vector": seen}, torch.zeros(100, 3)) - 0.5 * seen[:, :1].tanh()
    assert error.abs().mean() < 0.15  # Copying all episodes alike gives about 0.4.
    assert not clone.predicts_logs  # Most of them did the opposite.


@pytest.mark.parametrize(("gain", "shift"), [(1, 0), (1e-3, 0), (1, 1000), (1, -1000)])
def test_episodes_that_are_about_as_good_are_not_told_apart(gain, shift):
    rows = blank_rows(STATE_SPACES, 500, length=100)
    for episode, paid in zip(rows["reward"].view(5, 100), (80, 76, 78, 72, 20), strict=True):
        episode[-paid:] = 1
    rows["reward"] = (gain * rows["reward"] + shift) * ~rows["is_first"]
    assert shortfalls(rows)[::100].tolist() == [0, 0, 0, 0, 0.5]


def test_it_predicts_the_actions_of_a_rule_and_not_many_random_ones():
    rows = blank_rows(STATE_SPACES, 4000)
    rows["action"].uniform_(-1, 1)
    assert fitted(STATE_SPACES, rows, 30).explained < 0.05
    rows["action"][:] = rows["vector"][:, :3].tanh()
    assert fitted(STATE_SPACES, rows, 30).predicts_logs


def test_it_reads_pictures_and_categories():
    rows = blank_rows(MIXED_SPACES, 120)
    place = torch.randint(3, (120,))
    for row, at in enumerate(place):
        rows["image"][row, 8:20, 20 * at : 20 * at + 12] = 255
    rows["category"].random_(3)
    rows["action"][:, :3] = 0.5 * (rows["category"][:, :1] - 1)
    rows["action"][:, 3:] = torch.eye(3)[place]
    rows["held_out"][100:] = True
    action = fitted(MIXED_SPACES, rows, 80).act(rows, torch.zeros(120, 6))[100:]
    assert action[:, 3:].argmax(1).tolist() == place[100:].tolist()
    assert (action - rows["action"][100:])[:, :3].abs().mean() < 0.15


def test_it_makes_only_legal_choices_and_so_does_its_export():
    spaces = Spaces((VECTOR, CATEGORY, IMAGE), (CHOICE,)).with_mask(True)
    controller = Controller(small_config().model, spaces, CPU, cloned=True).requires_grad_(False)
    controller.clone.in_charge.fill_(1)
    controller.clone.network[-1].bias[:] = torch.tensor([25.0, 0, 50])
    rows, mask = blank_rows(spaces, 3), torch.tensor([[1, 1, 1], [1, 1, 0], [0, 1, 0]]).bool()
    seen = {key: rows[key] for key in ("vector", "category", "image")} | {"mask": mask}
    action = Acting(controller, 3, 0)(seen, torch.ones(3).bool(), "mode")
    assert action.argmax(1).tolist() == [2, 0, 1]
    model, inputs = export_onnx(controller, spaces, 1)
    inputs = {port: x.repeat(3, 0) for port, x in inputs.items()} | {"action_mask": mask.numpy()}
    assert onnxruntime.InferenceSession(model).run(None, inputs)[0].tolist() == [2, 0, 1]


@pytest.mark.parametrize("in_charge", [True, False])
def test_it_plays_whole_episodes_and_the_starts_of_others_while_in_charge(in_charge):
    stepper, slot = make_stepper(
        *toy("Counter", length=9), "data.path=x", "compile=false", steps=200
    )
    clone = stepper.acting.controller.clone
    clone.network[-1].weight.data.zero_()
    clone.network[-1].bias.data.fill_(0.3)
    clone.in_charge.fill_(in_charge)
    clone.episode_steps.fill_(8)
    drivers = [episode.info[DRIVER] for episode in stepper.fill(slot, "explore").episodes]
    cloned = np.isclose(slot["action"][:, 0, 0], np.tanh(0.3)).reshape(20, 10)[:, :9]
    assert (np.diff(cloned.astype(int)) <= 0).all()
    counts = cloned.sum(1)
    assert drivers == [{0: Driver.ACTOR, 9: Driver.CLONE}.get(n, Driver.BOTH) for n in counts]
    assert [drivers.count(each) for each in Driver] == ([8, 8, 4] if in_charge else [20, 0, 0])
    assert len(set(counts)) > 3 * in_charge


def contest_of(*overrides, explained=0.0):
    clone = Clone(STATE_SPACES)
    clone.in_charge.fill_(1)
    clone.explained.fill_(explained)
    return Contest(clone, small_config(*overrides), Ranks())


def episodes(*returns, driver=Driver.ACTOR, cost=0):
    return [Episode(float(each), 1, {DRIVER: driver, "cost": cost}) for each in returns]


def test_an_evaluation_promotes_the_actor_by_more_than_chance_and_demotes_it_at_once():
    contest, clone = contest_of(), episodes(10, 10)
    played = [(9, 9), (10, 10), (8, 14), (11, 13), (8, 14), (9, 10)]
    cloned = [contest.evaluated(episodes(*returns), clone) for returns in played]
    assert cloned == [True, True, True, False, False, True]
    limited = contest_of("constraint.key=cost", "constraint.limit=1")
    assert not limited.evaluated(episodes(0, cost=1), episodes(10, cost=2))


def test_collected_episodes_promote_an_actor_that_played_them_alone():
    contest = contest_of()
    contest.collected(episodes(5, 6, 7, driver=Driver.CLONE) + episodes(9, 9))
    contest.collected(episodes(9, 9, 9, driver=Driver.BOTH))
    assert contest.clone.in_charge
    contest.collected(episodes(9))
    assert not contest.clone.in_charge


@pytest.mark.parametrize(
    ("explained", "rewarded", "updates", "policy"),
    [
        (0.1, True, 1000, "actor"),
        (0.9, True, 1000, "clone"),
        (0.1, False, 1000, "clone"),
        (0.1, True, 999, "clone"),
    ],
)
def test_offline_a_rule_chooses_and_says_which(explained, rewarded, updates, policy, caplog):
    caplog.set_level("INFO")
    (contest := contest_of(explained=explained)).decide_offline(rewarded, updates)
    assert contest.clone.in_charge == (policy == "clone")
    assert f"The policy is the {policy}" in caplog.text


@pytest.mark.usefixtures("probing_here")
@pytest.mark.parametrize("skill", [1, -1])
def test_the_better_of_the_two_is_evaluated_and_loaded(skill, tmp_path):
    """The actor learns nothing and earns 0.5. The demonstrator earns 0.9 or 0.1."""

    def demonstrator(observation):
        return np.float32(skill * 1.6 * (observation - 3.5))

    logs = save(tmp_path / "logs", [play("toy_envs:Match-v0", s, demonstrator) for s in range(10)])
    rows = train_here(
        run := tmp_path / "run",
        *(*toy("Match"), "collector=inline", "compile=false", "env.instances=many", "frames=0"),
        *(f"data.path={logs}", "data.updates=1", "data.clone_updates=60", "eval.episodes=4"),
        "learner.optimiser.actor_lr=0",
    )
    assert values(rows, "eval/clone_return") == pytest.approx([0.5 + 0.4 * skill], abs=0.02)
    assert values(rows, "eval/return") == pytest.approx([0.9 if skill > 0 else 0.5], abs=0.02)
    expected, cue = pytest.approx(0.8 * (skill > 0), abs=0.05), np.float32([4])
    for choice in ("latest", "best"):
        assert dreamer.load_policy(run, choice)(cue).item() == expected
    clone = load_controller(load_newest(run)).clone.network.state_dict()
    rows = resume(run, "frames=64", "eval.episodes=0")
    assert max(values(rows, "episode/return")) > 0.85 or skill < 0
    controller = load_controller(load_newest(run))
    torch.testing.assert_close(controller.clone.network.state_dict(), clone, rtol=0, atol=0)
    assert dreamer.load_policy(run)(cue).item() == expected  # By the collected episodes.
