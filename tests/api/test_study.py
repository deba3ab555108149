"""The best checkpoint, `init_from`, and evaluating under changes."""

import json
import shutil

import pytest
import torch
from own_envs import Doubled, Reporting
from support import SMALL, assert_identical, files_in, run_main, values

import dreamer
from dreamer import evaluate, export
from dreamer.collection import evaluation
from dreamer.errors import DreamerError
from dreamer.maths.reward_scale import RewardScale
from dreamer.models.controller import Controller
from dreamer.runs.checkpoints import load_newest, weights_of
from dreamer.runs.networks import restored


def fit_scoring(scores, run_dir, frames):
    """With these returns for its evaluations. Also gives the weights that each was of."""
    real, evaluated = evaluation._evaluate, []

    def scored(config, spaces, weights):
        evaluated.append(weights.clone())
        score = scores[len(evaluated) - 1]
        return [episode._replace(total_reward=score) for episode in real(config, spaces, weights)]

    own = {"frames": frames, "eval.episodes": 1, "eval.every_frames": 100, "log.info": "at.step"}
    own["model.ensemble.members"] = 0  # So that a run that starts from it has a part that is new.
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(evaluation, "_evaluate", scored)
        wrapped = {"env.wrappers": [Doubled], "env.kwargs.length": 3}
        return dreamer.fit(Reporting, run_dir, settings=SMALL | own | wrapped), evaluated


def flat(policy):
    return torch.cat(policy._controller.acting_tensors())


def live_weights(run_dir):
    saved = load_newest(run_dir)
    controller = Controller(saved.config.model, saved.spaces, torch.device("cpu"))
    return torch.cat(restored(lambda: controller, saved.tensors(), "agent.").acting_tensors())


@pytest.fixture(scope="module")
def scored(tmp_path_factory):
    return fit_scoring([1.0, 5.0, 2.0], tmp_path_factory.mktemp("scored"), 300)


def test_best_is_the_very_weights_that_scored_highest_even_across_a_resume(scored, tmp_path):
    run, evaluated = scored
    assert values(run.metrics(), "eval/return") == [1, 5, 2]
    assert values(run.metrics(), "eval/is_success") == [1, 1, 1]
    assert not torch.equal(evaluated[1], evaluated[2])
    assert_identical([flat(run.policy("best")), flat(run.policy())], evaluated[1:])
    assert not torch.equal(evaluated[2], live_weights(run.path))  # They are the average.
    copy = shutil.copytree(run.path, tmp_path / "run")
    assert_identical(flat(fit_scoring([4.0], copy, 390)[0].policy("best")), evaluated[1])
    _, later = fit_scoring([6.0, 0.0], copy, 590)
    assert_identical(flat(dreamer.load_policy(copy, checkpoint="best")), later[0])
    assert len(list(copy.glob("best/*"))) == 1


def test_the_commands_take_the_best_checkpoint(scored, monkeypatch):
    run, evaluated = scored
    played = run_main(evaluate, f"run_dir={run.path}", "checkpoint=best", "video=false")
    assert json.loads(played)["frames"] == values(run.metrics(), "eval/frames")[1]

    def stop(controller, *_):
        assert_identical(torch.cat(controller.acting_tensors()), evaluated[1])
        raise StopIteration

    monkeypatch.setattr(export, "export_onnx", stop)
    with pytest.raises(StopIteration):
        run_main(export, f"run_dir={run.path}", "checkpoint=best")
    with pytest.raises(DreamerError, match="Did you mean 'best'"):
        run.policy("bets")


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ((), 12),
        (("env.kwargs.bonus=1",), 18),
        (("env.wrappers=[]", "env.kwargs.length=4"), 10),
        (("env.wrappers=[own_envs:Doubled,own_envs:plus_one]",), 15),
    ],
)
def test_evaluating_under_changes_leaves_the_run_as_it_was(scored, changes, expected):
    path, before = scored[0].path, files_in(scored[0].path)
    result = json.loads(run_main(evaluate, f"run_dir={path}", "video=false", *changes))
    assert (result["return_mean"], result["is_success"]) == (expected, 1)
    assert result["at.step"] == 3 + ("env.kwargs.length=4" in changes)
    assert files_in(path) == before


def test_a_change_of_the_actions_is_refused(scored):
    with pytest.raises(DreamerError, match="Keep its action space"):
        run_main(evaluate, f"run_dir={scored[0].path}", "env.wrappers=own_envs:two_choices")


