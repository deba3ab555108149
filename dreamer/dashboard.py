"""Save the dashboard as a view of a wandb project."""

from dataclasses import dataclass
from typing import Any

from dreamer.cli.command import read_settings, run_command
from dreamer.errors import DreamerError, import_extra
from dreamer.loggers.monitor import PHASES
from dreamer.loggers.wandb_sink import PROJECT, require_login

# Sections, their panels, and each panel's lines.
PLOTS = {
    "Return": [["episode/return"], ["eval/return"], ["episode/length"]],
    "Losses": [
        ["loss/vector", "loss/image"],
        ["loss/reward"],
        ["loss/dynamics"],
        ["loss/actor"],
        ["loss/critic"],
        ["actor/entropy"],
        ["report/open_loop_error"],
    ],
    "Speed": [
        ["speed/frames_per_second"],
        ["speed/updates_per_second"],
        [f"time/{phase}" for phase in PHASES],
        ["collector/weight_age"],
    ],
}
MEDIA = ["report/open_loop_video", "report/open_loop_traces"]


@dataclass(frozen=True)
class Settings:
    entity: str | None
    project: str | None


def build_workspace(entity: str, project: str) -> Any:
    workspaces = import_extra("wandb_workspaces.workspaces", "dashboard")
    panels = import_extra("wandb_workspaces.reports.v2", "dashboard")
    sections = {
        name: [panels.LinePlot(x="frames", y=keys) for keys in plots]
        for name, plots in PLOTS.items()
    }
    sections["Videos"] = [panels.MediaBrowser(media_keys=[key]) for key in MEDIA]
    return workspaces.Workspace(
        entity=entity,
        project=project,
        name="Dreamer",
        sections=[
            workspaces.Section(name=name, panels=shown, is_open=True)
            for name, shown in sections.items()
        ],
        settings=workspaces.WorkspaceSettings(x_axis="frames"),
    )


def main() -> None:
    settings = read_settings(Settings, "dashboard", __doc__)
    own = require_login("Saving a dashboard")
    import wandb  # After `require_login`, which sets it up.

    try:
        entity = settings.entity or own.entity or wandb.Api().default_entity
        if not entity:
            raise DreamerError("entity is missing; give your wandb user or team as entity=NAME.")
        print(build_workspace(entity, settings.project or own.project or PROJECT).save().url)
    except wandb.Error as error:
        raise DreamerError(f"wandb did not save the dashboard: {error}") from None


if __name__ == "__main__":
    run_command(main)
