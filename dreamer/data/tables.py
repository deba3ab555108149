"""A table with a row for each moment.

A row holds what was observed, the action that answered it, and the reward for that action. A gap in
time or a blank cell ends an episode, so that no move across it is learnt.
"""

from dataclasses import replace
from pathlib import Path

import numpy as np

from dreamer.data.endings import check_flags, take_endings
from dreamer.data.episodes import FLAGS, Endings, Episodes, Log, Misfit, Named, blaming, from_rows
from dreamer.data.table_columns import Columns, plain
from dreamer.data.table_files import CsvFile, ParquetFile, Table
from dreamer.settings.config import Config

TOLERANCE = 0.5  # Of the usual time from row to row.


def open_table(file: Path, config: Config) -> Log:
    kind = ParquetFile if file.suffix.lower() == ".parquet" else CsvFile
    opened = kind(file, config.data.columns)

    def load() -> Named:
        with blaming(file):
            episodes = _episodes(opened.read(), opened.columns, config.data.observed == "after")
        yield str(file), episodes

    return Log(opened.rows, opened.nbytes, load)


def _episodes(table: Table, columns: Columns, after: bool) -> Episodes:
    spelling = {role: ", ".join(columns.names(role)) for role in columns.roles}
    for role, values in table.values.items():
        blank = np.isnan(values).all(0).ravel()
        if role not in FLAGS and blank.any():
            name = columns.names(role)[min(int(blank.argmax()), len(columns.roles[role]) - 1)]
            fix = f"Leave it out of data.columns.{role}"
            fix = fix if role in ("observations", "actions") else f"Set data.columns.{role}=[]"
            raise Misfit(f"'{name}' has no value in any row. {fix}.")
    rows, follows, period = _in_order(table, spelling)
    for key in rows.keys() & {*FLAGS}:
        rows[key] = np.nan_to_num(rows[key])  # A flag is often written only where it is set.
    endings = take_endings(rows, spelling, len(follows))
    seen = ~np.isnan(rows["observations"]).any(1)
    acted = ~np.isnan(rows["actions"]).any(1) & ~np.isnan(
        rows.get("rewards", rows["actions"])[:, 0]
    )
    joined = follows & np.append(seen[1:], False)
    check_flags(endings.last & seen, joined & seen, [rows["observations"]], spelling)
    last = endings.last | ~joined | ~(np.append(acted[1:], False) if after else acted)
    if not seen.any():
        raise Misfit("no row has all of its observations. Fill the blanks, or resample the table.")
    episodes = from_rows(
        {key: values[seen] for key, values in rows.items()},
        Endings(last[seen], endings.terminal[seen], endings.unsure[seen]),
        spelling,
        after=after,
        acted=acted[seen],
    )
    facts = [f"{role} from {names}" for role, names in spelling.items()]
    facts += [f"a step every {period:g}"] if period else []
    facts += [f"breaks: {(~follows).sum() - 1:,}", f"rows with a blank: {(~seen | ~acted).sum():,}"]
    names = tuple(map(plain, columns.names("observations") + columns.names("actions")))
    return replace(episodes, columns=names, period=period, note=f"{'; '.join(facts)}.")


def _in_order(
    table: Table, spelling: dict[str, str]
) -> tuple[dict[str, np.ndarray], np.ndarray, float | None]:
    """The rows by episode and time, whether the next `follows` each by one step, and that step."""
    rows, lines = dict(table.values), table.lines
    time, episode = rows.pop("time", None), rows.pop("episode", np.zeros(len(lines)))
    if (lost := np.isnan(episode) & ~np.isnan(rows["observations"]).all(1)).any():
        raise Misfit(f"line {lines[lost.argmax()]} has no '{spelling['episode']}'. Fill it in.")
    if time is None:
        # A blank row belongs to the episode above it, which it cuts.
        above = np.maximum.accumulate(np.where(np.isnan(episode), 0, np.arange(len(lines))))
        order = np.argsort(episode := episode[above], kind="stable")
        follows = np.append(np.diff(episode[order]) == 0, False)
        return {key: values[order] for key, values in rows.items()}, follows, None
    flags = [np.nan_to_num(rows[key][:, 0]) for key in FLAGS if key in rows]
    if flags and "episode" not in spelling and len(np.unique(time)) < np.isfinite(time).sum():
        episode = np.append(0, np.any(flags, 0)[:-1].cumsum())  # Each has a clock of its own.
    order = np.lexsort((time, episode))
    order = order[np.isfinite(time[order] + episode[order])]
    twice = np.flatnonzero((np.diff(time[order]) == 0) & (np.diff(episode[order]) == 0))
    for values in rows.values():
        one, other = values[order[twice]], values[order[twice + 1]]
        if (differs := ~np.isclose(one, other, rtol=0, atol=0, equal_nan=True).all(1)).any():
            first, second = lines[order[twice[differs.argmax()] :][:2]]
            raise Misfit(
                f"lines {first} and {second} have the same '{spelling['time']}', and other values. "
                "If they are of different runs or machines, name that column as "
                "data.columns.episode. Otherwise save the times in full, with their time zone."
            )
    order = np.delete(order, twice)
    steps, follows, period = np.diff(time[order]), np.diff(episode[order]) == 0, None
    if follows.any():
        period = float(np.quantile(steps[follows], 0.5, method="lower"))
        regular = follows & (abs(steps - period) < TOLERANCE * period)
        if regular.sum() < 0.6 * follows.sum():
            raise Misfit(
                f"'{spelling['time']}' does not advance in even steps: most often by about "
                f"{period:g}, but by up to {steps[follows].max():g}. Resample it to a fixed rate."
            )
        follows = regular
    return {key: values[order] for key, values in rows.items()}, np.append(follows, False), period
