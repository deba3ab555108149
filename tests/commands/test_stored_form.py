"""What a run stores of its settings, and what a stored run may make its reader do."""

import dataclasses
import json
import math
import pickle
from pathlib import Path
from unittest import mock

import pytest
import yaml
from support import resume, run_main, train_here

import dreamer
from dreamer import evaluate
from dreamer.data.loading import open_source
from dreamer.errors import DreamerError
from dreamer.runs.checkpoints import Checkpoints, load_for_use, load_newest
from dreamer.settings.stored import changes, from_stored, stored_form, stored_yaml
from dreamer.settings.trust import admit_code, note_trust
from dreamer.training.run_settings import config_from_values, load_config
from dreamer.training.warm_start import find_source

SECRET = "hunter2"
KEY = "env.kwargs.key=${oc.env:MY_SECRET}"


@pytest.fixture(autouse=True)
def user(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.setenv("MY_SECRET", SECRET)
    monkeypatch.setenv("MY_PIN", "987654")


def begun(config, run_dir, checkpoint=False):
    """As much of a run as resuming reads its settings from."""
    (run_dir / "checkpoints/00000001").mkdir(parents=True)
    (run_dir / "run.json").touch()
    (run_dir / "config.yaml").write_text(stored_yaml(config))
    if checkpoint:
        (run_dir / "checkpoints/00000001/manifest.json").touch()
    return f"run_dir={run_dir}"


def through_json(config):
    return json.loads(json.dumps(stored_form(config), allow_nan=False))


def played(run_dir, *overrides):
    last = run_main(evaluate, f"run_dir={run_dir}", "episodes=1", "video=false", *overrides)
    return json.loads(last)["return_mean"]


@pytest.fixture
def billed(tmp_path, probing_here):
    """A run in which an episode returns 1 + 2 + 3 + 4, and four times the tariff."""
    own = ("env.factory=own_envs:Billed", KEY, "env.kwargs.tariff={7:10000}", "env.instances=many")
    train_here(run := tmp_path / "run", *own, "collector=inline", "frames=40", "eval.episodes=1")
    return run


def test_a_run_holds_no_secret_and_is_evaluated_as_it_was_trained(billed, tmp_path, monkeypatch):
    assert played(billed) == played(billed, "checkpoint=best") == 40_010
    assert played(billed, "env.wrappers=[own_envs:Doubled]") == 80_020
    monkeypatch.setenv("MY_SECRET", SECRET + "-rotated")
    rows = resume(billed, "frames=80")
    assert {row["episode/return"] for row in rows if "episode/return" in row} == {40_010}
    assert not (billed / "superseded").exists()
    for file in filter(Path.is_file, tmp_path.rglob("*")):
        assert SECRET.encode() not in file.read_bytes(), file

    monkeypatch.delenv("MY_SECRET")
    with pytest.raises(DreamerError, match="MY_SECRET is not set"):
        played(billed)
    assert dreamer.load_policy(billed)([0, 0, 0]).shape == (1,)
    monkeypatch.setenv("LOGS", str(billed))
    offline = ("frames=0", "data.path=${oc.env:LOGS}")
    train_here(tmp_path / "offline", *offline, "data.updates=1")
    assert resume(tmp_path / "offline", "data.updates=2")[-1]["updates"] == 2


def test_a_manifest_means_what_its_maker_could_be_trusted_with(billed):
    def rewrite(section, **changed):
        config = saved.content["config"]
        config = config | {section: config[section] | changed}
        Checkpoints(billed).write(saved.content | {"config": config}, saved.tensors())

    saved = load_newest(billed)
    rewrite("env", kwargs=saved.content["config"]["env"]["kwargs"] | {"tariff": {"7": 10000}})
    assert played(billed) == 40_010  # As earlier versions wrote the key.
    rewrite("env", factory={"!text": ["theirs:Plant"]}, kwargs={})
    with pytest.raises(DreamerError, match=r"env\.factory must be text"):
        played(billed)
    rewrite("model", encoders={"!mapping": [["observation", "theirs:Encoder"]]})
    with pytest.raises(DreamerError, match=r"model\.encoders.* must be text"):
        load_for_use(billed, "latest", trust=False).config  # noqa: B018


def test_kwargs_come_back_exactly(tmp_path):
    kwargs = {
        "tariff": {7: 10000, "7": 1, 0.5: 2, False: 3, None: 4, (1, 2): 5},
        "plain": {7: [{True: 1}]},
        "shape": (1, [2, (3,)], ()),
        "limits": [math.inf, -math.inf, math.nan, 1.0, 10**30],
        "words": ["None", "1e3", "007", "no", "é\xa0", "", b"\x00"],
        "lookalike": {"!tuple": [1]},
    }
    config = config_from_values({"env.kwargs": kwargs})
    resumed = load_config([begun(config, tmp_path / "run")])
    for each in (config, from_stored(through_json(config)), resumed):
        assert repr(each.env.kwargs) == repr(kwargs)
    assert set(changes(from_stored(through_json(config)), resumed)) == {"run_dir"}


def test_every_way_to_a_variable_is_stored_as_a_reference(tmp_path, monkeypatch):
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment/mine.yaml").write_text(r"""
seed: ${oc.env:NO_SUCH_SEED,3}
wandb: {notes: "key ${env.kwargs.key}", tags: [a, "${oc.env:MY_SECRET}"]}
env:
  kwargs:
    deep: {7: [{url: "https://${env.kwargs.key}@host/${env.task}"}]}
    copy: ${.deep}
    pin: ${oc.decode:${oc.env:MY_PIN}}
    same_pin: ${.pin}
    fallback: ${oc.env:NO_SUCH_KEY,${.key}}
    made: "${oc.create:{a: ${oc.env:MY_SECRET}}}"
    typed: ${hydra:job.override_dirname}
    text: \${oc.env:HOME}
""")

    def expected(secret):
        deep = {7: [{"url": f"https://{secret}@host/walk"}]}
        plain = {"pin": 987654, "same_pin": 987654, "text": "${oc.env:HOME}", "typed": mock.ANY}
        others = {"key": secret, "fallback": secret, "made": {"a": secret}}
        return {"deep": deep, "copy": deep} | plain | others

    config = load_config(["experiment=mine", KEY], [str(tmp_path)])
    assert (config.env.kwargs, config.wandb.notes) == (expected(SECRET), f"key {SECRET}")
    config = pickle.loads(pickle.dumps(dataclasses.replace(config, threads=1)))
    for text in (stored_yaml(config), json.dumps(stored_form(config))):
        assert SECRET not in text and "987654" not in text
    shown = yaml.safe_load(stored_yaml(config))
    assert (shown["env"]["kwargs"]["key"], shown["seed"]) == ("${oc.env:MY_SECRET}", 3)

    note_trust(config)
    run = begun(config, tmp_path / "run")
    monkeypatch.setenv("MY_SECRET", "rotated")
    resumed = load_config([run])
    assert (resumed.env.kwargs, resumed.wandb.tags) == (expected("rotated"), ["a", "rotated"])
    assert set(changes(from_stored(through_json(config)), resumed)) == {"run_dir"}
    assert "rotated" not in str(changes(load_config(), resumed))

    monkeypatch.delenv("MY_SECRET")
    with pytest.raises(DreamerError, match="MY_SECRET is not set"):
        load_config([run])
    for_a_policy = admit_code(through_json(config), tmp_path, False, ("model",))
    assert stored_form(from_stored(for_a_policy)) == stored_form(config)


def test_one_variable_cannot_stand_for_all_of_kwargs(monkeypatch):
    monkeypatch.setenv("ARGUMENTS", "{a: 1}")
    with pytest.raises(DreamerError, match="Give each argument its own"):
        load_config(["env.kwargs=${oc.decode:${oc.env:ARGUMENTS}}"])


def test_a_run_that_stored_the_value_resumes_under_the_reference():
    assert not changes(load_config([f"env.kwargs.key={SECRET}"]), load_config([KEY]))


def test_a_strangers_run_reads_no_variable(tmp_path):
    note_trust(mine := config_from_values({"env.kwargs": {"key": ("${oc.env:MY_SECRET}",)}}))
    opened = from_stored(admit_code(through_json(mine), tmp_path, False))
    assert opened.env.kwargs == {"key": (SECRET,)}
    note_trust(load_config([KEY]))
    theirs = load_config([KEY, "env.kwargs.to=them", "wandb.notes=${oc.env:MY_SECRET}"])
    run = begun(theirs, tmp_path / "run")
    with pytest.raises(DreamerError, match=r"MY_SECRET.*trust=true"):
        from_stored(admit_code(through_json(theirs), tmp_path, False))
    with pytest.raises(DreamerError, match=r"MY_SECRET.*trust=true"):
        load_config([run])
    assert SECRET not in repr(load_config([run, "env.kwargs.key=none"]))
    assert load_config([run, "trust=true"]).env.kwargs["key"] == SECRET


def test_a_strangers_run_names_no_server_or_path(tmp_path, caplog):
    named = ["collector.address=127.0.0.1:1", "wandb.project=p", "wandb.entity=e", "data.path=d"]
    theirs = load_config(["collector=ray", "init_from=i", *named])
    run = begun(theirs, tmp_path / "run", checkpoint=True)

    def servers(*typed):
        note_trust(config := load_config([run, *typed]))
        return config.collector.address, config.wandb.project, config.wandb.entity

    assert servers() == servers() == (None, None, None)
    assert "wandb.project=p" in caplog.text
    with pytest.raises(DreamerError, match=r"init_from=i.*trust=true"):
        find_source(load_config([begun(theirs, tmp_path / "unsaved")]), None)
    with pytest.raises(DreamerError, match=r"data\.path=d.*trust=true"):
        open_source(load_config([run]))  # As when the run's own copy of the rows is damaged.
    assert servers("wandb.project=p") == servers() == (None, "p", None)
    assert servers("trust=true") == servers() == ("127.0.0.1:1", "p", "e")
    with pytest.raises(DreamerError, match="=d does not exist"):
        open_source(load_config([run]))
