"""Tables that a program hands over: dicts, DataFrames and Arrow. Only the columns that are asked for are converted."""

import collections
import datetime
import math
import struct
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from hetero_mmoe.errors import InputError
from hetero_mmoe.tables import nested

RawRows = Any
"""A list of dicts, a dict of columns, a dict that is one row, a pandas or Polars DataFrame, or an Arrow table."""
_SCALARS = frozenset({str, int, float, bool})
_MISSING = ("<NA>", "NaT", "nan")  # as NumPy and pandas print them


class _Column(NamedTuple):
    """A column that is gathered only when it is read: records with many different keys have many sparse columns."""

    source: Any
    path: tuple[Any, ...] = ()  # the keys that lead from a cell of `source` to this column's cell

    def cells(self) -> Any:
        cells = self.source
        for key in self.path:
            # A plain dict is by far the commonest, and a call for each cell would slow every request.
            cells = [cell.get(key) if type(cell) is dict else _value(cell, key) for cell in cells]
        return cells


class ObjectTable:
    """Every row also has the cells of `common`."""

    storage = "objects"

    def __init__(self, rows: RawRows, name: str, common: Mapping[str, Any] | None = None) -> None:
        common = {} if common is None else dict(common)
        self.name = name
        if _are_records(rows):
            given = _cells_by_key(rows)
            names = set(given)
            self.length = len(rows)
            fields = [x for key, cells in given.items() for x in _record_fields(str(key), _Column(rows, (key,)), cells)]
        else:
            columns = columns_of(rows, name)
            names = {column for column, _ in columns}
            lengths = {len(cells) for _, cells in columns}
            if len(lengths) > 1:
                raise InputError(f"The columns of {name} have {min(lengths)} to {max(lengths)} cells. Make them equal.")
            self.length = lengths.pop() if lengths else len(rows)
            if hasattr(rows, "itertuples"):
                levels = [level for level in rows.index.names if level not in {None, *names, *common}]
                columns += [(level, rows.index.get_level_values(level)) for level in levels]
            fields = [field for column, cells in columns for field in _fields(column, cells)]
        if both := common.keys() & names:
            raise InputError(f"Both {name} and `context` have {both.pop()!r}. Remove it from one.")
        for column, cell in common.items():
            cells = [cell]
            fields += _record_fields(str(column), _Column(cells), cells)
        self.columns = [column for column, _ in fields]
        self._columns = [column for _, column in fields]

    def cells(self, position: int) -> Any:
        """Returns one of the `columns`, with its cells as they were given."""
        return self._columns[position].cells()

    def batches(self, positions: Sequence[int], blank_rows: bool) -> Iterator[list[pa.Array]]:
        arrays = (as_array(self.cells(at)) for at in positions)
        yield [x if len(x) == self.length else _repeat(x, self.length) for x in arrays]


def _repeat(cell: pa.Array, count: int) -> pa.Array:
    if cell.type in (pa.string(), pa.int64()):  # as the user and the time usually are. `take` is slow to start
        return pa.repeat(cell[0], count)
    return cell.take(np.zeros(count, np.int32))


def _fields(name: Any, cells: Any) -> list[tuple[str, _Column]]:
    """A column of records, or of lists of them, as a column for each field. Any other stays as it is."""
    if isinstance(cells, pa.ChunkedArray) and cells.type.num_fields:
        column = cells.combine_chunks()
        paths = nested.fields(column.type)
        return [(".".join([str(name), *path]), _Column(nested.field(column, path))) for path in paths]
    if isinstance(cells, pa.Array | pa.ChunkedArray) or not _holds_objects(cells):
        return [(str(name), _Column(cells))]
    return _record_fields(str(name), _Column(cells), cells)


def _record_fields(name: str, column: _Column, given: Any) -> list[tuple[str, _Column]]:
    """Returns the fields of a column of Python objects. `given` are its cells, of which empty ones may be left out."""
    if type(next(iter(given), None)) in _SCALARS:
        return [(name, column)]
    first = next((item for item in _items(given) if item is not None), None)
    if not isinstance(first, Mapping):
        return [(name, column)]
    fields = []
    for key, cells in _cells_by_key(item for item in _items(given) if isinstance(item, Mapping)).items():
        fields += _record_fields(f"{name}.{key}", _Column(column.source, (*column.path, key)), cells)
    return fields


