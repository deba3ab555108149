"""Train an agent. Training into an existing run_dir resumes that run."""

import argparse
import logging
import threading
import time

import psutil
from hydra.types import RunMode

from dreamer.cli.command import make_parser, read_arguments, run_command
from dreamer.cli.jobs import serve_job
from dreamer.cli.sweeps import run_sweep
from dreamer.kernels.fusion.build import build_problem
from dreamer.settings.composition import Composer, explained
from dreamer.settings.config import Config
from dreamer.settings.stored import stored_yaml
from dreamer.system.processes import lasting_imports
from dreamer.system.reaper import end_descendants_at_exit
from dreamer.system.signals import Interrupted, StopSignal, stopped_status
from dreamer.system.streams import shield_output
from dreamer.training.run_settings import settle


def main() -> int:
    launched_at = time.monotonic() - sum(psutil.Process().cpu_times()[:2])  # Imports came first.
    arguments = read_arguments(_make_parser())
    if arguments.job:
        return serve_job(arguments.job, lambda config, stop: _train(config, stop, launched_at))
    composer = Composer(Config, arguments.config_name, arguments.overrides, arguments.config_dir)
    if arguments.cfg or arguments.info:
        return _show(composer, arguments.cfg, arguments.info)
    shield_output()
    composed = composer.compose()
    if arguments.multirun or composed.hydra.mode == RunMode.MULTIRUN:
        return run_sweep(composer, composed)
    composer.refuse_sweeps()
    stop = StopSignal()
    stop.install()
    return composer.run(composed, lambda job: _train(settle(job), stop, launched_at))


def _make_parser() -> argparse.ArgumentParser:
    parser = make_parser("train", __doc__, Config)
    add = parser.add_argument
    add("-m", "--multirun", action="store_true", help="one run for each of key=a,b,c")
    names = ("-cd", "--config-dir", "-cp", "--config-path")
    holds = "holds your own files, and env/, recipe/ or experiment/ folders"
    add(*names, action="append", default=[], metavar="DIR", help=holds)
    add("-cn", "--config-name", default="train", metavar="NAME", help="a file in place of train")
    add("-c", "--cfg", choices=["job", "hydra"], help="print the settings and exit")
    add("--resolve", action="store_true", help=argparse.SUPPRESS)  # `--cfg job` always does.
    topics = ["defaults", "defaults-tree", "plugins", "searchpath"]
    add("-i", "--info", choices=topics, help="print what Hydra composes from, and exit")
    add("--job", type=int, help=argparse.SUPPRESS)  # A sweep's connection to one of its runs.
    return parser


def _show(composer: Composer, cfg: str | None, info: str | None) -> int:
    if cfg == "job":
        logging.disable(logging.INFO)  # The output is YAML and nothing else.
        print(stored_yaml(settle(composer.compose_one())))
        return 0
    with explained():
        if info:
            composer.hydra.show_info(info, composer.name, composer.overrides)
        else:
            composer.hydra.show_cfg(composer.name, composer.overrides, "hydra", None)
    return 0


def _train(config: Config, stop: StopSignal, launched_at: float) -> int:
    end_descendants_at_exit()
    if config.compile != "false":  # The kernels build while torch is imported.
        threading.Thread(target=build_problem, daemon=True).start()
    with lasting_imports():
        from dreamer.training.launch import train  # The settings need not wait for torch.

    try:
        complete = train(config, stop, launched_at).complete
        return 0 if complete else stopped_status(stop.number)
    except Interrupted:
        return stopped_status(stop.number)


if __name__ == "__main__":
    run_command(main)
