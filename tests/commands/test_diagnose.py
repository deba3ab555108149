"""The diagnosis: its sums by hand, and its verdicts on made-up rewards and on planted faults."""

import json

import pytest
import torch
from matplotlib.figure import Figure
from support import command, run_main, toy, train_here

from dreamer import diagnose
from dreamer.diagnosis.measures import Measures, OpenLoop, Returns, discounted_sums, measure
from dreamer.diagnosis.page import page
from dreamer.diagnosis.rewards import Rewards, moving_averages
from dreamer.diagnosis.verdict import checks, culprit
from dreamer.maths.reward_scale import RewardScale
from dreamer.runs.checkpoints import load_newest

RISING = [1.0, 2.0, 3.0, 4.0]


def test_sums_stop_at_an_episodes_end_and_add_its_tail():
    reward = torch.tensor([0.0, 1, 2, 4, 0, 8, 16])
    ends, tail = torch.tensor([0, 0, 0, 1, 0, 0, 1]).bool(), torch.tensor([9.0, 9, 9, 0, 9, 9, 32])
    assert discounted_sums(reward, ends, tail, 0.5).tolist() == [3, 4, 4, 0, 24, 32, 32]
    assert discounted_sums(reward, ends, 0 * tail, 0.5, 2).tolist() == [2, 4, 4, 0, 16, 16, 0]


def made_up(task, reach):
    """150 episodes of 20 steps, with actions within `reach` of 0. A cue starts each."""
    step, action, luck = (
        torch.arange(3000) % 20,
        reach * (2 * torch.rand(3000) - 1),
        torch.rand(3000),
    )
    cue, last = torch.randn(150).sign().repeat_interleave(20), (step == 19).float()
    seen = torch.stack([cue * (step == 0), step / 20], -1)
    real, expected, *drawn = task(action, luck, cue * last)
    past = moving_averages(seen, step == 0)
    return Rewards(real, expected, *(drawn or [expected]), action[:, None], seen, past)


def cause(task, centre=0.0, unit=1.0, reach=0.1, excess=0.0):
    """`task` gives real, expected and perhaps drawn rewards. Imagination adds `excess` a step."""
    torch.manual_seed(0)
    own, random, one = made_up(task, reach), made_up(task, 1), torch.ones(3000)
    returns = Returns(own.real, own.real, own.real, one, own.real, own.real + excess, one)
    scale, open_loop = RewardScale(*torch.tensor([centre, unit, 1, 0])), torch.zeros(4, 16)
    measures = Measures(returns, OpenLoop(*open_loop), own, random, scale, 0, False, 0 * one, 0, 0)
    return getattr(culprit(checks(measures, RISING, 8)), "key", None)


def gamble(action, luck):
    return action.clamp(min=0) * 10 * (luck < 0.15)


def storms(action, luck):
    return action - 100 * (luck < 0.005)


def prize(action):
    return 50 * (action > 0.995) - 0.1 * action**2


@pytest.mark.parametrize(
    ("task", "options", "named"),
    [
        (lambda a, u, _: (gamble(a, u), 0 * a), {"reach": 1}, "chance_bias"),
        (lambda a, u, _: (gamble(a, u), 0 * a), {"reach": 0}, "random_chance_bias"),
        (lambda a, u, _: (gamble(a, u), 1.5 * a.relu(), gamble(a, u.flip(0))), {}, None),
        (lambda a, u, _: (gamble(a, u), 1.5 * a.relu()), {}, None),  # The mean is all that counts.
        (lambda a, *_: (100 + a, 100 + 0 * a), {"unit": 100}, "reward_unit"),
        (lambda a, *_: (100 + a, 100 + 0 * a), {}, "reward_unit"),
        (lambda a, *_: (a / 1000, 0 * a), {}, "reward_unit"),
        (lambda a, *_: (100 + a, 100 + a), {"unit": 100}, None),
        (lambda a, *_: (100 + a, 100 + a), {"centre": 100, "excess": 0.3}, "reward_bias"),
        (lambda a, u, _: (storms(a, u), a - 0.05), {}, "missed_rare_rewards"),
        (lambda a, u, _: (storms(a, u), a - 0.5), {}, None),
        (lambda a, u, _: (a + 1e4 * (u == u.max()) * (a.std() > 0.5), a), {}, None),  # One glitch.
        (lambda a, _, cue: (cue * a.sign(), 0 * a), {"reach": 1}, "history_gain"),
        (lambda a, _, cue: (cue * a.sign(), cue * a.sign() * 0.9), {"reach": 1}, None),
        (lambda a, u, cue: (cue.abs() * (u - 0.5).sign(), 0 * a), {}, None),
        (lambda a, *_: (prize(a), -0.1 * a**2), {}, "effort_share"),
        (lambda a, *_: (1 + prize(a), 1 - 0.1 * a**2), {}, "effort_share"),
        (lambda a, *_: (-0.1 * a**2, -0.1 * a**2), {}, "effort_share"),
        (lambda a, *_: (prize(a), prize(a)), {"reach": 1}, None),
    ],
)
def test_a_cause_is_named_only_where_the_model_is_wrong(task, options, named):
    assert cause(task, **options) == named


def played(run_dir, steps, fault=None):
    """What `measure` takes. A `fault` is a tensor's name, and what to add to it."""
    checkpoint = load_newest(run_dir)
    config, agent = diagnose.opened(checkpoint)
    if fault:
        agent.state_dict()[fault[0]] += torch.tensor(fault[1])
    rows = [
        diagnose.play(config, checkpoint.spaces, agent, behaviour, steps, 0)
        for behaviour in ("sample", "explore")
    ]
    return agent, config.learner, *rows


