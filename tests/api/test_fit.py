import functools
import json
import os
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import gymnasium as gym
import numpy as np
import pytest
import torch
from hydra.core.hydra_config import HydraConfig
from jupyter_client.manager import KernelManager
from own_envs import Reporting
from support import PATIENCE, SMALL, assert_identical, child_environment, python, run_main, values

import dreamer
from dreamer import evaluate
from dreamer.api.naming import env_settings
from dreamer.api.passing import as_settings
from dreamer.envs.opening import make_environment
from dreamer.runs.checkpoints import load_newest
from dreamer.settings.imports import imported
from dreamer.system import signals
from dreamer.training.run_settings import config_from_values

SCRIPT = """
import gc, logging, os, random, signal, sys, threading
import gymnasium as gym, numpy as np, psutil, torch
import dreamer

print("The script starts.")
PAY = 3.0

class Paying(gym.Env):
    observation_space, action_space = gym.spaces.Box(-1, 1, (1,)), gym.spaces.Discrete(2)
    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), {}
    def step(self, action):
        return np.zeros(1, np.float32), PAY, True, False, {}

def process():
    root = logging.getLogger()
    return {
        "random": (random.getstate(), str(np.random.get_state()), torch.get_rng_state().tolist()),
        "threads": (torch.get_num_threads(), threading.enumerate()),
        "torch": (torch.is_grad_enabled(), torch.get_default_dtype()),
        "variables": dict(os.environ),
        "signals": [signal.getsignal(number) for number in signal.valid_signals()],
        "mask": signal.pthread_sigmask(signal.SIG_BLOCK, []),
        "alarm": signal.getitimer(signal.ITIMER_REAL)[0] > 0,
        "logging": [(each.level, each.propagate, list(each.handlers))
                    for each in (root, logging.getLogger("dreamer"))],
        "rest": (sys.stdout, sys.stderr, list(sys.argv), os.getcwd(), gc.get_freeze_count()),
        "children": psutil.Process().children(),
    }

torch.set_num_threads(3)
torch.set_grad_enabled(False)
torch.set_default_dtype(torch.float64)
signal.signal(signal.SIGTERM, lambda *_: None)
signal.alarm(10_000)
before = process()
more = {"collector": "process", "eval.episodes": 2}
run = dreamer.fit(Paying, "first", settings=SETTINGS | more)
assert run.metrics()[-1]["eval/return"] == 3 and run.metrics()[-1]["updates"] > 0
assert run.policy()([0.0]) in (0, 1)
assert dreamer.fit("cartpole", "second", settings=SETTINGS).metrics()[-1]["updates"] > 0
after = process()
assert not [name for name in before if before[name] != after[name]], (before, after)
Paying.step.__globals__ is globals() or sys.exit("the class was overwritten")
"""


def fit(env, run_dir, on_metrics=None, **settings):
    settings = {key.replace("__", "."): value for key, value in settings.items()}
    return dreamer.fit(env, run_dir, settings=SMALL | settings, on_metrics=on_metrics)


def test_a_script_without_a_main_guard_fits_twice_and_finds_its_process_unchanged(tmp_path):
    (tmp_path / "script.py").write_text(f"SETTINGS = {SMALL}\n{SCRIPT}")
    result = python("script.py", "--its-own-option", cwd=tmp_path)
    assert result.returncode == 0, result.stderr[-3000:]
    assert result.stdout.count("The script starts.") == 1
    (tmp_path / "script.py").unlink()  # The run holds the class.
    played = run_main(evaluate, f"run_dir={tmp_path / 'first'}", "video=false")
    assert json.loads(played)["return_mean"] == 3


