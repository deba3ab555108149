"""A setting that never arrives is a silent fault, so each is changed in a whole, tiny run."""

import dataclasses
import functools
import time
import typing

import pytest
import torch
from logs import play, save
from support import small_config, toy, values

from dreamer.errors import DreamerError
from dreamer.runs.checkpoints import load_newest
from dreamer.runs.metrics import read_metrics
from dreamer.settings.config import Config
from dreamer.settings.declaration import leaf_types
from dreamer.settings.rules import check_rules
from dreamer.settings.schema import parse
from dreamer.system.signals import StopSignal
from dreamer.training import launch

SECTIONS = ("model", "learner", "replay", "prefill", "train_ratio", "data")
# These say where or whether a run goes on, and not what it learns.
NEUTRAL = {"learner.cuda_graph", "learner.max_skips", "replay.storage", "data.same_rewards"}
# These say how a file is read, and tests/data has a file for each.
READING = ("data.columns.", "data.observed", "data.unit_actions")
# Where no other value follows from the type, or a near one would take long to tell.
OTHER = {
    "model.encoders": {"place": "own_parts:awkward_encoder"},
    "learner.terms": {"own": {"factory": "own_parts:FeatureSize"}},
    "model.vector.history_limit": 0.1,
    "learner.held_below": 1e-6,
    "learner.kept_beyond": 0,
    "learner.real_steps": 1,
    "learner.held_updates": 1000,
    "learner.held_power": 0.01,
    "learner.rewards.fading_updates": 1,
    "learner.rewards.faint_share": 1,
    "learner.rewards.faint_spread": 100,
    "learner.free_nats": 100,
    "learner.entropy_target": 5,
    "learner.average_rate": 1,
    "learner.batch_size": 2,
    "prefill.steps": 24,
    "replay.capacity": 10,
    "data.share": 0.75,
}
# Collected and logged rows reach a batch by different ways.
ALSO_IN = {"replay.lone_reward": "logs"}

# Checks and notes, which would take half the time of so short a run.
SPARED = ("training.plan.check_room", "runs.directory.RunDirectory.write_config")
SPARED += ("training.loop.fingerprint", "collection.stepper.fingerprint")

# Three rollouts with an update or two after each, in which most limits already bind.
TINY = (
    *("collector=inline", "compile=false", "threads=1", "collector.envs=1", "frames=24"),
    *("prefill.steps=8", "train_ratio=2.5", "learner.length=4", "learner.horizon=2"),
    *("eval.episodes=1", "eval.max_steps=3", "model.actor.longest_hold=2"),
    *("learner.held_share=1", "learner.held_updates=1", "learner.rewards.rate=0.5"),
    *("learner.moments_rate=0.9", "learner.vector_limit=2", "learner.free_nats=0.01"),
    *("learner.optimiser.clip=1", "learner.foresight_min=2"),
    *("learner.optimiser.actor_spike=0.5", "learner.replay_regret=0.01"),
)
# Each setting is tried in one after the other, until it makes a difference.
CONTEXTS = {
    "vectors": (*toy("Mixed", glitch=True), "learner.log_alpha_min=-0.001"),
    "images": (
        *toy("Mixed", image=True, choices=True),
        *("env.image_size=16", "model.actor.mask_logit=0", "learner.foresight_max=3"),
    ),
    "other parts": (
        *toy("Mixed", image=True),
        *("env.image_size=64", "model.image.objective=agreement", "model.rssm.classes=3"),
        *("model.rssm.latent=categorical", "learner.discount=0.9", "learner.entropy_target=5"),
        *("learner.log_alpha_max=0.001", "learner.weights.replay_value=0"),
        *("learner.rewards.disagreement=0", "model.outcomes_from=state"),
    ),
    "other limits": (
        *(*toy("Mixed"), "learner.foresight=0.01", "learner.held_below=1e-6"),
        *("learner.rewards.task=1e4", "model.reward.init_scale=1"),  # For a wide range of returns.
        "model.critic.tail=2",
    ),
    "logs": (*toy("Mixed"), "data.path=logs", "data.updates=2", "data.clone_updates=30"),
    "faint": (
        *("env=gym", "env.factory=benchmarks.known_answers:Kite", "learner.rewards.rate=1"),
        *("learner.rewards.faint_share=0.1", "learner.rewards.faint_spread=0.01"),
    ),
    "goals": ("env=gym", "env.factory=goal_envs:Walk", "env.instances=many", "frames=64"),
}


def others(key, kind, value):
    """Every other choice, or one other number."""
    if key in OTHER:
        return [OTHER[key]]
    if typing.get_origin(kind) is typing.Literal:
        return [choice for choice in typing.get_args(kind) if choice != value]
    if kind is bool:
        return [not value]
    if kind is int:
        return [(value or 0) + 1]
    if kind is float:
        return [0.75 * value if value else 0.5]
    if kind is str:
        return [value and f"other {value}"]
    assert typing.get_origin(kind) is list, f"give {key} a row in OTHER"
    return [[2 * item for item in value]]


def changed(config, key):
    """The configs with another value of `key` that the rules allow."""
    *sections, name = key.split(".")
    tree = dataclasses.asdict(config)
    section = functools.reduce(dict.get, sections, tree)
    for other in others(key, leaf_types(Config)[key], value := section[name]):
        section[name] = other
        try:
            check_rules(new := parse(Config, tree))
        except DreamerError:
            continue
        if other != value:
            yield new


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("settings")
    for name, seed in (("logs", 0), ("other logs", 5)):
        episodes = [play("toy_envs:Mixed-v0", seed + n, glitch=n == 0) for n in range(2)]
        for episode in episodes:
            seen = [row.item() for row in episode.pop("observations")]
            episode |= {f"observations.{k}": [row[k] for row in seen] for k in seen[0]}
        save(folder / name, episodes)
    return folder


@pytest.fixture(scope="module")
def outcome(folder):
    """What a run has learnt, and what it then scores. No buffer counts: one may hold a setting."""
    known = {}

    def outcome(config):
        if (name := repr(config)) not in known:
            run_dir = folder / str(len(known))
            config = dataclasses.replace(config, run_dir=str(run_dir))
            launch.train(config, StopSignal(), time.monotonic())
            tensors = load_newest(run_dir).tensors()
            assert tensors["skips"] == 0 < tensors["optimiser.model.steps"]
            # In a fixed order, as sorting alone would leave that of 0 and -0 to chance.
            weights = [tensors[key].flatten() for key in sorted(tensors) if key.endswith(".weight")]
            score = values(read_metrics(run_dir), "eval/return")[-1]
            known[name] = torch.cat(weights).sort().values.numpy().tobytes(), score
        return known[name]

    return outcome


@pytest.mark.parametrize(
    "key",
    [k for k in leaf_types(Config) if k.split(".")[0] in SECTIONS and not k.startswith(READING)],
)
def test_changing_a_setting_changes_the_run(key, outcome, folder, probing_here, monkeypatch):
    monkeypatch.chdir(folder)
    for name in SPARED:
        monkeypatch.setattr(f"dreamer.{name}", lambda *_: None)

    def matters_in(context):
        config = small_config(*TINY, *CONTEXTS[context])
        configs = list(changed(config, key))
        return configs and len({*map(outcome, [config, *configs])}) > len(configs)

    if key in NEUTRAL:  # Which also shows that the same run always has the same outcome.
        assert not matters_in("logs")
    else:
        assert any(map(matters_in, ["logs"] if key.startswith("data.") else CONTEXTS))
        assert key not in ALSO_IN or matters_in(ALSO_IN[key])
