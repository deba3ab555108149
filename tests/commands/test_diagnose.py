"""The diagnosis: its sums by hand, and its verdict on a trained agent with a planted fault."""

import copy
import json

import pytest
import torch
from matplotlib.figure import Figure
from support import CPU, command, run_main, toy, train_here

from dreamer import diagnose
from dreamer.diagnose import play
from dreamer.diagnosis.measures import discounted_sums, measure
from dreamer.diagnosis.page import page
from dreamer.diagnosis.verdict import checks, suspect
from dreamer.learning.agent import Agent
from dreamer.runs.checkpoints import load_newest

RISING = [1.0, 2.0, 3.0, 4.0]


def test_sums_stop_at_an_episodes_end_and_add_its_tail():
    reward = torch.tensor([0.0, 1, 2, 4, 0, 8, 16])
    ends, tail = torch.tensor([0, 0, 0, 1, 0, 0, 1]).bool(), torch.tensor([9.0, 9, 9, 0, 9, 9, 32])
    assert discounted_sums(reward, ends, tail, 0.5).tolist() == [3, 4, 4, 0, 24, 32, 32]
    assert discounted_sums(reward, ends, 0 * tail, 0.5, 2).tolist() == [2, 4, 4, 0, 16, 16, 0]


def opened(run_dir, steps):
    checkpoint = load_newest(run_dir)
    config, tensors = checkpoint.config, checkpoint.tensors()
    agent = Agent(config.model, config.learner, checkpoint.spaces, CPU)
    agent.load_state_dict({key: tensors[f"agent.{key}"] for key in agent.state_dict()})
    return agent, config.learner, play(checkpoint, agent, steps, 0)


@pytest.fixture(scope="module")
def run_dir(tmp_path_factory):
    """Episodes that pay 1, 2, ..., 10 and then terminate, whatever the agent does."""
    path = tmp_path_factory.mktemp("diagnosed") / "run"
    settings = ("frames=1600", "train_ratio=64", "learner.batch_size=16", "learner.discount=0.9")
    train_here(path, *toy("Counter", terminates=True), *settings, "collector=inline")
    return path


@pytest.fixture(scope="module")
def trained(run_dir):
    return opened(run_dir, 220)


def test_a_sound_agent_expects_what_happens(trained):
    measures = measure(*trained, 0)
    by_hand = [sum(0.9**i * r for i, r in enumerate(range(t + 1, 11))) for t in range(10)]
    assert measures.returns.real.tolist() == pytest.approx(by_hand * 20)
    assert measures.returns.real_rewards[[0, 8]].tolist() == pytest.approx([5.23, 18])
    assert measures.terminations == 20
    assert measures.open_loop.error[10:].isnan().all()
    assert suspect(checks(measures, RISING, 3)) is None
    assert suspect(checks(measures, [0, 1, 0, 0, 0, 0], 3)) == "exploration"


@pytest.mark.parametrize(
    ("bias", "shift", "part", "failing"),
    [
        ("baseline", 10, "critic", "critic_bias"),
        ("baseline", -10, "critic", "critic_bias"),
        ("world.reward_scale", [5, 0, 0, 0], "model", "reward_bias"),
        ("world.decoder.vector.0.bias", 1, "model", "open_loop_error"),
        ("world.continuation_head.1.bias", 30, "model", "missed_terminations"),
        ("actor.mean.bias", 30, "exploration", "saturation"),
    ],
)
def test_a_planted_fault_is_laid_at_its_own_door(run_dir, trained, bias, shift, part, failing):
    agent, config = copy.deepcopy(trained[0]), trained[1]
    agent.state_dict()[bias] += torch.tensor(shift)
    found = checks(measure(agent, config, play(load_newest(run_dir), agent, 220, 0), 0), RISING, 3)
    assert suspect(found) == part
    assert failing in {check.key for check in found if check.fails}


@pytest.mark.parametrize(
    "overrides",
    [
        ("recipe=v1", *toy("Counter")),
        ("recipe=v3", "env=gym", "env.id=CartPole-v1", "env.batched=true"),
        ("env=minatar", "model.ensemble.members=2", "learner.rewards.disagreement=1"),
        (*toy("Slider"), "env.obs=pixels"),  # dm_control may have been imported without GL.
    ],
)
def test_any_run_gets_a_page_on_which_its_name_is_text(overrides, tmp_path):
    metrics = train_here(tmp_path, *overrides, "frames=200", "collector=inline")
    measures = measure(*opened(tmp_path, 40), 0)
    assert torch.stack(measures.returns).isfinite().all()
    text = page("<script>", measures, checks(measures, [], 3), metrics, "frames")
    assert "<h1>&lt;script&gt;</h1>" in text


def test_an_offline_runs_history_is_drawn_against_updates(tmp_path, monkeypatch, probing_here):
    task = (*toy("Counter"), "collector=inline", "env.instances=many")
    train_here(logs := tmp_path / "logs", *task, "frames=100", "train_ratio=0")
    train_here(run := tmp_path / "run", *task, "frames=0", f"data.path={logs}", "data.updates=3")
    monkeypatch.setattr(Figure, "savefig", lambda figure, *_, **__: drawn.append(figure))
    drawn = []
    run_main(diagnose, f"run_dir={run}", "steps=40")
    surprise = drawn[0].axes[-1]
    assert (surprise.get_xlabel(), surprise.lines[0].get_xdata()[-1]) == ("updates", 3)


def test_the_command_writes_the_page_and_ends_with_json(run_dir):
    result = command("diagnose", f"run_dir={run_dir}", "steps=220")
    figures = json.loads(result.stdout.splitlines()[-1])
    assert figures["suspect"] == "exploration"  # Every episode pays the same.
    assert figures["imagined_return"] == pytest.approx(figures["real_return"], rel=0.25)
    assert "Suspect: exploration" in (run_dir / "diagnosis.html").read_text()
