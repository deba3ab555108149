import importlib
import json
import runpy
import time
from concurrent.futures import ThreadPoolExecutor

from support import ROOT, SMALL_RUN, latest, python


def test_the_benchmarks_copy_of_the_recipes_is_current():
    current = runpy.run_path(str(ROOT / "benchmarks/write_recipes.py"))["resolved_recipes"]()
    assert json.loads((ROOT / "benchmarks/recipes.json").read_text()) == current


def test_scores_makes_a_table_and_a_plot_and_skips_finished_runs(tmp_path):
    """With no episode ended: one takes 200 frames, and each of four environments gets 100."""
    arguments = [
        ROOT / "benchmarks/scores.py",
        "--tasks=Pendulum-v1",
        "--seeds=4",
        "--frames=400",
        f"--out={tmp_path}",
    ]
    first, second = (
        python(*arguments, *SMALL_RUN, "collector=inline", "eval.episodes=1") for _ in range(2)
    )
    assert (first.returncode, second.returncode) == (0, 0)
    assert "episode/return" not in (tmp_path / "Pendulum-v1-4/metrics.jsonl").read_text()
    assert first.stdout.partition("\n")[2] == second.stdout
    score = latest(tmp_path / "Pendulum-v1-4", "eval/return")
    assert f"| Pendulum-v1 | 400 | {score:.0f} (1) |\n| Mean |  | {score:.0f} |" in second.stdout
    assert (tmp_path / "curves.png").exists()


def test_two_logged_benchmarks_in_one_folder_do_each_piece_of_work_once(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    logged, work = importlib.import_module("logged"), []

    def slowly(*what):
        work.append(what[0])
        time.sleep(0.3)  # For the other to catch up.

    monkeypatch.setattr(logged, "run", slowly)
    monkeypatch.setattr(logged, "logged_values", lambda *_: [7])

    def benchmark(_):
        logged.prepare_data(logged.Row("data", slowly, ""), tmp_path / "data/hopper")
        return logged.measure("hopper", "logged", 1, tmp_path, [])

    with ThreadPoolExecutor() as pool:
        assert list(pool.map(benchmark, range(2))) == [7, 7]
    assert work == ["data", "train"]


def test_the_idle_share_counts_gaps_between_overlapping_gpu_work(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    spans = [("kernel", 10, 5), ("gpu_memcpy", 11, 1), ("cpu_op", 0, 50), ("kernel", 18, 2)]
    events = [{"cat": kind, "ts": start, "dur": length} for kind, start, length in spans]
    (trace := tmp_path / "trace.json").write_text(json.dumps({"traceEvents": events}))
    assert runpy.run_path(str(ROOT / "benchmarks/gpu.py"))["idle_share"](trace) == 0.3