def test_a_notebook_fits_a_closure_and_its_stop_button_saves(tmp_path, monkeypatch):
    monkeypatch.setenv("JUPYTER_PATH", str(tmp_path))
    manager = KernelManager(ip="127.0.0.1", connection_file=str(tmp_path / "kernel.json"))
    manager.kernel_spec.argv[0] = sys.executable
    own = {"IPYTHONDIR": str(tmp_path / "ipython")}
    manager.start_kernel(cwd=str(tmp_path), env=child_environment(own))
    client, shown = manager.client(), []

    def cell(code):
        def watch(message):
            shown.append(text := message["content"].get("text", ""))
            if "learning" in text:
                manager.interrupt_kernel()

        reply = client.execute_interactive(code, timeout=PATIENCE, output_hook=watch)["content"]
        return reply.get("ename"), reply.get("evalue")

    try:
        client.start_channels()
        client.wait_for_ready(PATIENCE)
        first = f"""
import dreamer, toy_envs
length, settings, rows = 3, {SMALL | {"collector": "process"}}, []
def note(row):
    if row["updates"] and not (rows and rows[-1]["updates"]):
        print("learning", flush=True)
    rows.append(row)
make = lambda: toy_envs.Counter(length)
dreamer.fit(make, "run", settings=settings | {{"frames": 1e6}}, on_metrics=note)
"""
        assert cell(first)[0] == "KeyboardInterrupt"
        saved = load_newest(tmp_path / "run").content["counters"]
        assert saved["updates"] > 0
        second = f"""
assert rows[-1]["frames"] <= {saved["frames"]}
more = {{"frames": {saved["frames"] + 100}, "collector": "inline"}}
run = dreamer.fit(make, "run", settings=more)
assert run.metrics()[: len(rows)] == rows
"""
        assert cell(second) == (None, None)
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    assert "lambda from state" in "".join(shown)
    assert set(values(dreamer.Run(tmp_path / "run").metrics(), "episode/return")) == {6}


def test_on_metrics_gets_every_row_and_can_stop_the_run_from_any_thread(tmp_path, caplog):
    rows, runs = [], []

    def note(row):
        rows.append(row)
        return np.float64(row["frames"]) > 150 if row["frames"] > 100 else "not True"

    arguments = {"frames": 1e5, "log__info": ["at.step", "typo"]}
    thread = threading.Thread(
        target=lambda: runs.append(fit(Reporting, tmp_path, note, **arguments))
    )
    thread.start()
    thread.join(PATIENCE)
    assert rows == runs[0].metrics()
    assert 150 < rows[-1]["frames"] == load_newest(tmp_path).content["counters"]["frames"] < 200
    assert {*values(rows, "episode/at.step"), *values(rows, "episode/is_success")} == {4, 1}
    assert caplog.text.count("log.info names typo") == 1


@pytest.mark.parametrize("ending", [ZeroDivisionError, signal.SIGTERM])
def test_an_error_or_a_signal_saves_and_is_then_the_callers(ending, tmp_path):
    saved_at = []

    def end(row):
        if "replay/rows" in row and row["updates"]:  # From within a report, which may fail.
            os.kill(os.getpid(), ending) if ending == signal.SIGTERM else 1 / 0

    def handler(*_):
        saved_at.append(load_newest(tmp_path).content["counters"])
        raise ZeroDivisionError

    previous = signal.signal(signal.SIGTERM, handler)
    try:
        with pytest.raises(ZeroDivisionError):
            fit(Reporting, tmp_path, end, frames=1e5)
    finally:
        assert signal.signal(signal.SIGTERM, previous) is handler
    counters = load_newest(tmp_path).content["counters"]
    assert counters["updates"] > 0
    assert saved_at == [counters] * (ending == signal.SIGTERM)


def test_a_second_interrupt_does_not_wait(monkeypatch):
    monkeypatch.setattr(signals, "ECHO_SECONDS", -1)
    previous, reached = signal.signal(signal.SIGINT, signal.default_int_handler), []
    try:
        with pytest.raises(KeyboardInterrupt), signals.StopSignal().deferring():
            for count in (1, 2):
                signal.raise_signal(signal.SIGINT)
                reached.append(count)
    finally:
        signal.signal(signal.SIGINT, previous)
    assert reached == [1]


@pytest.mark.parametrize(
    ("name", "task"),
    [
        ("Walker", "dmc walker-walk 2"),
        ("walker-run", "dmc walker-run 2"),
        ("dog-stand", "dmc dog-stand 2"),
        ("atari-breakout", "atari atari-breakout 4"),
        ("CartPole-v1", "gym CartPole-v1 1"),
        ("toy_envs:Zoo-v0", "gym Zoo-v0 1"),
    ],
)
def test_names_of_environments(name, task):
    env = config_from_values(env_settings(name)).env
    assert f"{env.suite} {env.name} {env.action_repeat}" == task
    assert env.id in (None, name)


