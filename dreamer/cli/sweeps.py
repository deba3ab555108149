"""Hydra's multirun, with a fresh process and directory for each run."""

import itertools
import os
import re
import signal
import subprocess
import sys
from collections.abc import Sequence

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException

from dreamer.cli.composition import TEXT_KEYS, split_override
from dreamer.cli.training import load_config
from dreamer.errors import DreamerError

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
    failed = []
    for number, run in enumerate(runs, 1):
        print(f"Run {number} of {len(runs)}: {' '.join(run)}", flush=True)
        status, signalled = _run([sys.executable, "-m", "dreamer.train", *options, *run])
        if signalled:
            return 128 + signalled
        if status:
            failed.append(number)
    if failed:
        raise DreamerError(f"Runs {failed} of {len(runs)} failed; their errors are above.")
    return 0


def _run(command: list[str]) -> tuple[int, int]:
    """The exit status, and the signal that was passed on, if any."""
    # In its own group, or it would get a Ctrl-C twice and exit without saving.
    process, received = subprocess.Popen(command, process_group=0), [0]

    def pass_on(number: int, _: object) -> None:
        received.append(number)
        process.send_signal(number)

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, pass_on)
    return process.wait(), received[-1]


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
