import functools
import logging
import shutil

import pytest
import torch
from support import MIXED_SPACES, awaken, make_learner, random_batch
from torch._dynamo.testing import CompileCounterWithBackend

from dreamer.errors import DreamerError
from dreamer.learning import compilation
from dreamer.profiling import Timers, span


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch._dynamo.reset()


def assert_learns_like(compiled, eager):
    with torch.compiler.set_stance("fail_on_recompile"):
        for update in range(3):
            batch, noise = random_batch(eager, update), eager.noise(update)
            compiled.load_state_dict(eager.state_dict())
            actual, expected = compiled.update(batch, noise), eager.update(batch, noise)
            torch.testing.assert_close(actual.latents, expected.latents, rtol=1e-3, atol=1e-4)
            torch.testing.assert_close(actual.metrics, expected.metrics, rtol=1e-3, atol=1e-4)
            for name, optimiser in eager.optimisers.items():
                difference = compiled.optimisers[name].gradient - optimiser.gradient
                assert difference.norm() < 1e-3 * optimiser.gradient.norm()


@pytest.mark.parametrize(
    ("recipe", "rollout", "stages"),
    [
        ("fast", "loop", 5),
        ("v1", "loop", 5),
        ("v3", "loop", 6),
        ("fast", "scan", 5),
        ("fast", "unroll", 1),
    ],
)
def test_each_stage_is_one_graph_that_is_traced_once(recipe, rollout, stages):
    eager, compiled = (
        awaken(make_learner(f"recipe={recipe}", f"learner.rollout={rollout}", spaces=MIXED_SPACES))
        for _ in range(2)
    )
    counter = CompileCounterWithBackend("aot_eager")
    compiled.use_compiler(
        functools.partial(torch.compile, backend=counter, fullgraph=True, dynamic=False)
    )
    compiled.rehearse()
    assert counter.frame_count == stages
    assert_learns_like(compiled, eager)


@pytest.mark.skipif(not shutil.which("g++"), reason="needs a C++ compiler")
def test_the_really_compiled_update_equals_the_eager_one():
    eager, compiled = awaken(make_learner()), make_learner()
    compilation.CompileSchedule(compiled, "true", repeatable=False).advance(1)
    assert compiled.compiled
    assert_learns_like(compiled, eager)


def test_timers_and_ranges_vanish_when_compiled():
    timers = Timers()

    def timed(x):
        with timers("outer"), span("inner"):
            return x + 1

    with torch.profiler.profile() as profile:
        assert torch.compile(timed, fullgraph=True, backend="eager")(torch.ones(1)) == 2
    assert not timers.take()
    assert "inner" not in {event.key for event in profile.key_averages()}
    with torch.profiler.profile() as profile:
        timed(torch.ones(1))
    assert timers.take()["outer"] > 0
    assert {"inner", "outer"} <= {event.key for event in profile.key_averages()}


def test_auto_compiles_only_long_runs_and_survives_a_broken_compiler(monkeypatch, caplog):
    caplog.set_level(logging.INFO)
    learner = make_learner()
    short = compilation.CompileSchedule(learner, "auto", repeatable=False)
    for _ in range(compilation.TIMED_UPDATES):
        short.advance(100)
    assert short.settled
    assert "ends sooner" in caplog.text

    def broken(graph, inputs):
        raise RuntimeError("no Python.h")

    real = torch.compile
    monkeypatch.setattr(torch, "compile", lambda function, **_: real(function, backend=broken))
    compilation.CompileSchedule(learner, "auto", repeatable=True).advance(1e6)
    assert "Compiling the update" in caplog.text
    assert "no Python.h" in caplog.text
    assert not learner.compiled
    assert learner.update(random_batch(learner), learner.noise(0)).skips_in_a_row == 0
    with pytest.raises(DreamerError, match="compile=false"):
        compilation.CompileSchedule(learner, "true", repeatable=True).advance(1)
