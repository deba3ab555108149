"""The chosen columns of a CSV or Parquet file, as numbers."""

import csv
import functools
import itertools
import operator
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, TextIO

import numpy as np

from dreamer.data import table_cells as cells
from dreamer.data.episodes import Arrays, Misfit, NoEpisodes
from dreamer.data.parquet_files import column_values, opened_parquet
from dreamer.data.table_columns import Columns, choose_columns, likeness
from dreamer.errors import import_extra, os_errors_as
from dreamer.settings.config import ColumnsConfig

HEADER_WITHIN = 100  # Lines.
BATCH = 50_000  # Rows, whose cells are Python objects at one time.
CELL_BYTES = 16  # While it is sorted and cut, a table is held twice, in float64.
LOOKS_LIKE_TIME = r"\d+[-/.]\d+[-/.]\d+|\d:\d\d"


class Table(NamedTuple):
    values: Arrays  # By role, with NaN for blanks: `time` and `episode` [N], and others [N, K].
    lines: np.ndarray  # [N], for messages.


class CsvFile:
    def __init__(self, file: Path, config: ColumnsConfig) -> None:
        self._file, self._config = file, config
        with self._opened() as text:
            head = list(itertools.islice(text, HEADER_WITHIN))
            self.rows = len(head) + sum(1 for _ in text)
            rows = [
                (next(csv.reader([line], delimiter=mark, skipinitialspace=True)), mark, number)
                for number, line in enumerate(head, 1)
                for mark in ",;\t|"
            ]
        header, self._delimiter, self._skipped = max(
            rows, key=lambda row: likeness(row[0], config), default=([], ",", 0)
        )
        self.columns = choose_columns(header, config)
        self.nbytes = file.stat().st_size + CELL_BYTES * self.rows * len(self.columns.used)
        below = [row for row, mark, n in rows if mark == self._delimiter and n > self._skipped]
        if self.rows < HEADER_WITHIN and not any(map(any, below)):
            raise NoEpisodes("it has a header, and no rows. Export it again.")
        samples = itertools.zip_longest(*below, fillvalue="")
        timed = [sum(bool(re.search(LOOKS_LIKE_TIME, x)) for x in each) for each in samples]
        _check_time(self.columns, [count > len(below) / 2 for count in timed], config)

    def read(self) -> Table:
        pandas, used = import_extra("pandas", "logs"), self.columns.used
        import_extra("pyarrow", "logs")
        frames, rows = [pandas.DataFrame(columns=used, dtype="string[pyarrow]")], self._rows()
        while batch := dict(itertools.islice(rows, BATCH)):
            frames.append(
                pandas.DataFrame([*batch.values()], [*batch], used, dtype="string[pyarrow]")
            )
        frame = pandas.concat(frames)
        frames.clear()
        texts = {index: cells.tidied(frame.pop(index)) for index in used}
        # Units, a repeated header or a note: a row with no number in it counts as blank.
        wordy = frame.index
        for index in self.columns.roles["observations"] + self.columns.roles["actions"]:
            wordy = wordy[~cells.is_number(cells.as_digits(texts[index].loc[wordy]))]
        if 0 < len(wordy) < len(frame):
            texts = {index: text.mask(text.index.isin(wordy), "") for index, text in texts.items()}
        usual = "." if self._delimiter == "," else None
        return _table(self.columns, texts, frame.index.to_numpy(int), self._config, usual)

    def _rows(self) -> Iterator[tuple[int, tuple[str, ...]]]:
        width, used = len(self.columns.header), self.columns.used
        pick = operator.itemgetter(*used)
        with self._opened() as text:
            lines = itertools.islice(text, self._skipped, None)
            reader = csv.reader(
                lines, delimiter=self._delimiter, skipinitialspace=True, strict=True
            )
            for row in reader:
                line = self._skipped + reader.line_num
                if len(row) > width and "".join(row[width:]).strip():
                    raise Misfit(
                        f"line {line} has {len(row)} cells, and the header {width}. Put quotes "
                        f"around any cell that has a '{self._delimiter}' in it."
                    )
                if "".join(row).strip():  # A row that was cut short may end in half a number.
                    yield line, pick(row) if len(row) > used[-1] else ("",) * len(used)

    @contextmanager
    def _opened(self) -> Iterator[TextIO]:
        try:
            with (
                os_errors_as(f"Cannot read {self._file}."),
                self._file.open(encoding="utf-8-sig", newline="") as text,
            ):
                yield text
        except UnicodeError:
            raise Misfit("it is not UTF-8 text. Save it as 'CSV UTF-8', or move it away.") from None
        except csv.Error as error:
            raise Misfit(f"it is not CSV ({error}). Look for a stray quote.") from None