def test_init_from_gives_a_new_run_the_weights_and_nothing_else(scored, tmp_path):
    source = scored[0].path
    settings = SMALL | {"init_from": source, "frames": 40, "seed": 5, "model.ensemble.members": 2}
    settings["model.image.network"] = "patch"  # Of no account without images.
    run = dreamer.fit("toy_envs:Counter-v0", tmp_path, settings=settings)
    tensors, theirs = load_newest(tmp_path).tensors(), load_newest(source).tensors()
    fresh = weights_of(tensors).keys() - theirs.keys()
    assert fresh and all("ensemble" in key for key in fresh)
    networks = {key: x.clone() for key, x in theirs.items() if key.startswith("agent.")}
    RewardScale(*networks["agent.world.reward_scale"]).batches.zero_()  # It is another task.
    for name in ("batches", "baseline", "actor_gradient_norm"):
        networks[f"agent.{name}"].zero_()
    assert_identical({key: tensors[key] for key in networks}, networks)
    assert_identical(flat(run.policy()), live_weights(source))
    assert (tensors["optimiser.model.steps"], run.metrics()[-1]["updates"]) == (0, 0)
    assert run.metrics()[-1]["frames"] < 100
    with pytest.raises(DreamerError, match="no best checkpoint"):
        run.policy("best")
    gone = {"frames": 150, "init_from": tmp_path / "gone"}  # A resume has its own weights.
    assert dreamer.fit("toy_envs:Counter-v0", tmp_path, settings=gone).metrics()[-1]["updates"]


@pytest.fixture(scope="module")
def counter(tmp_path_factory):
    path = tmp_path_factory.mktemp("counter")
    return dreamer.fit("toy_envs:Counter-v0", path, settings=SMALL | {"frames": 150}).path


def started_from(source, run_dir, changes):
    """The tensors before any update."""
    settings = SMALL | {"init_from": source, "frames": 40} | changes
    dreamer.fit("toy_envs:Counter-v0", run_dir, settings=settings)
    return load_newest(run_dir).tensors()


@pytest.mark.parametrize("changes", [{}, {"env.wrappers": ["own_envs:Doubled"]}])
def test_init_from_searches_anew_only_on_another_task(counter, tmp_path, changes):
    def counts(tensors):
        return [tensors["agent.batches"], RewardScale(*tensors["agent.world.reward_scale"]).batches]

    theirs = counts(load_newest(counter).tensors())
    assert all(theirs)
    assert counts(started_from(counter, tmp_path, changes)) == ([0, 0] if changes else theirs)


def test_a_term_at_another_width_starts_afresh(counter, tmp_path):
    tensors = started_from(counter, tmp_path, {"model.ensemble.width": 7})
    theirs = load_newest(counter).tensors()
    assert theirs["agent.terms.ensemble.mean_disagreement"] > 0
    assert tensors["agent.terms.ensemble.mean_disagreement"] == 0
    kept = {key: tensor for key, tensor in theirs.items() if key.startswith("agent.terms.magn")}
    assert kept
    assert_identical({key: tensors[key] for key in kept}, kept)


def test_no_action_is_held_from_the_first_step_once_that_is_set(counter, tmp_path):
    key, none = "agent.actor.held_share", {"learner.held_share": 0, "train_ratio": 0}
    assert load_newest(counter).tensors()[key] > 0
    assert started_from(counter, tmp_path / "new", none)[key] == 0
    resumed = shutil.copytree(counter, tmp_path / "resumed")
    dreamer.fit("toy_envs:Counter-v0", resumed, settings=none | {"frames": 200})
    assert load_newest(resumed).tensors()[key] == 0


@pytest.mark.parametrize(
    ("env", "changes", "message"),
    [
        ("toy_envs:Match-v0", {}, r"observation of 3.*Match-v0 needs.*observation of 1"),
        (Reporting, {"model.rssm.width": 8}, "Add model.rssm.width=16"),
        (Reporting, {"recipe": "v1"}, "Add recipe=fast"),
        (Reporting, {"init_from": "nowhere"}, "init_from nowhere does not exist"),
    ],
)
def test_weights_that_cannot_fit_are_refused(scored, tmp_path, env, changes, message):
    settings = SMALL | {"init_from": scored[0].path} | changes
    with pytest.raises(DreamerError, match=message):
        dreamer.fit(env, tmp_path / "run", settings=settings)
    assert not list(tmp_path.iterdir())