def test_an_id_that_only_the_caller_has_registered_needs_no_registry(monkeypatch):
    spec = gym.envs.registration.EnvSpec("Mine-v0", lambda: Reporting(9), max_episode_steps=2)
    with monkeypatch.context() as patch:
        patch.setitem(gym.registry, "Mine-v0", spec)
        config = config_from_values(as_settings(env_settings("Mine-v0")))
    env = make_environment(config.env, 0)
    env.reset()
    assert [env.step(np.float32([0])).is_last for _ in range(2)] == [False, True]


def test_settings_are_pythons_values_and_leave_hydra_alone(tmp_path, monkeypatch):
    monkeypatch.setattr(HydraConfig.instance(), "cfg", "the caller's")
    given = {
        **{"recipe": "V3", "size": "12m", "frames": 1e4, "seed": np.int64(3), "compile": False},
        **{"learner": {"horizon": 4}, "collector": {"envs": 2}, "device": torch.device("cpu")},
        "env.kwargs": {"file": tmp_path, "word": "None, 'or' [1]", "sizes": (1, 2)},
        "env.wrappers": [lambda env: 1, lambda env: 2, gym.wrappers.ClipAction],
    }
    config = config_from_values(as_settings(given))
    assert (config.model.rssm.recurrent, config.frames, config.seed) == (2048, 10_000, 3)
    assert (config.learner.horizon, config.learner.length, config.collector.envs) == (4, 64, 2)
    assert config.env.kwargs == {"file": str(tmp_path), "word": "None, 'or' [1]", "sizes": (1, 2)}
    assert [imported(wrapper)(None) for wrapper in config.env.wrappers[:2]] == [1, 2]
    assert config.env.wrappers[2] == "gymnasium.wrappers.transform_action:ClipAction"
    assert HydraConfig.instance().cfg == "the caller's"


def test_a_passed_class_is_a_copy_that_keeps_the_values_it_was_passed_with():
    width = 1

    class Sized:
        def width(self):
            return width

    stored = as_settings({"env.factory": Sized})["env.factory"]
    width = 2
    assert (imported(stored)().width(), Sized().width()) == (1, 2)


@pytest.mark.parametrize(
    ("env", "settings", "message"),
    [
        ("wlaker", {}, "Did you mean 'walker'"),
        ("Nothing-v0", {}, "Nothing-v0 cannot be made"),
        (Reporting(), {}, "pass lambda"),
        (functools.partial(Reporting, threading.Lock()), {}, "cannot be sent to another process"),
        (lambda: sys.exit(3), {}, "it exited"),
        ("walker", {"frame": 1}, "Did you mean 'frames'"),
        ("walker", {"learner": {"horizn": 1}}, "Did you mean 'learner.horizon'"),
        ("walker", {"frames": -1}, "frames must be at least"),
        ("walker", {"env": "cheetah"}, "sets env already"),
        ("walker", {"env.kwargs.x": object()}, "must be a number, text"),
        ("walker", {"learner.terms.x": Reporting}, "takes no code"),
        ("walker", {"model.encoders.x": torch.nn.Identity()}, "a function that makes the object"),
    ],
)
def test_mistakes_raise_and_write_nothing(env, settings, message, tmp_path):
    with pytest.raises(dreamer.DreamerError, match=message):
        dreamer.fit(env, tmp_path / "run", settings={"compile": False} | settings)
    assert not list(tmp_path.iterdir())


def test_every_public_name_imports():
    assert all(hasattr(dreamer, name) for name in dreamer.__all__)


@pytest.mark.usefixtures("probing_here")
def test_fits_in_two_threads_give_what_each_gives_alone(tmp_path):
    def weights(name, seed):
        settings = SMALL | {"frames": 128, "seed": seed, "compile": False, "env.instances": "many"}
        run = dreamer.fit("toy_envs:Counter-v0", tmp_path / f"{name}{seed}", settings=settings)
        return load_newest(run.path).tensors()

    with ThreadPoolExecutor(2) as pool:
        together = list(pool.map(weights, ["together"] * 2, [1, 2]))
    assert_identical(together, [weights("alone", 1), weights("alone", 2)])