class ParquetFile:
    def __init__(self, file: Path, config: ColumnsConfig) -> None:
        self._file, self._config = file, config
        with opened_parquet(file) as opened:
            metadata, schema = opened.metadata, opened.schema_arrow
        self.rows, self.columns = metadata.num_rows, choose_columns(schema.names, config)
        used = tuple(f"{schema.names[index]}." for index in self.columns.used)
        groups = map(metadata.row_group, range(metadata.num_row_groups))
        chunks = (group.column(index) for group in groups for index in range(group.num_columns))
        # A cell may hold a list, whose values are stored under a longer path.
        values = (each.num_values for each in chunks if f"{each.path_in_schema}.".startswith(used))
        self.nbytes = CELL_BYTES * sum(values)
        _check_time(self.columns, [str(t).startswith("timestamp") for t in schema.types], config)

    def read(self) -> Table:
        pandas = import_extra("pandas", "logs")
        columns, lines, found = self.columns, np.arange(1, self.rows + 1), dict[int, Any]()
        with opened_parquet(self._file) as opened:
            table = opened.read([columns.header[index] for index in columns.used])
            for index, column in zip(columns.used, table.columns, strict=True):
                kind = str(column.type)
                if kind.startswith(("timestamp", "duration")):
                    found[index] = cells.seconds(pandas.Series(column.to_numpy()))
                elif re.match(r"(large_)?string|dictionary|date|time", kind):
                    text = pandas.Series(column.cast("string"), lines, dtype="string[pyarrow]")
                    found[index] = cells.tidied(text)
                else:
                    found[index] = column_values(table, columns.header[index])
        return _table(columns, found, lines, self._config, ".")


def _check_time(columns: Columns, timed: list[bool], config: ColumnsConfig) -> None:
    """Without its times, a table's gaps and its order would go unnoticed."""
    if config.time is None and "time" not in columns.roles:
        for name in itertools.compress(columns.header, timed):
            raise Misfit(
                f"'{name}' looks like the time of each row. Name it as data.columns.time; or, if "
                "the rows follow each other with no gap, set data.columns.time=[]."
            )


def _table(
    columns: Columns,
    found: dict[int, Any],
    lines: np.ndarray,
    config: ColumnsConfig,
    usual: str | None,
) -> Table:
    """`found` has each used column, as an array or as a Series of text."""
    pandas, roles, values = import_extra("pandas", "logs"), dict(columns.roles), {}
    texts = {
        index: each.rename(columns.header[index].strip())
        for index, each in found.items()
        if not isinstance(each, np.ndarray)
    }
    if indices := roles.pop("episode", None):
        labels = pandas.DataFrame({i: found[i] for i in indices}, lines).replace("", None)
        groups = labels.groupby(indices, sort=False).ngroup()
        values["episode"] = groups.to_numpy(float, na_value=np.nan)
    if indices := roles.get("time"):
        parts = [texts[index] for index in indices if index in texts]
        if len(indices) > max(1, len(parts)):
            raise Misfit(f"its time is in {columns.names('time')}. Name one in data.columns.time.")
        if parts and (
            len(parts) > 1
            or cells.is_number(cells.as_digits(parts[0])).sum() * 2 < (parts[0] != "").sum()
        ):
            joined = functools.reduce(
                lambda a, b: (a + " " + b).where((a != "") & (b != ""), ""), parts
            )
            values["time"] = cells.parse_dates(joined.rename(parts[0].name), config.dates)
            del roles["time"]
    numeric = sorted({index for indices in roles.values() for index in indices} & texts.keys())
    parsed = cells.parse_numbers([texts[index] for index in numeric], config.decimal, usual)
    found = found | dict(zip(numeric, parsed, strict=True))
    for role, indices in roles.items():
        flat = [found[i].reshape(len(lines), -1 if len(lines) else 1) for i in indices]
        values[role] = np.concatenate(flat, 1, dtype=float)[:, 0 if role == "time" else slice(None)]
    return Table(values, lines)
