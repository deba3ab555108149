"""The update and the acting step through the CPU kernels, and the building of those."""

import os
import subprocess
import sys
from unittest import mock

import pytest
import torch
from support import (
    CATEGORY,
    CHOICE,
    MIXED_SPACES,
    RECIPES,
    ROOT,
    STATE_SPACES,
    TORQUES,
    VECTOR,
    assert_identical,
    assert_learns_like,
    awaken,
    make_learner,
    random_batch,
    snapshot,
)
from torch import nn

from dreamer.collection.acting import Acting
from dreamer.errors import DreamerError
from dreamer.kernels.compilation import resolve_mode
from dreamer.kernels.execution import Fused
from dreamer.kernels.fusion import build
from dreamer.kernels.fusion.assembly import Assembly
from dreamer.spaces import Spaces

CPU = torch.device("cpu")
WITH_CHOICES = Spaces((VECTOR, CATEGORY), (TORQUES, CHOICE))


def twins(*overrides, threads=2, change=lambda agent: None, **options):
    fused, plain = (awaken(make_learner(*overrides, **options)) for _ in range(2))
    change(fused.agent)
    change(plain.agent)
    fused.execute_with(Fused(threads))
    return fused, plain


def counting_kernel_calls():
    return mock.patch.object(Assembly, "run", autospec=True, side_effect=Assembly.run)


@pytest.mark.parametrize("spaces", [WITH_CHOICES, MIXED_SPACES])
@pytest.mark.parametrize("recipe", RECIPES)
def test_the_fused_update_equals_the_plain_one(recipe, spaces):
    assert_learns_like(*twins(f"recipe={recipe}", spaces=spaces))


@pytest.mark.parametrize("spaces", [STATE_SPACES, WITH_CHOICES])
def test_the_default_update_is_fourteen_programs(spaces):
    """Six are the critic's losses and means. All but three run both forward and back."""
    learner, _ = twins(spaces=spaces)
    with counting_kernel_calls() as run:
        learner.update(random_batch(learner), learner.noise(0))
    assert run.call_count == 25


def test_a_users_module_runs_in_torch_beside_the_fused_ones():
    class Restless(nn.Module):
        """Different at each call, which no trace could follow."""

        def __init__(self):
            super().__init__()
            self.calls = []

        def forward(self, x):
            self.calls.append(None)
            return x * (1 + 0.1 * len(self.calls))

    learner, plain = twins(change=lambda agent: agent.world.rssm.posterior[0].append(Restless()))
    with counting_kernel_calls() as run:
        assert_learns_like(learner, plain)
    assert run.call_count > 10


@pytest.mark.parametrize("key", ["vector", "reward", "action", "h"])
def test_an_update_that_is_not_finite_is_skipped(key):
    learner, _ = twins()
    batch, before = random_batch(learner), snapshot(learner)
    batch[key][1] = torch.nan
    assert learner.update(batch, learner.noise(0)).skips_in_a_row == 1
    assert_identical(snapshot(learner), before | {"skips": torch.tensor(1)})


def test_threads_do_not_change_a_bit():
    states = []
    for _ in range(3):
        learner, _ = twins("learner.batch_size=70", threads=4)
        for update in range(5):
            learner.update(random_batch(learner, update), learner.noise(update))
        states.append(snapshot(learner))
    assert_identical(states[1:], states[:-1])


@pytest.mark.parametrize("spaces", [WITH_CHOICES, MIXED_SPACES])
@pytest.mark.parametrize("recipe", RECIPES)
def test_fused_acting_follows_the_weights(recipe, spaces):
    learner = make_learner(f"recipe={recipe}", spaces=spaces)
    fused, plain = (Acting(learner.agent, 4, 0, fused) for fused in (True, False))
    batch = random_batch(learner)
    for step in range(4):
        awaken(learner)
        observation = {f.kind: batch[f.kind][:, step] for f in spaces.observations}
        arguments = (observation, batch["is_first"][:, step], "explore")
        with counting_kernel_calls() as run:
            torch.testing.assert_close(fused(*arguments), plain(*arguments), rtol=0, atol=1e-4)
        torch.testing.assert_close(fused.belief, plain.belief, rtol=0, atol=1e-4)
        assert run.call_count == 1 or spaces is MIXED_SPACES


def test_runs_that_start_together_share_one_build_and_another_cpu_gets_its_own(
    tmp_path, monkeypatch
):
    # The same command on any CPU, as on a cluster whose nodes share a home folder.
    compiler = tmp_path / "my compiler"
    compiler.write_text(f'#!/bin/sh\necho "$@" >>"{tmp_path}/calls"\nexec c++ "$@" -O0 $FEATURES\n')
    compiler.chmod(0o755)
    monkeypatch.setenv("CXX", f"'{compiler}'")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    command = [sys.executable, "-c", f"import {build.__name__} as b; b.kernels().lanes()"]
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    processes = [subprocess.Popen(command, env=environment) for _ in range(3)]
    assert [process.wait() for process in processes] == [0, 0, 0]
    first = build.built_library()
    assert (tmp_path / "calls").read_text().count("-shared") == 1
    monkeypatch.setenv("FEATURES", "-D__ANOTHER_INSTRUCTION_SET__")
    assert build.built_library() != first


@pytest.fixture
def builds(tmp_path, monkeypatch):
    """Counts them. The launcher takes a compiler first, as ccache does, and builds only once."""
    launcher = tmp_path / "launcher"
    launcher.write_text(
        f'''#!/bin/bash
        [ "$1" = c++ ] || exit 1
        [[ "$*" = *-shared* ]] || exec "$@"
        echo >>"{tmp_path}/builds"
        [ -e "{tmp_path}/built" ] || "${{@:1:$#-1}}" "{tmp_path}/built"
        cp "{tmp_path}/built" "${{@: -1}}"
        '''
    )
    launcher.chmod(0o755)
    monkeypatch.setenv("CXX", f"{launcher} c++ -O0")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return lambda: len((tmp_path / "builds").read_text())


def test_a_cached_library_that_is_damaged_or_not_our_own_is_built_again(builds, tmp_path):
    path = build.built_library()
    whole = path.read_bytes()
    faults = [
        lambda: os.truncate(path, len(whole) // 2),
        lambda: os.truncate(path, 0),
        lambda: path.write_bytes(whole[:5000] + bytes([whole[5000] ^ 1]) + whole[5001:]),
        lambda: path.chmod(0o777),
        lambda: (path.unlink(), path.symlink_to(tmp_path / "built")),
        *[lambda: os.chown(path, 12345, -1)] * (os.geteuid() == 0),
    ]
    for count, fault in enumerate(faults, 2):
        fault()
        assert (build.built_library(), builds(), path.read_bytes()) == (path, count, whole)
    assert build.kernels.__wrapped__().lanes() >= 4
    assert builds() == count


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("CXX", "/no/compiler", "no C++ compiler"),
        ("CXX", "c++ -Dscratch=1", "error"),
        ("CXX", "'c++", "quotation"),
        ("XDG_CACHE_HOME", os.devnull, "Not a directory"),
    ],
)
def test_a_failed_build_is_one_line(name, value, cause, monkeypatch, caplog, tmp_path):
    monkeypatch.setattr(build, "kernels", build.kernels.__wrapped__)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv(name, value)
    assert resolve_mode("auto", CPU) == "false"
    (line,) = caplog.text.splitlines()
    assert cause in line
    with pytest.raises(DreamerError, match="compile=auto"):
        resolve_mode("true", CPU)
