"""A scratch DuckDB database, where rows wait to be sorted without having to fit in memory."""

import contextlib
import math
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import duckdb
import pyarrow as pa

from hetero_mmoe.cores import usable_cores
from hetero_mmoe.data.arrays import Columns

_MEMORY_BYTES = 1_000_000_000
_ROWS_AT_A_TIME = 1 << 17
_CELLS_AT_A_TIME = 1 << 24
_FEWEST_TO_INSERT = 1 << 15


def _bytes_for_a_thread(columns: int, staged_bytes: int) -> int:
    """Returns the memory that each of DuckDB's threads needs for a sort, however much is spilled to disk.

    A thread holds row groups of the widest table. In the merge it also holds a few blocks of every sorted run, and
    the less memory it has, the more runs there are: hence the square root.
    """
    for_row_groups = 4_000_000 * columns
    for_the_merge = math.isqrt(8_000_000 * staged_bytes)
    return max(_MEMORY_BYTES // 4, for_row_groups, for_the_merge)


class Staging:
    """Table and column names are the package's own, never a user's."""

    def __init__(self, connection: duckdb.DuckDBPyConnection, cores: int) -> None:
        self._connection = connection
        self._cores = cores
        self._most_columns = 1
        self._staged_bytes = 0
        self._tables: set[str] = set()
        self._waiting: dict[str, list[pa.Table]] = {}
        self._share_memory()

    def __contains__(self, table: str) -> bool:
        return table in self._tables or table in self._waiting

    def insert(self, table: str, columns: Mapping[str, Any]) -> None:
        """Adds rows. Those of small parts wait for each other, since a statement takes milliseconds for any number."""
        self._waiting.setdefault(table, []).append(pa.table(dict(columns)))
        if sum(map(len, self._waiting[table])) >= _FEWEST_TO_INSERT:
            self._flush()

    def _flush(self) -> None:
        while self._waiting:
            table, parts = self._waiting.popitem()
            incoming = pa.concat_tables(parts, promote_options="permissive")
            self._most_columns = max(self._most_columns, incoming.num_columns)
            self._staged_bytes += incoming.nbytes
            self._share_memory()
            self._connection.register("incoming", incoming)
            verb = f"INSERT INTO {table} BY NAME" if table in self._tables else f"CREATE TABLE {table} AS"
            self._connection.execute(f"{verb} SELECT * FROM incoming")
            self._connection.unregister("incoming")
            self._tables.add(table)

    def _share_memory(self) -> None:
        """Allows as many threads as the memory has room for. The limit rises only if a single one needs more."""
        needed = _bytes_for_a_thread(self._most_columns, self._staged_bytes)
        limit = max(_MEMORY_BYTES, needed)
        self._connection.execute(f"SET threads = {min(self._cores, limit // needed)}; SET memory_limit = '{limit}B'")

    def row(self, query: str) -> tuple[Any, ...]:
        """The first row of the result, or () if it has none."""
        self._flush()
        return next(iter(self._connection.execute(query).fetchall()), ())

    def batches(self, query: str) -> pa.RecordBatchReader:
        self._flush()
        rows = min(_ROWS_AT_A_TIME, _CELLS_AT_A_TIME // self._most_columns)
        return self._connection.sql(query).to_arrow_reader(rows)

    def columns(self, query: str) -> Iterator[Columns]:
        for batch in self.batches(query):
            yield {name: batch[name].to_numpy(zero_copy_only=False) for name in batch.schema.names}


@contextlib.contextmanager
def staging(parent: Path, cores: int | None = None) -> Iterator[Staging]:
    """Yields an empty database under `parent`. It may use `cores`, or else all of the process's."""
    with tempfile.TemporaryDirectory(dir=parent) as scratch:
        settings: dict[str, Any] = {"threads": 1, "preserve_insertion_order": False}
        try:
            with contextlib.closing(
                duckdb.connect(str(Path(scratch) / "staging.duckdb"), config=settings)
            ) as connection:
                connection.execute("SET enable_progress_bar = false")
                yield Staging(connection, cores or usable_cores())
        except duckdb.OutOfMemoryException:
            raise MemoryError from None
        except (duckdb.IOException, duckdb.TransactionException, duckdb.FatalException) as error:
            raise OSError(f"sorting in {parent} failed: {str(error).splitlines()[0]}") from None
        except (duckdb.InterruptException, RuntimeError) as error:
            if "interrupted" not in str(error).lower():
                raise
            raise KeyboardInterrupt from None
