"""Logging to wandb from another process, where it can hang or fail without harming the run."""

import logging
import netrc
import os
import queue
import threading
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any
from urllib.parse import urlparse

from dreamer.clock import POLL_SECONDS, Stopwatch
from dreamer.config import WandbConfig
from dreamer.errors import DreamerError
from dreamer.processes import Child, Failure

log = logging.getLogger(__name__)

MAX_WAITING_ROWS = 100_000
HURRIED_SECONDS = 3.0


def resolve_mode(mode: str) -> str:
    """`online`, `offline` or `disabled`, without ever prompting."""
    if mode == "auto" and os.environ.get("WANDB_MODE") in ("offline", "disabled"):
        return os.environ["WANDB_MODE"]
    if mode in ("offline", "disabled"):
        return mode
    if has_api_key():
        return "online"
    if mode == "online":
        raise DreamerError(
            "wandb.mode=online needs an API key: run `wandb login` or set WANDB_API_KEY."
        )
    log.info("wandb is offline. To follow runs online, run `wandb login` or set WANDB_API_KEY.")
    return "offline"


def has_api_key() -> bool:
    if os.environ.get("WANDB_API_KEY"):
        return True
    host = urlparse(os.environ.get("WANDB_BASE_URL", "https://api.wandb.ai")).netloc
    try:
        return netrc.netrc(os.environ.get("NETRC")).authenticators(host) is not None
    except (OSError, netrc.NetrcParseError):
        return False


class WandbSink:
    def __init__(
        self, config: WandbConfig, mode: str, run_dir: Path, run_id: str, settings: dict[str, Any]
    ) -> None:
        self._child = Child(
            "dreamer.runs.wandb_sink:_serve", config, mode, run_dir, run_id, settings
        )
        self._rows: queue.SimpleQueue[Mapping[str, float | Path] | None] = queue.SimpleQueue()
        self._failed, self._timeout = False, config.timeout
        threading.Thread(target=self._send, daemon=True).start()  # A full socket blocks only it.

    def write(self, row: Mapping[str, float | Path]) -> None:
        """Paths are videos or pictures."""
        if self._failed:
            return
        if isinstance(failure := self._child.receive(), Failure):
            self._give_up(failure.reason)
        elif self._rows.qsize() > MAX_WAITING_ROWS:
            self._give_up("It has stopped reading.")
        else:
            self._rows.put(row)

    def close(self, hurried: Callable[[], bool]) -> None:
        """Wait for wandb to finish, but only briefly once `hurried`."""
        self._rows.put(None)
        waited = Stopwatch()
        while not self._failed and (answer := self._child.receive(POLL_SECONDS)) is not True:
            limit = HURRIED_SECONDS if hurried() else self._timeout
            if answer or waited.read() > limit:
                self._give_up(answer.reason if answer else f"It did not finish in {limit:g} s.")
        self._child.stop()

    def _give_up(self, reason: str) -> None:
        self._failed = True
        log.warning("Leaving wandb behind; metrics.jsonl is complete. %s", reason.splitlines()[-1])

    def _send(self) -> None:
        for row in iter(self._rows.get, None):
            self._child.send(row)
        self._child.send(None)


def _serve(
    connection: Connection,
    config: WandbConfig,
    mode: Any,
    run_dir: Path,
    run_id: str,
    settings: dict[str, Any],
) -> None:
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    import wandb

    run = wandb.init(
        project=config.project,
        entity=config.entity,
        group=config.group,
        name=run_dir.name,
        id=run_id,
        resume="allow" if mode == "online" else None,
        mode=mode,
        dir=run_dir,
        config=settings,
        allow_val_change=True,
        settings=wandb.Settings(silent=True, console="off", x_disable_meta=True),
    )
    if mode == "online":
        print(f"wandb: {run.url}", flush=True)
    # An axis of our own: wandb drops rows whose `step` goes back, as it can after a resume.
    run.define_metric("frames")
    run.define_metric("*", step_metric="frames")

    def loggable(value: float | Path) -> Any:
        if not isinstance(value, Path):
            return value
        return (
            wandb.Video(str(value), format="mp4")
            if value.suffix == ".mp4"
            else wandb.Image(str(value))
        )

    for row in iter(connection.recv, None):
        run.log({key: loggable(value) for key, value in row.items()})
    run.finish()
    wandb.teardown()
    connection.send(True)
