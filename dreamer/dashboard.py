"""Save the dashboard as a view of a wandb project."""

from dataclasses import dataclass
from typing import Any

from dreamer.cli.command import read_settings, run_command
from dreamer.errors import DreamerError, import_extra
from dreamer.loggers.monitor import PHASES
from dreamer.loggers.wandb_sink import PROJECT, require_login
from dreamer.settings.declaration import setting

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
# A run on logs alone collects no frames, so it is one point in those.
PLOTS_BY_UPDATES = {"Offline runs": [["eval/return"], *PLOTS["Losses"]]}
MEDIA = ["report/open_loop_video", "report/open_loop_traces"]
VIEW = "dreamer"  # In its address. wandb would draw a new one at each save.


@dataclass(frozen=True)
class Settings:
    entity: str | None = setting(None, "a wandb user or team; null is WANDB_ENTITY, or your own")
    project: str | None = setting(None, "null is WANDB_PROJECT, or dreamer")


def build_sections() -> list[Any]:
    workspaces = import_extra("wandb_workspaces.workspaces", "dashboard")
    panels = import_extra("wandb_workspaces.reports.v2", "dashboard")
    sections = {
        name: [panels.LinePlot(x=axis, y=keys) for keys in plots]
        for axis, group in (("frames", PLOTS), ("updates", PLOTS_BY_UPDATES))
        for name, plots in group.items()
    }
    sections["Videos"] = [panels.MediaBrowser(media_keys=[key]) for key in MEDIA]
    return [
        workspaces.Section(name=name, panels=shown, is_open=True)
        for name, shown in sections.items()
    ]


def save_view(entity: str, project: str) -> str:
    """Returns its address. A view that is there gets our panels, and keeps its other settings."""
    workspaces = import_extra("wandb_workspaces.workspaces", "dashboard")
    by_frames = workspaces.WorkspaceSettings(x_axis="frames")
    view = workspaces.Workspace(entity=entity, project=project, name="Dreamer", settings=by_frames)
    view._internal_name = f"nw-{VIEW}-v"
    try:
        view = workspaces.Workspace.from_url(view.url)
    except ValueError as error:
        if "not found" not in str(error):
            raise
    view.sections = build_sections()
    return str(view.save().url)


def main() -> None:
    settings = read_settings(Settings, "dashboard", __doc__)
    own = require_login("Saving a dashboard")
    import wandb  # After `require_login`, which sets it up.

    try:
        entity = settings.entity or own.entity or wandb.Api().default_entity
        if not entity:
            raise DreamerError("entity is missing; give your wandb user or team as entity=NAME.")
        print(save_view(entity, settings.project or own.project or PROJECT))
    except DreamerError:
        raise
    except Exception as error:  # The errors of wandb and its workspaces have no common base.
        cause = str(error).partition("\n")[0]
        raise DreamerError(f"wandb did not save the dashboard: {cause}") from None


if __name__ == "__main__":
    run_command(main)
