import gc
import logging
from contextlib import contextmanager

import pytest
import torch
from support import (
    MIXED_SPACES,
    assert_identical,
    assert_learns_like,
    awaken,
    make_learner,
    random_batch,
    snapshot,
)
from torch._dynamo.testing import CompileCounter, CompileCounterWithBackend
from torch.autograd.graph import get_gradient_edge

from dreamer.errors import DreamerError
from dreamer.kernels import compilation
from dreamer.kernels.capture import captured_update
from dreamer.kernels.execution import Compiled
from dreamer.system.profiling import Timers, span


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch._dynamo.reset()


@contextmanager
def no_old_autograd_nodes_at_a_capture(learner):
    """A node keeps the stream that it was made on, and a capture on another one then raises."""
    nodes = [get_gradient_edge(parameter).node for parameter in learner.parameters]
    for index in range(len(nodes)):
        nodes[index].metadata["old"] = True
    survivors = []

    def record(function, ranks):
        survivors.append(
            sum("old" in get_gradient_edge(p).node.metadata for p in learner.parameters)
        )
        return [], function()

    gc.disable()  # Or the outcome would depend on when it last ran.
    try:
        yield
        nodes.clear()
        captured_update(learner, random_batch(learner), learner.noise(0), record)
    finally:
        gc.enable()
    assert survivors == [0]


@pytest.mark.parametrize(("recipe", "graphs"), [("fast", 15), ("v1", 11), ("v3", 12)])
def test_each_stage_is_one_graph_that_is_traced_once(recipe, graphs):
    eager, compiled = (
        awaken(make_learner(f"recipe={recipe}", spaces=MIXED_SPACES)) for _ in range(2)
    )
    counter = CompileCounterWithBackend("aot_eager")
    with no_old_autograd_nodes_at_a_capture(compiled):
        compilation.compile_learner(compiled, counter)
    assert counter.frame_count == graphs
    assert_identical(snapshot(compiled), snapshot(eager))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_learns_like(compiled, eager)


def test_one_process_compiles_for_any_number_of_learners():
    def double(x):
        return 2 * x

    counter, apply = CompileCounter(), torch.tensor(True)
    with torch._dynamo.config.patch(recompile_limit=1, accumulated_recompile_limit=2):
        for width in (2, 3, 4):
            learner = make_learner(f"model.actor.width={8 * width}")
            execution = Compiled(learner.placement, counter)
            assert execution.stage(double)(torch.ones(width)).tolist() == [2] * width
            execution.optimiser_step(learner.optimisers["actor"], torch.float32)(apply)
    assert counter.frame_count == 6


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
    monkeypatch.setattr(compilation, "uses_kernels", lambda device: False)  # As on a GPU.
    compilation.CompileSchedule(learner, "auto").advance(100)
    assert not caplog.text

    def broken(graph, inputs):
        raise RuntimeError("no Python.h")

    real = torch.compile
    monkeypatch.setattr(torch, "compile", lambda function, **_: real(function, backend=broken))
    compilation.CompileSchedule(learner, "auto").advance(1e6)
    assert "Compiling the update" in caplog.text
    assert "no Python.h" in caplog.text
    assert not learner.compiled
    assert learner.update(random_batch(learner), learner.noise(0)).skips_in_a_row == 0
    with pytest.raises(DreamerError, match="compile=false"):
        compilation.CompileSchedule(learner, "true").advance(1)
