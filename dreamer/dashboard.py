"""Save the dashboard as a view of a wandb project."""

from dataclasses import dataclass
from typing import Any

from dreamer.cli.command import read_settings, run_command
from dreamer.errors import DreamerError, import_extra
from dreamer.runs.monitor import PHASES
from dreamer.runs.wandb_sink import has_api_key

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
    entity: str
    project: str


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
    if not has_api_key():
        raise DreamerError(
            "Saving a dashboard needs an API key: run `wandb login` or set WANDB_API_KEY."
        )
    print(build_workspace(settings.entity, settings.project).save().url)


if __name__ == "__main__":
    run_command(main)