def _items(cells: Iterable[Any]) -> Iterator[Any]:
    for cell in cells:
        yield from cell if isinstance(cell, list) else [cell]


def _cells_by_key(records: Iterable[Mapping[Any, Any]]) -> dict[Any, list[Any]]:
    """Returns only the cells that the records have, so that the cost does not grow with records times keys."""
    cells = collections.defaultdict(list)
    for record in records:
        for key, cell in record.items():
            cells[key].append(cell)
    return cells


def _are_records(rows: RawRows) -> bool:
    return isinstance(rows, list | tuple) and all(isinstance(row, (dict, Mapping)) for row in rows)


def _value(cell: Any, key: Any) -> Any:
    return [_value(x, key) for x in cell] if isinstance(cell, list) else cell.get(key) if hasattr(cell, "get") else None


def _holds_objects(cells: Any) -> bool:
    return getattr(getattr(cells, "dtype", None), "kind", "O") == "O"


def columns_of(rows: RawRows, name: str) -> list[tuple[Any, Any]]:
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
    if _are_records(rows):
        return [(column, [row.get(column) for row in rows]) for column in {key: 0 for row in rows for key in row}]
    if hasattr(rows, "__arrow_c_stream__"):
        table = pa.table(rows)
        return list(zip(table.column_names, table.columns, strict=True))
    raise InputError(f"{name} cannot be a {type(rows).__name__}. Pass dicts, a DataFrame or an Arrow table.")


def as_array(cells: Any) -> pa.Array:
    array = _wrap_plain_cell(cells[0]) if type(cells) is list and len(cells) == 1 else None
    if array is not None:
        return array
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


def _wrap_plain_cell(cell: Any) -> pa.Array | None:
    """Returns text or a number as an array, else None. Most of a request's columns are one, and `pa.array` is slow."""
    if type(cell) is str and cell.isascii():
        offsets = pa.py_buffer(struct.pack("=ii", 0, len(cell)))
        return pa.Array.from_buffers(pa.string(), 1, [None, offsets, pa.py_buffer(cell.encode())])
    if type(cell) is int and abs(cell) < 2**63:
        return pa.Array.from_buffers(pa.int64(), 1, [None, pa.py_buffer(struct.pack("=q", cell))])
    if type(cell) is float and not math.isnan(cell):
        return pa.Array.from_buffers(pa.float64(), 1, [None, pa.py_buffer(struct.pack("=d", cell))])
    return None


def _is_mixed(cells: Any) -> bool:
    """Returns whether the cells differ in type. Arrow would turn a number among datetimes into a moment of 1970."""
    if getattr(cells, "dtype", np.dtype(object)) != np.dtype(object):
        return False
    types = set(map(type, cells)) - {type(None)}
    if len(types) > 1:  # one of them may only be that of a gap, such as the NaN that a merge puts among lists
        cells = [cell for cell in cells if not _is_gap(cell)]
        types = set(map(type, cells))
    if len(types) == 1 and issubclass(next(iter(types)), datetime.datetime):
        return len({cell.tzinfo is None for cell in cells if cell is not None}) > 1
    return len(types) > 1 and types != {int, float}


def _is_gap(cell: Any) -> bool:
    if cell is None:
        return True
    return not isinstance(cell, str | list | np.ndarray) and str(cell) in _MISSING


def _as_text(cells: Any) -> pa.Array:
    """Returns the cells as text, to be read like those of a CSV file."""
    return pa.array([None if _is_gap(cell) else _write_cell(cell) for cell in cells], pa.large_string())


def _write_cell(cell: Any) -> str:
    """Inside a list, NumPy's scalars would be written with their types, as in `[np.str_('a')]`."""
    if isinstance(cell, list | tuple | np.ndarray) and getattr(cell, "ndim", 1) > 0:
        return str([item.item() if isinstance(item, np.generic) else item for item in cell])
    return str(cell)
