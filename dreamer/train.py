"""Train an agent. Training into an existing run_dir resumes that run."""

import dataclasses
import logging
import signal
import time

import psutil
import yaml

from dreamer.cli.command import make_parser, run_command
from dreamer.cli.reaper import end_descendants_at_exit
from dreamer.cli.sweeps import run_sweep
from dreamer.cli.training import load_config
from dreamer.processes import lasting_imports
from dreamer.signals import Interrupted, StopSignal
from dreamer.streams import shield_output


def main() -> int:
    launched_at = time.monotonic() - sum(psutil.Process().cpu_times()[:2])  # Imports came first.
    parser = make_parser("train", __doc__)
    parser.add_argument(
        "-m", "--multirun", action="store_true", help="one run for each of key=a,b,c"
    )
    parser.add_argument(
        "-cd",
        "--config-dir",
        action="append",
        default=[],
        help="holds your own env/ and recipe/ files",
    )
    parser.add_argument("-c", "--cfg", choices=["job"], help="print the settings and exit")
    arguments = parser.parse_intermixed_args()
    if arguments.cfg and not arguments.multirun:
        logging.disable(logging.INFO)  # The output is YAML and nothing else.
        config = load_config(arguments.overrides, arguments.config_dir)
        print(yaml.safe_dump(dataclasses.asdict(config), sort_keys=False))
        return 0
    shield_output()
    if arguments.multirun:
        return run_sweep(arguments.overrides, arguments.config_dir)

    stop = StopSignal()
    stop.install()
    config = load_config(arguments.overrides, arguments.config_dir)
    end_descendants_at_exit()
    with lasting_imports():
        from dreamer.launch import train  # After the checks above, which need not wait for torch.

    try:
        return 0 if train(config, stop, launched_at) else 128 + (stop.number or signal.SIGTERM)
    except Interrupted:
        return 128 + stop.number


if __name__ == "__main__":
    run_command(main)
