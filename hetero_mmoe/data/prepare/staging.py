"""A scratch DuckDB database, where rows wait to be sorted without having to fit in memory."""

import contextlib
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import duckdb
import pyarrow as pa

from hetero_mmoe.data.arrays import Columns

_MEMORY_LIMIT = "1GB"
_ROWS_AT_A_TIME, _FEWEST_TO_INSERT = 1 << 17, 1 << 15


class Staging:
    """Table and column names are the package's own, never a user's."""

    def __init__(self, connection: duckdb.DuckDBPyConnection) -> None:
        self._connection = connection
        self._tables: set[str] = set()
        self._waiting: dict[str, list[pa.Table]] = {}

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
            self._connection.register("incoming", pa.concat_tables(parts, promote_options="permissive"))
            verb = f"INSERT INTO {table} BY NAME" if table in self._tables else f"CREATE TABLE {table} AS"
            self._connection.execute(f"{verb} SELECT * FROM incoming")
            self._connection.unregister("incoming")
            self._tables.add(table)

    def row(self, query: str) -> tuple[Any, ...]:
        """The first row of the result, or () if it has none."""
        self._flush()
        return next(iter(self._connection.execute(query).fetchall()), ())

    def batches(self, query: str) -> pa.RecordBatchReader:
        self._flush()
        return self._connection.sql(query).to_arrow_reader(_ROWS_AT_A_TIME)

    def columns(self, query: str) -> Iterator[Columns]:
        for batch in self.batches(query):
            yield {name: batch[name].to_numpy(zero_copy_only=False) for name in batch.schema.names}


@contextlib.contextmanager
def staging(parent: Path) -> Iterator[Staging]:
    with tempfile.TemporaryDirectory(dir=parent) as scratch:
        settings: dict[str, Any] = {"memory_limit": _MEMORY_LIMIT, "preserve_insertion_order": False}
        try:
            with contextlib.closing(
                duckdb.connect(str(Path(scratch) / "staging.duckdb"), config=settings)
            ) as connection:
                connection.execute("SET enable_progress_bar = false")
                yield Staging(connection)
        except (duckdb.IOException, duckdb.TransactionException, duckdb.FatalException) as error:
            raise OSError(f"sorting in {parent} failed: {str(error).splitlines()[0]}") from None
        except (duckdb.InterruptException, RuntimeError) as error:
            if "interrupted" not in str(error).lower():
                raise
            raise KeyboardInterrupt from None
