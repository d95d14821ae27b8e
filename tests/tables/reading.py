"""Reads test inputs as the commands do."""

import pyarrow as pa

from hetero_mmoe.tables.chunk import Chunk
from hetero_mmoe.tables.notation import Notation
from hetero_mmoe.tables.reader import Reader, Source


def chunk(column, storage="text", **settings):
    """One column, which is called x."""
    cells = column if isinstance(column, pa.Array) else pa.array(column)
    return Chunk({"x": cells}, "t.csv", 0, Notation(**settings), storage)


def chunks(path, *names, columns=(), **settings):
    return list(Reader(Source(str(path), columns, Notation(**settings), names)).read(names, numbers=names))


def ids_in(path, column="id", **settings):
    return [cell for part in chunks(path, column, **settings) for cell in part.ids(column).to_pylist()]
