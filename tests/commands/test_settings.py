import copy
import dataclasses
import json
import logging
import re
import sys

import pytest
import yaml
from support import assert_refused, command, python, train_here

from dreamer import train
from dreamer.cli.command import make_parser
from dreamer.envs.opening import make_environment
from dreamer.errors import DreamerError
from dreamer.runs.directory import choose_path
from dreamer.settings.composition import CONFIGS, Composer
from dreamer.settings.config import Config
from dreamer.settings.declaration import leaf_types
from dreamer.settings.schema import parse
from dreamer.settings.stored import stored_yaml
from dreamer.settings.upgrade import upgrade
from dreamer.system.devices import choose_device
from dreamer.training.run_settings import load_config, settle


@pytest.mark.parametrize("typed", ["1e6", "1_000_000", "1000000.0", "1E6"])
def test_numbers_as_people_type_them(typed):
    frames = load_config([f"frames={typed}"]).frames
    assert (frames, type(frames)) == (10**6, int)


def test_values_are_taken_as_meant():
    typed = {"file": "~/a.xml", "name": "café", "limit": "None", "word": "'None'", "mass": "1.500"}
    config = load_config(
        [
            *(f"env.kwargs.{key}={value}" for key, value in typed.items()),
            "wandb.mode=off",
            "train_ratio=1.500",
            "learner.context=none",
        ]
    )
    assert config.env.kwargs == typed | {"limit": None, "word": "None", "mass": 1.5}
    assert (config.wandb.mode, config.train_ratio) == ("disabled", 1.5)


def test_names_ignore_case_and_paths_are_taken_literally(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    config = load_config(
        [
            "env=Walker",
            "env.task=Run",
            "recipe=V3",
            "size=12M",
            "compile=False",
            "run_dir=~/it's my run (2), é=1",
        ]
    )
    assert (config.env.name, config.model.rssm.recurrent, config.compile) == (
        "walker-run",
        2048,
        "false",
    )
    assert choose_path(config) == tmp_path / "it's my run (2), é=1"


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("frame=3", "Unknown key 'frame'. Did you mean 'frames'"),
        ("+typo=1", "Unknown key 'typo'"),
        ("++collector.worker=1", "Did you mean 'collector.workers'"),
        ("env=wlaker", "Did you mean 'walker'"),
        ("env.obs=pixel", "Did you mean 'pixels'"),
        ("recipe=v3 size=13m", "size cannot be '13m'"),
        ("recipe=v1 size=12m", "recipe=v1 has one size only"),
        ("recipe=v1 size=1m", "recipe=v1 has one size only"),
        ("size=200m", "size cannot be '200m' with recipe=fast"),
        ("frames=0", "frames must be at least 1"),
        ("frames=1.5", "frames must be a whole number"),
        ("frames=100k", "frames must be a finite number"),
        ("frames=(", "frames"),
        ("train_ratio=nan", "train_ratio must be a finite number"),
        ("learner.discount=2", "learner.discount must be at most 1"),
        ("learner=3", "learner"),
        ("learner.horizon=true", "learner.horizon must be a finite number"),
        ("collector.workers=5000", "collector.workers must be at most 4,096"),
        ("model.actor.min_std=0", "must be above 0"),
        ("replay.online=maybe", "replay.online must be true or false"),
        ("learner.rollout=loop", "no longer a setting; drop it"),
        ("seed=0,1", "Add -m"),
        ("seed=range(3)", "Add -m"),
        ("frames=200.000", "ambiguous. Write 200_000"),
        ("env.kwargs.sizes=[1,", "Cannot read"),
        ("horizon=5", "Did you mean 'learner.horizon'"),
        ("env.kwargs.tariff={'7':1}", "Cannot read"),
        ("learner={'horizn':5}", "Did you mean 'learner.horizon'"),
        ("+experiment=mine", "--config-dir"),
        ("hydra/launcher=jobilb", "Did you mean 'joblib'"),
        ("hydra.sweep.dri=x", "hydra.sweep.dri"),
        ("hydra.searchpath=[file:///no/such/folder]", "/no/such/folder is not available"),
        ("walker", "write key=value"),
        ("env=gym", "env.id is missing"),
        ("env.id=CartPole-v1", "add env=gym"),
        ("collector.workers=99", "exceeds collector.envs"),
        ("replay.capacity=10", "replay.capacity must be at least"),
        ("collector.address=auto", "add collector=ray"),
    ],
)
def test_mistakes_get_one_line_that_names_the_key(overrides, message):
    with pytest.raises(DreamerError, match=message) as caught:
        load_config(overrides.split())
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize("write", [repr, json.dumps])
def test_a_sweeps_nested_parameters(write):
    kwargs = {"name": "it's 7, \\", "a b": [{"x": None}], "on": True, "digits": "007"}
    nested = {
        "learner": {"horizon": 5, "vector_limit": None, "optimiser": {"model_lr": 1e-05}},
        "collector": {"envs": 2},
        "env": {"factory": "my:Env", "kwargs": kwargs},
        "wandb": {"name": "a, b", "tags": ["x"]},
    }
    config = load_config([f"{key}={write(value)}" for key, value in nested.items()])
    learner = config.learner
    assert (learner.horizon, learner.vector_limit, learner.optimiser.model_lr) == (5, None, 1e-5)
    assert (config.collector.envs, config.env.suite, config.env.kwargs) == (2, "gym", kwargs)
    assert (config.wandb.name, config.wandb.tags) == ("a, b", ["x"])


