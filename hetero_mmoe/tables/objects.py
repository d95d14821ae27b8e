"""Tables that a program hands over: dicts, DataFrames and Arrow. Only the columns that are asked for are converted."""

import datetime
from collections.abc import Iterator, Mapping, Sequence, Set
from typing import Any

import numpy as np
import pyarrow as pa

from hetero_mmoe.errors import InputError
from hetero_mmoe.tables import nested

Rows = Any
"""A list of dicts, a dict of columns, a dict that is one row, a pandas or Polars DataFrame, or an Arrow table."""
_MISSING = ("<NA>", "NaT", "nan")  # as NumPy and pandas print them


class ObjectTable:
    """Every row also has the cells of `common`."""

    storage = "objects"

    def __init__(self, rows: Rows, name: str, common: Mapping[str, Any] | None = None) -> None:
        common, own = {} if common is None else dict(common), columns_of(rows, name)
        lengths, taken = {len(cells) for _, cells in own}, {column for column, _ in own}
        if len(lengths) > 1:
            raise InputError(f"The columns of {name} have {min(lengths)} to {max(lengths)} cells. Make them equal.")
        if both := common.keys() & taken:
            raise InputError(f"Both {name} and `context` have {both.pop()!r}. Remove it from one.")
        levels = (
            [x for x in rows.index.names if x not in {None, *taken, *common}] if hasattr(rows, "itertuples") else []
        )
        own += [(level, rows.index.get_level_values(level)) for level in levels]
        self.name, self.length = name, lengths.pop() if lengths else len(rows)
        named = [
            x for column, cells in [*own, *((key, [x]) for key, x in common.items())] for x in _fields(column, cells)
        ]
        self.columns, self._cells = [column for column, _ in named], [cells for _, cells in named]

    def cells(self) -> dict[str, Any]:
        """Returns the columns as they were given, with one for each field of a record."""
        return dict(zip(self.columns, self._cells, strict=True))

    def batches(self, positions: Sequence[int], blank_rows: bool) -> Iterator[list[pa.Array]]:
        arrays = (as_array(self._cells[at]) for at in positions)
        yield [x if len(x) == self.length else x.take(np.zeros(self.length, np.int32)) for x in arrays]


def _fields(name: Any, cells: Any) -> list[tuple[str, Any]]:
    """A column of records, or of lists of them, as a column for each field. Any other stays as it is."""
    if isinstance(cells, pa.ChunkedArray) and cells.type.num_fields:
        column = cells.combine_chunks()
        return [(".".join([str(name), *path]), nested.field(column, path)) for path in nested.fields(column.type)]
    filled = (cell for cell in cells if cell is not None and not (isinstance(cell, list) and not cell))
    first = next(filled, None) if _holds_objects(cells) and not isinstance(cells, pa.Array | pa.ChunkedArray) else None
    if not isinstance(first[0] if isinstance(first, list) else first, Mapping):
        return [(str(name), cells)]
    records = [record for cell in cells for record in (cell if isinstance(cell, list) else [cell])]
    keys = {key: 0 for record in records if isinstance(record, Mapping) for key in record}
    return [field for key in keys for field in _fields(f"{name}.{key}", [_value(cell, key) for cell in cells])]


def _value(cell: Any, key: Any) -> Any:
    return [_value(x, key) for x in cell] if isinstance(cell, list) else cell.get(key) if hasattr(cell, "get") else None


def _holds_objects(cells: Any) -> bool:
    return getattr(getattr(cells, "dtype", None), "kind", "O") == "O"


def columns_of(rows: Rows, name: str) -> list[tuple[Any, Any]]:
    if hasattr(rows, "iloc"):  # a pandas DataFrame or one of its rows, whose cells may be anything
        if hasattr(rows, "columns"):
            return list(rows.items())
        rows = [dict(rows)]
    if isinstance(rows, Mapping):
        for column, cells in rows.items():
            if isinstance(cells, Set) or (isinstance(cells, Mapping) and not all(isinstance(x, str) for x in cells)):
                raise InputError(f"Column {column!r} of {name} is a dict or a set. Pass a list, or the DataFrame.")
        if all(hasattr(cells, "__len__") and not isinstance(cells, str | bytes | Mapping) for cells in rows.values()):
            return list(rows.items())
        rows = [rows]
    if isinstance(rows, list | tuple) and all(isinstance(row, Mapping) for row in rows):
        return [(column, [row.get(column) for row in rows]) for column in {key: 0 for row in rows for key in row}]
    if hasattr(rows, "__arrow_c_stream__"):
        table = pa.table(rows)
        return list(zip(table.column_names, table.columns, strict=True))
    raise InputError(f"{name} cannot be a {type(rows).__name__}. Pass dicts, a DataFrame or an Arrow table.")


def as_array(cells: Any) -> pa.Array:
    if isinstance(cells, pa.Array | pa.ChunkedArray):
        array = cells
    elif getattr(cells, "ndim", 1) > 1:
        array = as_array(list(cells))
    else:
        try:
            array = _as_text(cells) if _is_mixed(cells) else pa.array(cells, from_pandas=True)
        except (pa.ArrowException, OverflowError, TypeError):
            array = _as_text(cells)
    if array.type in (pa.string_view(), pa.string()) and isinstance(array, pa.ChunkedArray):
        array = array.cast(pa.large_string())  # which can hold over 2 GB in one piece
    return array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array


def _is_mixed(cells: Any) -> bool:
    """Returns whether the cells differ in type. Arrow would turn a number among datetimes into a moment of 1970."""
    if not _holds_objects(cells):
        return False
    types = set(map(type, cells)) - {type(None)}
    if len(types) == 1 and issubclass(next(iter(types)), datetime.datetime):
        return len({cell.tzinfo is None for cell in cells if cell is not None}) > 1
    return len(types) > 1 and types != {int, float}


def _as_text(cells: Any) -> pa.Array:
    """Returns the cells as text, to be read like those of a CSV file."""
    texts = (str(cell.tolist() if isinstance(cell, np.ndarray) else cell) for cell in cells)
    gaps = (cell is None or (not isinstance(cell, str) and str(cell) in _MISSING) for cell in cells)
    return pa.array([None if gap else text for gap, text in zip(gaps, texts, strict=True)], pa.large_string())
