"""Writes a table batch by batch, as Parquet or CSV by its name. The file appears when it is whole."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

from hetero_mmoe.errors import InputError
from hetero_mmoe.storage import files, outputs
from hetero_mmoe.tables.formulas import FormulaGuard

WriteBatch = Callable[[pa.RecordBatch], None]


def check_name(path: Path) -> None:
    if not path.name.lower().endswith((".csv", ".csv.gz", ".parquet")) or path.is_dir():
        raise InputError(f"Cannot write a table to {path}. Name a file that ends in .csv, .csv.gz or .parquet.")


@contextlib.contextmanager
def table_writer(path: Path, schema: pa.Schema, notify: Callable[[str], object] = print) -> Iterator[WriteBatch]:
    """Replaces only an earlier table with these columns. `notify` hears of cells that a CSV file has had to change."""
    check_name(path)
    outputs.check_table(path, schema.names)
    if path.suffix.lower() == ".parquet":
        with files.atomic(path) as partial, pq.ParquetWriter(partial, schema) as parquet:
            yield parquet.write_batch
    else:
        with csv_writer(path, schema, "An output that ends in .parquet keeps them as they are.", notify) as write:
            yield write


@contextlib.contextmanager
def csv_writer(path: Path, schema: pa.Schema, remedy: str, notify: Callable[[str], object]) -> Iterator[WriteBatch]:
    """Writes a file that is safe in a spreadsheet. The `remedy` names a format that needs no such care."""
    guard = FormulaGuard()
    header = guard.disarm(schema.names)

    def convert_cells(batch: pa.RecordBatch) -> pa.RecordBatch:
        return pa.record_batch([guard.disarm_column(_join_lists(column)) for column in batch.columns], names=header)

    flat = convert_cells(pa.RecordBatch.from_pylist([], schema)).schema
    with files.atomic(path) as partial, pa.output_stream(partial) as stream, pyarrow.csv.CSVWriter(stream, flat) as csv:
        yield lambda batch: csv.write_batch(convert_cells(batch))
    guard.report(str(path), remedy, notify)


def _join_lists(column: pa.Array) -> pa.Array:
    """Lists become `a|b`, which the reader takes for the same thing."""
    return pc.binary_join(column.cast(pa.list_(pa.string())), "|") if pa.types.is_nested(column.type) else column
