"""Hydra's multirun, with a fresh process and directory for each run."""

import itertools
import os
import re
import subprocess
import sys
from collections.abc import Sequence

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException

from dreamer.cli.composition import TEXT_KEYS, split_override
from dreamer.cli.training import load_config
from dreamer.errors import DreamerError
from dreamer.signals import STOPS, handle_signals, signals_held

QUOTES = "\"'"


def expand(overrides: Sequence[str]) -> list[list[str]]:
    """The overrides of each run. A given `run_dir` becomes the parent of theirs."""
    choices = [_choices(override) for override in overrides]
    parent = dict(map(split_override, overrides)).get("run_dir")
    runs = []
    for run in itertools.product(*choices):
        swept = [override for override, among in zip(run, choices, strict=True) if len(among) > 1]
        name = re.sub(r"[^\w.=-]", "_", "_".join(swept))
        own = [] if parent is None else [f"run_dir={os.path.join(parent.strip(QUOTES), name)}"]
        runs.append([*run, *own])
    return runs


def run_sweep(overrides: Sequence[str], config_dirs: Sequence[str]) -> int:
    runs = expand(overrides)
    for run in runs:  # A mistake in the last should not wait for the first to finish.
        load_config(run, config_dirs)
    options = [f"--config-dir={directory}" for directory in config_dirs]
    failed, stops, process = [], [], None

    def pass_on(number: int, _: object) -> None:
        if number in STOPS:
            stops.append(number)
        if process:
            process.send_signal(number)

    handle_signals(pass_on)
    for number, run in enumerate(runs, 1):
        print(f"Run {number} of {len(runs)}: {' '.join(run)}", flush=True)
        with signals_held():
            process = subprocess.Popen([sys.executable, "-m", "dreamer.train", *options, *run])
        if stops:  # It came between two runs.
            process.send_signal(stops[0])
        if process.wait():
            failed.append(number)
        if stops:
            return 128 + stops[0]
    if failed:
        raise DreamerError(f"Runs {failed} of {len(runs)} failed; their errors are above.")
    return 0


def _choices(override: str) -> list[str]:
    key, _ = split_override(override)
    if key in TEXT_KEYS and key != "env.id":
        return [override]
    try:
        parsed = OverridesParser.create().parse_override(override)
    except HydraException as error:
        raise DreamerError(f"Cannot read '{override}': {str(error).splitlines()[0]}") from None
    if not parsed.is_sweep_override():
        return [override]
    return [f"{key}={value}" for value in parsed.sweep_string_iterator()]
