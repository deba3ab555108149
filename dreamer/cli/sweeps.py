"""Hydra's multirun, with a fresh process and directory for each run."""

import fcntl
import hashlib
import itertools
import logging
import os
import re
import signal
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.types import IntervalSweep, Override
from omegaconf import DictConfig, OmegaConf

from dreamer.cli.jobs import run_job
from dreamer.errors import DreamerError, user_path
from dreamer.runs.directory import LOCK
from dreamer.runs.metrics import read_metrics
from dreamer.settings.composition import Composer, explained
from dreamer.settings.overrides import parse_override, spell_value, split_override, typed_overrides
from dreamer.system.signals import SAVES, handle_signals
from dreamer.training.run_settings import settle

LONGEST_NAME = 200


def run_sweep(composer: Composer, composed: DictConfig) -> int:
    hydra, typed = composed.hydra, composer.overrides
    with explained():
        folder = Path(hydra.sweep.dir).absolute()
        planned = [f"{key}={value}" for key, value in (hydra.sweeper.get("params") or {}).items()]
        for each in planned:
            composer.spell(each)
    overrides = {split_override(each)[0]: parse_override(each) for each in planned + typed}
    fixed = [key for key, override in overrides.items() if not override.is_sweep_override()]
    fixed += hydra.job.config.override_dirname.exclude_keys
    added = [f"hydra.job.config.override_dirname.exclude_keys={fixed}"]
    if not composed.run_dir:  # Its name may hold the time.
        added.append(f"hydra.sweep.dir={spell_value('run_dir', str(folder), str)}")
    if "direction" in hydra.sweeper:  # Optuna's, which would minimise the return.
        added.append("hydra.sweeper.direction=maximize")
    _check_runs(composer, added, list(overrides.values()), _is_grid(hydra))

    handle_signals(lambda number, _: sys.exit(128 + number))
    for number in SAVES:  # They are for the trainers.
        signal.signal(number, signal.SIG_IGN)
    try:
        with explained():
            composer.hydra.multirun(composer.name, _job, [*added, *typed])
    except (SystemExit, KeyboardInterrupt):
        if hydra.runtime.choices["hydra/launcher"] == "joblib":  # It does not wait for the saves.
            _await_trainers(folder)
        raise
    return 0


def _job(composed: DictConfig) -> float | None:
    """Returns the last evaluation's return, which is a sweeper's objective."""
    path = HydraConfig.get().runtime.output_dir
    if run_job(settle(composed, path)):
        raise DreamerError(f"The run in {path} failed or was stopped; its output says why.")
    rows = reversed(read_metrics(Path(path)))
    return next((row["eval/return"] for row in rows if "eval/return" in row), None)


def _is_grid(hydra: DictConfig) -> bool:
    return bool(hydra.runtime.choices["hydra/sweeper"] == "basic")


def _check_runs(
    composer: Composer, added: list[str], overrides: list[Override], grid: bool
) -> None:
    """A mistake in the last run should not wait for the first to finish."""
    runs = itertools.product(*(_choices(override, grid) for override in overrides))
    logging.disable(logging.WARNING)  # Each run speaks for itself.
    try:
        for number, run in enumerate(runs if grid else [next(runs)]):
            composed = composer.compose([*added, *run])
            composed.hydra.job.id = composed.hydra.job.num = number
            with explained():
                path = os.path.join(composed.hydra.sweep.dir, composed.hydra.sweep.subdir)
            if not settle(composed, path).eval.episodes and not grid:
                raise DreamerError(
                    "The sweeper's objective is the evaluation return; set eval.episodes above 0."
                )
    finally:
        logging.disable(logging.NOTSET)


def _choices(override: Override, grid: bool) -> list[str]:
    key, sweep = override.get_key_element(), override.value()
    if not override.is_sweep_override():
        return [str(override.input_line)]
    if not isinstance(sweep, IntervalSweep):
        if choices := [f"{key}={value}" for value in override.sweep_string_iterator()]:
            return choices
        raise DreamerError(f"{override.input_line} lists no values.")
    if grid:
        raise DreamerError(
            f"{override.input_line} has no end of values. List them, as in {key}=0,1 or "
            f"{key}=range(0,5), or sample them with hydra/sweeper=optuna."
        )
    return [f"{key}={sweep.end}"]


def _await_trainers(folder: Path) -> None:
    for path in folder.rglob(LOCK):
        with path.open() as lock, suppress(OSError):
            fcntl.flock(lock, fcntl.LOCK_SH)


def _sweep_dir(run_dir: str | None, otherwise: str) -> str:
    return str(user_path(run_dir)) if run_dir else otherwise


def _job_name(*, _root_: Any) -> str:
    """The swept overrides, so that the same command finds the same runs and resumes them."""
    hydra = _root_.hydra
    fixed = hydra.job.config.override_dirname.exclude_keys
    typed = typed_overrides(hydra)
    parts = [each.lstrip("+") for each in typed if split_override(each)[0] not in fixed]
    if not _is_grid(hydra):  # A sampler may draw the same values twice.
        parts.insert(0, str(hydra.job.num))
    name = re.sub(r"[^\w.=-]", "_", "_".join(parts))
    if len(name) > LONGEST_NAME:
        return f"{name[:LONGEST_NAME]}_{hashlib.sha256(name.encode()).hexdigest()[:8]}"
    return name


for _resolver in (_sweep_dir, _job_name):
    OmegaConf.register_new_resolver(_resolver.__name__[1:], _resolver, replace=True)
