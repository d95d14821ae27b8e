"""A DataFrame or an Arrow table in the place of a file. It is read by the rules of Parquet, so both give one result."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from typing import Any

import pyarrow as pa
import xxhash

from hetero_mmoe.storage import files
from hetero_mmoe.tables.header import folded
from hetero_mmoe.tables.objects import ObjectTable, as_array
from hetero_mmoe.tables.parquet import count_chunk_rows


class FrameTable(ObjectTable):
    """A whole table in memory. Unlike the few rows of a request, it shows how its times were rounded, as a file does.

    Args:
        frame: A pandas or Polars DataFrame, an Arrow table, or anything else that `ObjectTable` takes.
        key: The argument or the description's key under which it was given. Messages name it by that.
    """

    storage = "parquet"

    def __init__(self, frame: Any, key: str) -> None:
        super().__init__(frame, f"the frame `{key}`")
        self._arrays: dict[int, pa.Array] = {}

    def batches(self, positions: Sequence[int], blank_rows: bool) -> Iterator[list[pa.Array]]:
        arrays = [self._convert_column(position) for position in positions]
        chunk_rows = count_chunk_rows(len(positions))
        for start in range(0, self.length, chunk_rows):
            yield [array.slice(start, chunk_rows) for array in arrays]

    def digest(self, among: Set[str] | None = None) -> str:
        """Returns a hash of the columns' names, types and cells: of all, or of those `among` some folded names."""
        state = xxhash.xxh3_128()
        for position, name in enumerate(self.columns):
            if among is not None and folded(name) not in among:
                continue
            state.update(repr(name).encode())
            column = pa.record_batch({"cells": self._convert_column(position)})
            stream = pa.BufferOutputStream()
            with pa.ipc.new_stream(stream, column.schema) as writer:  # a stream includes a categorical's categories
                writer.write_batch(column)
            state.update(stream.getvalue())
        return state.hexdigest()

    def _convert_column(self, position: int) -> pa.Array:
        """Preparing reads a table several times, and converting Python objects is slow, so the result is kept."""
        if position not in self._arrays:
            self._arrays[position] = as_array(self.cells(position))
        return self._arrays[position]


Location = str | FrameTable
"""Where a table is: in a file, a folder or a glob, or in memory."""


def is_frame(value: object) -> bool:
    """Asks the class, so that no DataFrame library is imported, and a lazy frame computes nothing."""
    return hasattr(type(value), "columns")


def locate(table: Any, key: str) -> Location:
    """Returns the location of a table that a caller gave as the argument `key`: a path, or rows in memory."""
    if isinstance(table, FrameTable):
        return table
    if isinstance(table, str | os.PathLike):
        return str(files.expand_path(table))
    return FrameTable(table, key)


def locate_all(tables: Any, key: str) -> list[Location] | None:
    """Does the same for an argument that takes one table or a list of them. None stays None, unlike an empty list."""
    if tables is None:
        return None
    is_list_of_tables = isinstance(tables, Sequence) and all(map(_is_table, tables))
    if isinstance(tables, str) or not is_list_of_tables:
        return [locate(tables, key)]
    return [locate(table, f"{key}[{i}]") for i, table in enumerate(tables)]


def _is_table(value: object) -> bool:
    """A dict in a list is one row, and no table."""
    return isinstance(value, str | os.PathLike | FrameTable) or is_frame(value)


def are_rows(value: object) -> bool:
    """Tells a table from a collection of ids, for an argument that takes either."""
    starts_with_a_row = isinstance(value, list | tuple) and bool(value) and isinstance(value[0], Mapping)
    return starts_with_a_row or is_frame(value) or isinstance(value, Mapping)


def tabulate_ids(ids: Any, column: str, key: str) -> FrameTable:
    """Returns one id, or any collection of them, as a table with that one column."""
    return FrameTable({column: list_ids(ids)}, key)


def list_ids(ids: Any) -> Any:
    """Returns one id, or any collection of them, as a column's cells. An array stays one, and so keeps its type."""
    if isinstance(ids, str | bytes) or not isinstance(ids, Iterable):
        return [ids]
    has_type = hasattr(ids, "dtype") or isinstance(ids, pa.Array | pa.ChunkedArray)
    return ids if has_type else list(ids)