@pytest.fixture(scope="module")
def run_dir(tmp_path_factory):
    """Episodes that pay 1, 2, ..., 10 and then terminate, whatever the agent does."""
    path = tmp_path_factory.mktemp("diagnosed") / "run"
    settings = ("frames=1600", "train_ratio=64", "learner.batch_size=16", "learner.discount=0.9")
    train_here(path, *toy("Counter", terminates=True), *settings, "collector=inline")
    return path


@pytest.fixture(scope="module")
def trained(run_dir):
    return played(run_dir, 220)


def test_a_sound_agent_expects_what_happens(trained):
    measures = measure(*trained, 0)
    by_hand = [sum(0.9**i * r for i, r in enumerate(range(t + 1, 11))) for t in range(10)]
    assert measures.returns.real.tolist() == pytest.approx(by_hand * 20)
    assert measures.returns.real_rewards[[0, 8]].tolist() == pytest.approx([5.23, 18])
    assert measures.terminations == 20
    assert measures.open_loop.error[10:].isnan().all()
    assert culprit(checks(measures, RISING, 3)) is None
    assert culprit(checks(measures, [0, 1, 0, 0, 0, 0], 3)).key == "flat_episodes"
    real, expected, drawn, *_ = measures.random_rewards
    assert expected.tolist() == pytest.approx(real.tolist(), abs=1)
    assert (drawn - real).abs().mean() < 1.5


def test_random_actions_are_held(trained):
    own, random = (rows["action"][~rows["is_last"], 0] for rows in trained[2:])
    assert 1 < len(random.unique()) < 30 < len(own.unique())


def test_noise_in_the_observation_is_no_fault_of_the_model(trained):
    agent, config, rows, _ = trained
    vector = rows["vector"].clone()
    vector[:, 0] = 1e9 * torch.randn(len(vector), generator=torch.Generator().manual_seed(0))
    measures = measure(agent, config, rows | {"vector": vector}, None, 0)
    assert measures.open_loop.error[:3].max() < 0.2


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
def test_a_planted_fault_is_laid_at_its_own_door(run_dir, bias, shift, part, failing):
    check = culprit(checks(measure(*played(run_dir, 220, (bias, shift)), 0), RISING, 3))
    assert (check.part, check.key) == (part, failing)


@pytest.mark.parametrize(
    "overrides",
    [
        ("recipe=v1", *toy("Counter"), "model.continuation.enabled=false"),
        ("recipe=v3", "env=gym", "env.id=CartPole-v1", "env.batched=true"),
        ("env=minatar", "model.ensemble.members=2", "learner.rewards.disagreement=1"),
        (*toy("Slider"), "env.obs=pixels"),  # dm_control may have been imported without GL.
    ],
)
def test_any_run_gets_a_page_on_which_its_name_is_text(overrides, tmp_path):
    metrics = train_here(tmp_path, *overrides, "frames=200", "collector=inline")
    measures = measure(*played(tmp_path, 40), 0)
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
    surprise = next(axes for axes in drawn[0].axes if "surprise" in axes.get_title())
    assert (surprise.get_xlabel(), surprise.lines[0].get_xdata()[-1]) == ("updates", 3)


def test_a_run_on_logs_is_not_credited_with_a_bonus_that_it_was_not_paid(
    tmp_path, monkeypatch, probing_here
):
    task = (*toy("Counter"), "collector=inline", "env.instances=many")
    train_here(logs := tmp_path / "logs", *task, "frames=100", "train_ratio=0")
    train_here(run := tmp_path / "run", *task, "frames=0", f"data.path={logs}", "data.updates=3")
    assert not diagnose.is_cloning(load_newest(logs))
    monkeypatch.setattr(diagnose, "page", lambda *_: "")

    def real_return():
        printed = run_main(diagnose, f"run_dir={run}", "steps=40")
        return json.loads(printed.splitlines()[-1])["real_return"]

    diagnosed = real_return()
    monkeypatch.setattr("dreamer.diagnosis.measures.intrinsic_reward", lambda *_: 0)
    assert diagnosed == real_return()


@pytest.mark.parametrize(("given", "plays"), [((), 1), (("random=true",), 2)])
def test_a_run_that_holds_no_random_action_takes_none_unasked(
    given, plays, tmp_path, monkeypatch, probing_here
):
    task = (*toy("Counter"), "collector=inline", "learner.held_share=0")
    train_here(tmp_path, *task, "frames=20", "train_ratio=0")
    play, calls = diagnose.play, []
    monkeypatch.setattr(diagnose, "play", lambda *args: calls.append(args) or play(*args))
    monkeypatch.setattr(diagnose, "page", lambda *_: "")
    run_main(diagnose, f"run_dir={tmp_path}", "steps=20", *given)
    assert len(calls) == plays


def test_the_command_writes_the_page_and_ends_with_json(run_dir):
    result = command("diagnose", f"run_dir={run_dir}", "steps=220")
    figures = json.loads(result.stdout.splitlines()[-1])
    # Every episode pays the same.
    assert (figures["suspect"], figures["cause"]) == ("exploration", "flat_episodes")
    assert figures["imagined_return"] == pytest.approx(figures["real_return"], rel=0.25)
    assert 0.7 < figures["observation_coverage"] <= 1
    assert "bands hold" in result.stdout
    assert "Suspect: exploration" in (run_dir / "diagnosis.html").read_text()
