"""Logging to wandb. Its client decides all that no key of ours has: login, mode and `WANDB_*`."""

import os
import shlex
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from dreamer.errors import DreamerError
from dreamer.loggers.sinks import Row, Sink, StopRequest, receive_rows
from dreamer.settings.config import Config, WandbConfig
from dreamer.settings.stored import stored_form
from dreamer.system.processes import Child, Failure

PROJECT = "dreamer"
LOG_IN = "run `wandb login` or set WANDB_API_KEY"
EXIT_CODES = {"finished": 0, "failed": 1, "stopped": 255}  # The client's own for Ctrl-C is 255.


def open_wandb(
    config: Config, run_dir: Path, run_id: str, on_stop: Callable[[], None] = lambda: None
) -> Sink:
    """`on_stop` is called, in another thread, when the run is stopped from wandb's side."""
    arguments = (config, run_dir, run_id, os.getpid())
    return Sink("wandb", config.wandb.timeout, f"{__name__}:_serve", *arguments, on_stop=on_stop)


def check_login(config: WandbConfig) -> None:
    """Only `online` insists on one. A client that does not answer is no reason to refuse a run."""
    if config.mode != "online":
        return
    child = Child(f"{__name__}:_report_login")
    try:
        answer = child.receive(config.timeout)
    finally:
        child.stop()
    if isinstance(answer, Failure) and answer.fatal:
        raise DreamerError(answer.reason)


def require_login(purpose: str) -> Any:
    """Returns wandb's settings."""
    wandb, settings = _set_up(mode="online")
    try:
        if not wandb.login(prompt=False, verify=False):
            raise DreamerError(f"{purpose} needs an API key for {settings.base_url}: {LOG_IN}.")
    except wandb.errors.AuthenticationError as error:
        raise DreamerError(f"wandb refuses the API key ({error}): {LOG_IN}.") from None
    return settings


def _report_login(connection: Connection) -> None:
    require_login("wandb.mode=online")
    connection.send(True)


def _set_up(**typed: Any) -> tuple[Any, Any]:
    """The client, and its settings from files, then variables, then `typed`."""
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    import wandb

    given = {name: value for name, value in typed.items() if value is not None}
    try:
        return wandb, wandb.setup(wandb.Settings(silent=True, **given)).settings
    except ValueError as error:
        cause = " ".join(str(error).partition(" [type=")[0].split())
        raise DreamerError(f"Check the wandb.* keys and WANDB_* variables: {cause}") from None


def _server_accepts(wandb: Any, settings: Any) -> bool:
    """False without a key. Raises within seconds, where `init` would try for minutes."""
    retries, settings.x_graphql_retry_max = settings.x_graphql_retry_max, 1
    accepted = wandb.login(prompt=False, verify=True)
    settings.x_graphql_retry_max = retries
    return bool(accepted)


def _serve(
    connection: Connection, config: Config, run_dir: Path, run_id: str, trainer: int
) -> None:
    keys = config.wandb
    typed = {
        "project": keys.project,
        "entity": keys.entity,
        "run_group": keys.group,
        "run_name": keys.name,
        "run_tags": keys.tags,
        "run_notes": keys.notes,
    }
    defaults = {
        "project": PROJECT,
        "run_name": run_dir.resolve().name,
        "run_id": run_id,
        "root_dir": str(run_dir),
        "resume": "allow",
        "init_timeout": keys.timeout / 2,  # Leaves the time to go offline.
        "x_disable_meta": True,  # It would describe this process.
        "x_stats_track_process_tree": True,
    }

    def start(settings: Any) -> Any:
        return wandb.init(
            config=stored_form(config),
            allow_val_change=True,
            settings=wandb.Settings(
                console="off",
                x_stats_pid=trainer,
                # Its own way is to interrupt this process, which is not the one that trains.
                stop_fn=lambda: connection.send(StopRequest("wandb asks")),
                **{key: defaults[key] for key in defaults.keys() - settings.model_fields_set},
            ),
        )

    wandb, settings = _set_up(mode=None if keys.mode == "auto" else keys.mode, **typed)
    if settings.mode in ("offline", "dryrun", "disabled"):
        run = start(settings)
    else:
        try:
            if _server_accepts(wandb, settings):
                run = start(settings)
                connection.send(f"wandb: {run.url}")
            else:
                connection.send(f"wandb is offline. To follow runs online, {LOG_IN}.")
                run = start(_set_up(mode="offline")[1])
        except wandb.Error as error:
            wandb.teardown()  # An `init` that failed holds on to the run's id.
            run = start(_set_up(mode="offline", **typed)[1])
            cause, folder = str(error).partition("\n")[0], os.path.realpath(run.settings.sync_dir)
            connection.send(
                f"wandb is offline ({cause}). Upload later with: wandb sync {shlex.quote(folder)}"
            )
    # An axis of our own: wandb drops rows whose `step` goes back, as it can after a resume.
    run.define_metric(config.axis)
    run.define_metric("*", step_metric=config.axis)

    def loggable(value: float | Path) -> Any:
        if not isinstance(value, Path):
            return value
        is_video = value.suffix == ".mp4"
        return wandb.Video(str(value), format="mp4") if is_video else wandb.Image(str(value))

    def write(row: Row) -> None:
        run.log({key: loggable(value) for key, value in row.items()})

    run.finish(EXIT_CODES[receive_rows(connection, write)])
    wandb.teardown()
    connection.send(True)
