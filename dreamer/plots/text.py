"""Users' text in figures."""

from typing import Any


def keep_literal(figure: Any) -> None:
    """Show titles, labels and legends as written. Matplotlib takes `$5_to_$9` for a formula."""
    legends = [*figure.legends, *filter(None, (axes.get_legend() for axes in figure.axes))]
    texts = [*figure.texts, *(text for legend in legends for text in legend.get_texts())]
    for axes in figure.axes:
        texts += [axes.title, axes.xaxis.label, axes.yaxis.label]
    for text in texts:
        text.set(parse_math=False, usetex=False)
