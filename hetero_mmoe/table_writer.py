"""Writes a table batch by batch, as Parquet or CSV by its name. The file appears when it is whole."""

import contextlib
import re
from collections.abc import Callable, Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

from hetero_mmoe import files, outputs
from hetero_mmoe.errors import InputError

_FORMULA = re.compile(r"(?![-+][0-9.]+\Z)\s*[-+=@]")  # a signed number is none


def without_formula(text: str) -> str:
    """Returns the text, after an apostrophe if a spreadsheet would run it."""
    return f"'{text}" if _FORMULA.match(text) else text


def check_name(path: Path) -> None:
    if not path.name.lower().endswith((".csv", ".csv.gz", ".parquet")) or path.is_dir():
        raise InputError(f"Cannot write a table to {path}. Name a file that ends in .csv, .csv.gz or .parquet.")


@contextlib.contextmanager
def table_writer(path: Path, schema: pa.Schema) -> Iterator[Callable[[pa.RecordBatch], None]]:
    check_name(path)
    outputs.check_table(path, schema.names)
    with files.atomic(path) as partial:
        if path.suffix.lower() == ".parquet":
            with pq.ParquetWriter(partial, schema) as parquet:
                yield parquet.write_batch
        else:
            flat = _without_lists(pa.RecordBatch.from_pylist([], schema)).schema
            with pa.output_stream(partial) as stream, pyarrow.csv.CSVWriter(stream, flat) as text:
                yield lambda batch: text.write_batch(_without_lists(batch))


def _without_lists(batch: pa.RecordBatch) -> pa.RecordBatch:
    """Lists become `a|b`, which the reader takes for the same thing."""
    columns = [
        pc.binary_join(column.cast(pa.list_(pa.string())), "|") if pa.types.is_nested(column.type) else column
        for column in batch.columns
    ]
    return pa.record_batch(columns, names=batch.schema.names)