def test_a_section_typed_on_a_resume_leaves_its_other_keys(tmp_path):
    (tmp_path / "run.json").touch()
    (tmp_path / "config.yaml").write_text(stored_yaml(load_config(["learner.discount=0.5"])))
    learner = load_config([f"run_dir={tmp_path}", "learner={horizon: 5}"]).learner
    assert (learner.horizon, learner.discount) == (5, 0.5)


def test_devices():
    with pytest.raises(DreamerError, match="Did you mean 'cuda'"):
        choose_device("cdua")
    with pytest.raises(DreamerError, match="device=cuda:99 needs"):
        choose_device("cuda:99")


def test_help_and_refusals_do_not_wait_for_torch():
    result = python("-c", "import sys, dreamer.train; print('torch' in sys.modules)")
    assert result.stdout == "False\n"


def test_the_command_refuses_without_a_traceback_or_a_directory(tmp_path):
    assert_refused(command("train", "+typo=1", cwd=tmp_path), "typo")
    assert_refused(
        command("train", "replay.capacity=1e12", "frames=1e13", cwd=tmp_path), "replay.storage=disk"
    )
    with pytest.raises(DreamerError, match="of disk"):
        train_here(tmp_path / "run", "replay.capacity=1e12", "frames=1e13", "replay.storage=disk")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("header", ["", "# @package _global_\r\n"])
def test_a_users_directory_adds_environments_and_recipes(tmp_path, encoding, header):
    files = {
        "env/pole.yml": "suite: gym\r\nid: CartPole-v1  # é\r\naction_repeat: 1\r\n",
        "recipe/mine.YAML": f"{header}defaults: [fast, _self_]\r\n"
        "threads: None\r\ntrain_ratio: 7\r\nlearner: {horizon: 5}\r\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_bytes(text.encode(encoding))
    config = load_config(["env=pole", "recipe=mine"], [str(tmp_path)])
    assert (
        config.env.id,
        config.env.action_repeat,
        config.train_ratio,
        config.learner.horizon,
    ) == ("CartPole-v1", 1, 7, 5)
    (tmp_path / "env/pole.yaml").write_text("suite: gym\nidd: CartPole-v1\n")
    with pytest.raises(DreamerError, match=r"Unknown key 'env\.idd'"):
        load_config(["env=pole"], [str(tmp_path)])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"# caf\xe9\nseed: 1", "Save it as UTF-8"),
        (b"frames: 200.000", "ambiguous"),
        (b"seed: 1\nseed: 2", "duplicate key"),
        (b"seed = 1", "key: value"),
    ],
)
def test_a_file_that_cannot_be_read_is_named(tmp_path, content, message):
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment/mine.yaml").write_bytes(content)
    with pytest.raises(DreamerError, match=f"mine.yaml.*{message}"):
        load_config(["experiment=mine"], [str(tmp_path)])


EXPERIMENT = """# @package _global_
defaults: [{override /env: cheetah}, {override /recipe: v3}, {override /collector: inline}]
seed: 5
wandb: {mode: off}
"""


