"""Draw learning curves: a panel per task, the mean over seeds within their range."""

import math
from dataclasses import dataclass
from typing import Literal

from dreamer.cli.command import read_settings, run_command
from dreamer.errors import DreamerError, explain, import_extra, user_path
from dreamer.runs.curves import find_runs, reference_curves, run_curves

COLUMNS = 3


@dataclass(frozen=True)
class Settings:
    runs: list[str]
    out: str
    x: Literal["frames", "seconds"]
    metric: str
    reference: str | None


def main() -> None:
    settings = read_settings(Settings, "plot", __doc__)
    if not settings.runs:
        raise DreamerError("runs is missing; give it as runs=[dir,...].")
    if settings.reference and settings.x != "frames":
        raise DreamerError("Published scores are by frames; drop reference, or use x=frames.")
    ours = run_curves(find_runs(settings.runs), settings.x, settings.metric)
    published = reference_curves(user_path(settings.reference)) if settings.reference else {}

    columns, rows = min(len(ours), COLUMNS), math.ceil(len(ours) / COLUMNS)
    figure = import_extra("matplotlib.figure", "plot").Figure(
        (4.8 * columns, 3.4 * rows), layout="constrained"
    )
    for number, (task, curves) in enumerate(sorted(ours.items()), 1):
        axes = figure.add_subplot(rows, columns, number, title=" from ".join(task))
        end = 1.05 * max(curve.x[-1] for curve in curves)
        in_view = [curve for curve in published.get(task, []) if curve.x[0] <= end]
        for style, group in (("-", curves), ("--", in_view)):
            for label, x, mean, low, high in group:
                (line,) = axes.plot(x, mean, style, marker=".", label=label)
                axes.fill_between(x, low, high, color=line.get_color(), alpha=0.15, linewidth=0)
        axes.set(xlabel=settings.x, ylabel=settings.metric, xlim=(0, end))
        axes.xaxis.set_major_formatter(
            import_extra("matplotlib.ticker", "plot").EngFormatter(sep="")
        )
        axes.grid(alpha=0.3)
        axes.legend(fontsize="small")
    out = user_path(settings.out)
    if not out.suffix:  # Matplotlib would write to another name.
        raise DreamerError(f"out={out} names no kind of picture. Give a file such as curves.png.")
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(out, dpi=110)
    except OSError as error:
        raise DreamerError(f"Cannot write out={out}. {explain(error)}") from None
    except (ValueError, RuntimeError) as error:  # A format that is unknown, or needs TeX.
        raise DreamerError(f"Cannot write out={out}: {error}") from None
    print(f"Wrote {out}")


if __name__ == "__main__":
    run_command(main)
