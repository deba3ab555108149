"""What `dreamer.check` says of logs."""

import sys

import numpy as np
import pytest
from logs import OFFLINE, PENDULUM, play, read, save, tanks

from dreamer import check


def test_it_says_what_was_understood(tmp_path, monkeypatch, capsys):
    episodes = [
        {"obs.level": np.arange(n + 1.0) - 0.5, "actions.gear": 2 + np.arange(n) % 3}
        | {"actions.push": np.linspace([1, -3], [2, 5], n), "rewards": np.full(n, 2)}
        | {"terminations": np.arange(n) == 49}
        for n in (30, 50)
    ]
    monkeypatch.setattr(sys, "argv", ["check", f"data.path={save(tmp_path, episodes)}"])
    check.main()
    assert capsys.readouterr().out.splitlines()[-5:] == [
        "logged      2 episodes of 30 to 50 steps, 80 in all; 1 terminated",
        "returns     60 to 100, mean 80",
        "range       level logged in [-0.5, 49.5]",
        "range       gear logged in [2, 4]",
        "range       push logged in [1, 2] [-3, 5]",
    ]


@pytest.mark.parametrize(("shift", "words"), [(0, None), (1, "step later"), (-1, "step earlier")])
@pytest.mark.parametrize("task", ["tanks", "Pendulum-v1", "CartPole-v1"])
def test_it_warns_of_actions_one_step_off(tmp_path, caplog, task, shift, words):
    episodes = tanks() if task == "tanks" else [play(task, seed) for seed in range(5)]
    save(tmp_path, [e | {"actions": np.roll(e["actions"], shift, 0)} for e in episodes])
    read(tmp_path, *(PENDULUM if task == "Pendulum-v1" else OFFLINE))
    assert words in caplog.text if words else not caplog.text


def test_a_controller_that_answers_noise_is_not_taken_for_a_shift(tmp_path, caplog):
    levels = [0.0]
    for noise in np.random.default_rng(0).normal(size=500):
        levels.append(levels[-1] + 0.1 * -2 * levels[-1] + noise)
    seen = np.array(levels)[:, None]
    episode = {"obs": seen, "actions": -2 * seen[:-1], "rewards": -(seen[1:, 0] ** 2)}
    read(save(tmp_path, [episode | {"terminations": np.zeros(500)}]), *OFFLINE)
    assert not caplog.text
