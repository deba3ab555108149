"""What logged rows hold, for people."""

import numpy as np

from dreamer.envs.codec import Codec, leaf
from dreamer.replay.logged import LoggedRows
from dreamer.spaces import Spaces

LISTED = 8  # Values of a key, up to which each has a range of its own.


def describe_rows(rows: LoggedRows, spaces: Spaces) -> list[tuple[str, str]]:
    starts, ends = rows.episodes()
    lengths, returns = ends - starts - 1, "none: the logs have no reward"
    if rows.rewarded:
        sums = np.add.reduceat(rows.column("reward"), starts, dtype=float)
        returns = f"{sums.min():.4g} to {sums.max():.4g}, mean {sums.mean():.4g}"
    episodes = (
        f"{len(starts):,} episodes of {lengths.min():,} to {lengths.max():,} steps, "
        f"{lengths.sum():,} in all; {rows.column('is_terminal').sum():,} terminated"
    )
    lines = [("logged", episodes), ("returns", returns)]
    for field in spaces.included:
        values = rows.column(field.kind)[..., spaces.columns(field)]
        axes, offset = tuple(range(values.ndim - 1)), field.low if field.kind == "category" else 0
        lines.append(_range(field.name(), values.min(axes) + offset, values.max(axes) + offset))
    taken, acting = rows.column("action"), ~rows.column("is_last")[:, None]
    least, most = taken.min(0, where=acting, initial=1), taken.max(0, where=acting, initial=-1)
    # A choice is read as the greatest entry of its one-hot: here the first taken, then the last.
    extremes, choices = np.stack([least, most]), slice(spaces.continuous_actions, None)
    rank = 1 + np.arange(len(most[choices]))
    extremes[:, choices] = most[choices] * np.stack([rank[::-1], rank])
    actions = Codec(spaces).actions(extremes)
    return lines + [_range(f.name("action"), *leaf(actions, f, "Action")) for f in spaces.actions]


def _range(name: str, low: np.ndarray, high: np.ndarray) -> tuple[str, str]:
    pairs = (
        zip(low.flat, high.flat, strict=True) if low.size <= LISTED else [(low.min(), high.max())]
    )
    return "range", f"{name} logged in {' '.join(f'[{a:.4g}, {b:.4g}]' for a, b in pairs)}"
