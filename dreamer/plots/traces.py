"""A picture of predicted numbers beside the true ones."""

from pathlib import Path

import numpy as np

MOST_PANELS, COLUMNS = 24, 4


def write_traces(
    path: Path, names: list[str], truth: np.ndarray, prediction: np.ndarray, observed: int
) -> None:
    """A panel for each of the values [steps, len(names)]. The first `observed` steps were seen."""
    from matplotlib.figure import Figure  # Only here, so that start-up does not wait for it.

    names = names[:MOST_PANELS]
    columns, rows = min(COLUMNS, len(names)), -(-len(names) // COLUMNS)
    width, height = 2.9 * columns + 1.2, 1.5 * rows + 0.9  # Inches.
    figure = Figure((width, height))
    # Fixed margins, as a layout engine would hold training up for longer.
    figure.subplots_adjust(0.85 / width, 0.55 / height, 0.98, 1 - 0.45 / height, 0.4, 0.25)
    for index, name in enumerate(names):
        axes = figure.add_subplot(rows, columns, index + 1)
        axes.axvspan(0, observed - 1, color="0.9", label="observed")
        axes.plot(truth[:, index], color="black", label="true")
        axes.plot(prediction[:, index], color="tab:red", label="predicted")
        axes.set_ylabel(name, fontsize="small", parse_math=False, usetex=False)
        axes.tick_params(labelsize="small")
        axes.locator_params(nbins=4)
        if index + columns >= len(names):
            axes.set_xlabel("agent step")
    figure.legend(*axes.get_legend_handles_labels(), loc="upper center", ncols=3, frameon=False)
    figure.savefig(path, dpi=90)
