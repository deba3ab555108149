import signal

import pytest
import yaml
from support import PATIENCE, SMALL_RUN, alive, command, latest, toy, training, wait_for

from dreamer.cli import sweeps
from dreamer.errors import DreamerError
from dreamer.runs.checkpoints import load_newest
from dreamer.settings.composition import Composer
from dreamer.settings.config import Config

INLINE = (*toy("Counter"), "collector=inline")
EXPERIMENT = """
defaults: [{override /hydra/sweeper: optuna}, {override /hydra/launcher: joblib}]
hydra:
  mode: MULTIRUN
  sweeper:
    n_trials: 2
    n_jobs: 2
    sampler: {seed: 0}
    params: {env.kwargs.length: "int(interval(2, 30))", learner.entropy: "interval(0, 1)"}
env: {kwargs: {length: 1}}
"""


@pytest.fixture
def sweep(monkeypatch, tmp_path, tmp_path_factory):
    """Runs a sweep with no trainers, and returns the settings that each would get."""
    monkeypatch.chdir(tmp_path)
    folder = tmp_path_factory.mktemp("configs")
    (folder / "experiment").mkdir()
    (folder / "experiment/typo.yaml").write_text("hydra: {sweeper: {params: {sead: '0,1'}}}")
    monkeypatch.setattr(signal, "signal", lambda *_: signal.SIG_DFL)
    monkeypatch.setattr(sweeps, "handle_signals", lambda _: None)
    monkeypatch.setattr(sweeps, "read_metrics", lambda _: [])

    def run(*overrides):
        monkeypatch.setattr(sweeps, "run_job", lambda c: run.configs.append(c) or c.seed == 13)
        composer = Composer(
            Config, "train", [*overrides, "hydra/hydra_logging=none"], [str(folder)]
        )
        sweeps.run_sweep(composer, composer.compose())
        return run.configs

    run.configs = []
    return run


def test_each_run_has_a_folder_named_after_what_is_swept(sweep, tmp_path):
    configs = sweep("seed=0,1", "frames=9", "env=Cheetah,hopper", "run_dir=my runs")
    assert [(c.run_dir, c.seed, c.env.domain, c.frames) for c in configs] == [
        (f"{tmp_path}/my runs/seed={seed}_env={env}", seed, env, 9)
        for seed in (0, 1)
        for env in ("cheetah", "hopper")
    ]


def test_a_failed_run_is_named_and_does_not_stop_the_others(sweep):
    with pytest.raises(DreamerError, match=r"runs/sweep-.*/seed=13 failed"):
        sweep("seed=13,14")
    assert [config.seed for config in sweep.configs] == [13, 14]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("seed=interval(0,1)", "hydra/sweeper=optuna"),
        ("seed=0,-1", "seed must be at least 0"),
        ("frames=100.000,200.000", "ambiguous"),
        ("experiment=typo", "Did you mean 'seed'"),
        ("hydra/sweeper=optuna seed=0,1 eval.episodes=0", "eval.episodes above 0"),
    ],
)
def test_a_mistake_in_any_run_is_refused_before_the_first(sweep, overrides, message, tmp_path):
    with pytest.raises(DreamerError, match=message):
        sweep(*overrides.split())
    assert not sweep.configs
    assert not list(tmp_path.iterdir())


def test_optuna_maximises_the_evaluation_return_of_runs_that_joblib_starts(tmp_path):
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment/tune.yaml").write_text(EXPERIMENT)
    settings = (*SMALL_RUN, *INLINE, "frames=100", "eval.episodes=1", "run_dir=runs")
    result = command("train", "--config-dir=.", "+experiment=tune", *settings, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    returns = {
        load_newest(run).config.env.kwargs["length"]: latest(run, "eval/return")
        for run in tmp_path.glob("runs/[01]_*")
    }
    best = yaml.safe_load((tmp_path / "runs/optimization_results.yaml").read_text())
    assert len(returns) == 2
    assert best["best_params"]["env.kwargs.length"] == max(returns)  # Longer episodes earn more.
    assert best["best_value"] == max(returns.values())


def test_a_job_that_submitit_requeues_resumes_and_saves_when_its_launcher_is_killed(tmp_path):
    launcher = ("-m", "hydra/launcher=submitit_local", "seed=choice(3)", "frames=1e6")
    run_dir = tmp_path / "runs/seed=3"
    with training(tmp_path / "runs", *INLINE, *launcher) as process:
        wait_for(lambda: latest(run_dir, "frames") or process.poll() is not None, PATIENCE)
        (controller,) = process.children()
        (job,) = controller.children()
        frames = latest(run_dir, "frames")
        job.send_signal(signal.SIGUSR2)  # As Slurm does before the time limit.
        wait_for(lambda: not alive(job))
        saved = load_newest(run_dir).content["counters"]["frames"]
        assert saved >= frames > 0
        frames = wait_for(lambda: (now := latest(run_dir, "frames")) > saved and now)
        (output,) = tmp_path.glob("runs/.submitit/*/*.out")
        assert f"Resuming at {saved:,} frames" in output.read_text()
        controller.children()[0].kill()
        wait_for(lambda: output.read_text().count("Stopped. Resume") == 2)
        assert load_newest(run_dir).content["counters"]["frames"] >= frames
