"""Parquet, with what Spark and pandas mean by it."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from hetero_mmoe.tables import nested


def count_chunk_rows(columns: int) -> int:
    """Returns how many rows to read at a time. A wide table gets fewer, which bounds the memory."""
    return max((1 << 16) // max(columns // 128, 1), 1)


class ParquetFile:
    storage = "parquet"

    def __init__(self, path: Path) -> None:
        with pq.ParquetFile(path) as file:
            self._path, schema, rows = path, file.schema_arrow, file.metadata.num_rows
            self._in_utc = {column.path for column in file.schema if column.physical_type == "INT96"}
        pandas = schema.pandas_metadata or {}
        self._categories = {x["field_name"] for x in pandas.get("columns", ()) if x["pandas_type"] == "categorical"}
        indexes = [x for x in pandas.get("index_columns", ()) if isinstance(x, dict) and x["name"]]
        ranges = {str(x["name"]): range(x["start"], x["stop"], x["step"]) for x in indexes}
        # A range is saved without cells. It no longer tells the rows apart once the table is cut or partitioned.
        self._ranges = {name: own for name, own in ranges.items() if len(own) == rows and name not in schema.names}
        self._fields = [(field.name, *rest) for field in schema for rest in nested.fields(field.type)]
        self.columns = [*(".".join(field) for field in self._fields), *self._ranges]

    def batches(self, positions: Sequence[int], blank_rows: bool) -> Iterator[list[pa.Array]]:
        """Yields the columns at `positions`. Each has a buffer, so those of a wide table get smaller ones."""
        stored = list(dict.fromkeys(self._fields[min(at, len(self._fields) - 1)][0] for at in positions))
        chunk_rows = count_chunk_rows(len(stored))
        options = {"pre_buffer": False, "buffer_size": 16 * chunk_rows, "coerce_int96_timestamp_unit": "us"}
        offset = 0
        with pq.ParquetFile(self._path, **options) as file:
            for batch in file.iter_batches(chunk_rows, columns=stored):
                yield [self._column(batch, at, offset) for at in positions]
                offset += len(batch)

    def _column(self, batch: pa.RecordBatch, at: int, offset: int) -> pa.Array:
        if (name := self.columns[at]) in self._ranges:
            return pa.array(self._ranges[name][offset : offset + len(batch)])
        column = nested.field(batch.column(self._fields[at][0]), self._fields[at][1:])
        if name in self._in_utc:
            return column.cast(pa.timestamp("us", "UTC"))
        return column.dictionary_encode() if name in self._categories and not column.type.num_fields else column
