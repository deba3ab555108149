"""What every command shares: its arguments, its messages and its exit status."""

import argparse
import errno
import gc
import logging
import os
import signal
import sys
import threading
from collections.abc import Callable
from typing import NoReturn, TypeVar

from tqdm import tqdm

from dreamer import __version__
from dreamer.cli.help import settings_help
from dreamer.errors import DreamerError, explain
from dreamer.settings.composition import CONFIGS, Composer, resolve
from dreamer.settings.config import Config
from dreamer.settings.schema import parse

T = TypeVar("T")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise DreamerError(f"{message}. Write settings as key=value; --help lists them.")


class _AboveTheBar(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        warning = record.levelno >= logging.WARNING
        stream = sys.stderr if warning else sys.stdout
        tqdm.write(f"{'Warning: ' if warning else ''}{record.getMessage()}", file=stream)
        stream.flush()


def make_parser(name: str, description: str | None, kind: type) -> argparse.ArgumentParser:
    """`kind` declares the command's settings. Those of training also have files to choose."""
    files = (CONFIGS / "train.yaml").read_text() + "\n" if kind is Config else ""
    parser = _Parser(
        prog=f"python -m dreamer.{name}",
        description=description,
        epilog=files + settings_help(kind),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="Hydra overrides")
    parser.add_argument("--version", action="version", version=f"dreamer {__version__}")
    return parser


def read_settings(kind: type[T], name: str, description: str | None) -> T:
    typed = read_arguments(make_parser(name, description, kind)).overrides
    return parse(kind, resolve(Composer(kind, None, typed).compose_one()))


def read_arguments(parser: argparse.ArgumentParser) -> argparse.Namespace:
    """`--key=value`, which a wandb agent passes, is `key=value` unless it names an option."""
    options = parser._option_string_actions
    return parser.parse_intermixed_args(
        [
            word.removeprefix("--") if "=" in word and word.split("=")[0] not in options else word
            for word in sys.argv[1:]
        ]
    )


def run_command(main: Callable[[], int | None]) -> NoReturn:
    logger = logging.getLogger("dreamer")
    logger.addHandler(_AboveTheBar())
    logger.setLevel(logging.INFO if os.environ.get("RANK", "0") == "0" else logging.WARNING)
    logger.propagate = False
    tqdm.set_lock(threading.RLock())  # Its default is a named semaphore, which a kill would leak.
    gc.freeze()  # Spares the exit a second of collecting imported modules.
    try:
        status = main()
        print(end="", flush=True)  # Here, where a failure can still be explained.
        sys.exit(status)
    except DreamerError as error:
        sys.exit(f"Error: {error}")
    except OSError as error:
        if error.errno in (errno.EPIPE, errno.ENOSPC):  # Or the exit would try the output again.
            os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        if error.errno == errno.EPIPE:
            sys.exit(128 + signal.SIGPIPE)
        if error.errno is None:  # Not the system's word on a file, but a fault in some code.
            raise
        sys.exit(f"Error: {explain(error)}")
    except KeyboardInterrupt:
        sys.exit(130)
