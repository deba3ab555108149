"""Numbers and times from the text of cells. A pandas Series of them is indexed by line."""

import warnings
from typing import Any

import numpy as np

from dreamer.data.episodes import Misfit
from dreamer.errors import import_extra

BLANKS = ("", "-", "na", "n/a", "#n/a", "nan", "-nan", "nat", "null", "none")
NUMBER = {  # By the decimal mark. The other one may group thousands.
    mark: rf"[-+]?((([1-9]\d{{0,2}}(\{group}\d{{3}})+|\d+)(\{mark}\d*)?|\{mark}\d+)(e[-+]?\d+)?"
    r"|inf|infinity)"
    for mark, group in (".,", ",.")
}
NO_MONTH = r"(1[3-9]|[23]\d)"
MARKS = {"point": ".", "comma": ","}


def tidied(cells: Any) -> Any:
    """Stripped, with nothing in a blank cell."""
    cells = cells.fillna("").str.strip()
    return cells.mask(cells.str.lower().isin(BLANKS), "")


def as_digits(cells: Any) -> Any:
    """Without the spaces or apostrophes that group thousands, and with flags as 0 and 1."""
    cells = cells.str.lower().str.replace("−", "-")
    cells = cells.str.replace("(\\d)[ '’\u00a0\u202f](\\d{3})", r"\1\2", regex=True)
    return cells.mask(cells == "true", "1").mask(cells == "false", "0")


def is_number(digits: Any, marks: str = ".,") -> Any:
    either = "|".join(NUMBER[mark] for mark in marks)
    return digits.str.fullmatch(f"({either})")  # Older pandas anchors a bare | only at its ends.


def parse_numbers(columns: list[Any], decimal: str, usual: str | None) -> list[np.ndarray]:
    """With NaN for blanks. All share a decimal mark, which is the `usual` one if both would do."""
    marks, digits = MARKS.get(decimal, ".,"), list(map(as_digits, columns))
    for cells, own in zip(columns, digits, strict=True):
        fitting = {mark: is_number(own, mark) | (own == "") for mark in marks}
        if not any(fits.all() for fits in fitting.values()):
            line = max(fitting.values(), key=lambda fits: fits.sum()).idxmin()
            raise Misfit(
                f"{_cell(cells, line)}, which is not a number like the others. Correct it, or "
                "leave the cell blank."
            )
        marks = "".join(mark for mark, fits in fitting.items() if fits.all())
    for cells, own in zip(columns, digits, strict=True) if len(marks) > 1 else ():
        if (marked := own.str.contains("," if usual else "[.,]")).any():
            raise Misfit(
                f"{_cell(cells, marked.idxmax())}, whose mark may be decimal or group thousands. "
                "Set data.columns.decimal=point or data.columns.decimal=comma."
            )
    group = "," if marks[0] == "." else "."
    texts = (own.str.replace(group, "").str.replace(",", ".") for own in digits)
    return [
        own.mask(own == "").astype("float64[pyarrow]").to_numpy(float, na_value=np.nan)
        for own in texts
    ]


def parse_dates(cells: Any, order: str) -> np.ndarray:
    """Seconds, with NaN for blanks. `order` is as `data.columns.dates`."""
    pandas = import_extra("pandas", "logs")
    given = cells[cells != ""]

    def attempt(**how: Any) -> Any:
        return pandas.to_datetime(given, errors="coerce", utc=True, **how)

    orders = [True, False] if order == "auto" else [order == "day_first"]
    if given.str.match(r"\d{4}\D").all():  # No one writes the day between the year and the month.
        orders = [False]
    elif given.str.match(f"{NO_MONTH}[-/.]").any():
        orders = [True]
    elif given.str.match(rf"\d\d?[-/.]{NO_MONTH}[-/.]").any():
        orders = [False]
    with warnings.catch_warnings(action="ignore"):  # That it parses each cell by itself.
        readings = [attempt(format="ISO8601")]
        for spelling in (None, "mixed"):  # That of the first cell, and failing that each its own.
            if all(each.isna().any() for each in readings):
                readings = [attempt(format=spelling, dayfirst=first) for first in orders]
    whole = [seconds(each) for each in readings if each.notna().all()]
    if not whole:
        raise Misfit(
            f"{_cell(cells, readings[0].isna().idxmax())}, which is not a time. Correct it, or "
            "remove the row."
        )
    if not np.allclose(whole[0], whole[-1], rtol=0):  # Within one day, either will do.
        line = given.index[np.argmax(whole[0] != whole[-1])]
        raise Misfit(
            f"{_cell(cells, line)}, in which either the day or the month may come first. Set "
            "data.columns.dates=day_first or data.columns.dates=month_first."
        )
    times = np.full(len(cells), np.nan)
    times[(cells != "").to_numpy()] = whole[0]
    return times


def seconds(times: Any) -> np.ndarray:
    """Since the earliest."""
    return (times - times.min()).dt.total_seconds().to_numpy(float, na_value=np.nan)


def _cell(cells: Any, line: int) -> str:
    return f"line {line} has '{cells[line]:.40}' under '{cells.name}'"