@pytest.mark.parametrize(
    "words",
    [
        "--config-dir=DIR experiment=run",
        "+experiment=run hydra.searchpath=[file://DIR]",
        "--config-path DIR --config-name mine",
    ],
)
def test_an_experiment_sets_several_groups(words, tmp_path, monkeypatch, capsys):
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment/run.yaml").write_text(EXPERIMENT)
    (tmp_path / "mine.yaml").write_text("defaults: [train, {override experiment: run}, _self_]")
    words = [word.replace("DIR", str(tmp_path)) for word in words.split()]
    # A wandb agent writes settings in this way.
    more = ["--frames=7", "--env.exclude=['a', 'b']", "hydra.run.dir=/some/where"]
    monkeypatch.setattr(sys, "argv", ["train", *words, *more, "--cfg", "job"])
    monkeypatch.setattr(logging, "disable", lambda _: None)
    assert train.main() == 0
    config = parse(Config, yaml.safe_load(capsys.readouterr().out))
    assert (config.env.domain, config.recipe, config.collector.kind) == ("cheetah", "v3", "inline")
    assert (config.seed, config.frames, config.env.exclude) == (5, 7, ["a", "b"])
    assert (config.wandb.mode, config.run_dir) == ("disabled", "/some/where")


def test_every_shipped_environment_loads():
    names = {path.stem for path in CONFIGS.glob("env/*.yaml")} - {
        "dmc",
        "gym",
        "atari",
        "minatar",
        "crafter",
        "metaworld",
        "none",
    }
    assert all(
        make_environment(load_config([f"env={name}"]).env, 0).spaces.action_size for name in names
    )


def test_v3_presets_follow_the_observation_type():
    state, pixels = (load_config(["recipe=v3", f"env.obs={obs}"]) for obs in ("state", "pixels"))
    assert (state.size, state.train_ratio, pixels.size, pixels.train_ratio) == (
        "1m",
        1024,
        "200m",
        256,
    )
    assert (pixels.model.rssm.recurrent, pixels.model.rssm.width, pixels.model.rssm.classes) == (
        8192,
        1024,
        64,
    )
    assert not pixels.env.cheap_rendering


def test_help_explains_every_key():
    lines = re.findall(
        r"^([\w.]+)=(.+?)  +\S", make_parser("train", None, Config).epilog, re.MULTILINE
    )
    shown = dict(lines)
    assert set(shown) == set(leaf_types(Config))
    model = load_config().model  # The two heads share a declaration, but not their defaults.
    units = [float(shown[f"model.{head}.unit"]) for head in ("reward", "critic")]
    assert units == [model.reward.unit, model.critic.unit] != [model.reward.unit] * 2


def test_what_a_users_file_lacks_has_todays_default(tmp_path):
    (tmp_path / "recipe").mkdir()
    (tmp_path / "recipe/mine.yaml").write_text("learner: {horizon: 5}")
    (tmp_path / "alone.yaml").write_text("env: {domain: walker, task: walk}")
    default = load_config(["size=12m", "learner.horizon=5"])
    assert load_config(["size=12m", "recipe=mine"], [str(tmp_path)]) == default
    alone = Composer(Config, "alone", ["size=12m", "learner.horizon=5"], [str(tmp_path)])
    assert settle(alone.compose_one()) == default


@pytest.mark.parametrize("size", ["null", "1M", "12m", "50m"])
def test_bonuses_last_as_many_steps_at_every_size(size):
    config = load_config([f"size={size}"])
    steps_per_update = config.learner.batch_size * config.learner.length / config.train_ratio
    assert config.learner.rewards.fading_updates * steps_per_update == 120_000


def test_stored_settings_follow_what_was_added_and_removed():
    today = dataclasses.asdict(load_config())
    stored = copy.deepcopy(today)
    stored["learner"] |= {"rollout": "scan"}
    del stored["learner"]["weights"]["reward"]
    today["learner"]["weights"]["reward"] = 0
    assert upgrade({"config": stored})["config"] == today
    del today["learner"]["horizon"]  # With no row, it must not take today's default.
    with pytest.raises(DreamerError, match=r"learner\.horizon is missing"):
        parse(Config, upgrade({"config": today})["config"])
