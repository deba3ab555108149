"""Columns of Parquet files as arrays."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from dreamer.data.episodes import Misfit
from dreamer.errors import DreamerError, import_extra


@contextmanager
def opened_parquet(file: Path) -> Iterator[Any]:
    arrow, parquet = import_extra("pyarrow", "logs"), import_extra("pyarrow.parquet", "logs")
    try:
        with parquet.ParquetFile(file) as opened:
            yield opened
    except (OSError, arrow.ArrowException) as error:
        raise DreamerError(
            f"Cannot read {file} as Parquet ({' '.join(str(error).split())}). Copy or save it "
            "again, or move it out of the folder."
        ) from None


def column_values(table: Any, name: str) -> np.ndarray:
    """[N, ...], with an axis for each level of lists, and NaN for what is null."""
    values, levels = table[name].combine_chunks(), []
    values = getattr(values, "storage", values)  # Of an extension type, such as a tensor.
    while hasattr(values, "value_lengths"):
        lengths = values.value_lengths().drop_null().unique().to_pylist()
        if len(lengths) != 1:
            raise Misfit(f"'{name}' has lists of lengths {lengths[:3]}. Save them equally long.")
        levels.append((values.is_valid().to_numpy(zero_copy_only=False), lengths[0]))
        values = values.flatten()
    if not str(values.type).startswith(
        ("int", "uint", "bool", "float", "double", "half", "dec", "null")
    ):
        raise Misfit(f"'{name}' holds {values.type} values. Save numbers, or leave it out.")
    whole = str(values.type).startswith(("int", "uint")) and not values.null_count
    array = (values if whole else values.cast("float64")).to_numpy(zero_copy_only=False)
    for valid, length in reversed(levels):
        array = array.reshape(valid.sum(), length, *array.shape[1:])
        if not valid.all():
            given, array = array, np.full((len(valid), *array.shape[1:]), np.nan)
            array[valid] = given
    return array
