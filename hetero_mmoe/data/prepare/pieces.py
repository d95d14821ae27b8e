"""Arrays that several machines fill. Each writes files of its own, which one of them then checks and joins.

On NFS, machines that write ranges of one file overwrite each other's pages, and a later checksum would not show it.
"""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash

from hetero_mmoe.data.arrays import ArrayFolder
from hetero_mmoe.storage import files

_BYTES_AT_A_TIME = 1 << 22


class Piece(NamedTuple):
    """A file with some consecutive rows of one array."""

    table: str
    column: str
    rows: range
    dtype: str
    row_shape: tuple[int, ...]
    path: Path
    checksum: str  # of the bytes as the writer had them in memory


class PieceWriter(ArrayFolder):
    """Takes the rows of some ranges of a table, in order. It reads the store's folder, and writes under `scratch`.

    Each has a new folder, so a task that Spark tries again, or runs twice, disturbs nothing.
    """

    def __init__(self, store: ArrayFolder, scratch: Path, ranges: Sequence[range]) -> None:
        super().__init__(store.path, store.index)
        self._folder = scratch / f"pieces-{os.urandom(8).hex()}"
        self._folder.mkdir()
        self._unfilled = [rows for rows in ranges if rows]
        self._rows_in_first = 0  # of the first unfilled range
        self._hashes: dict[tuple[str, str, range], xxhash.xxh3_64] = {}

    def append(self, table: str, columns: Mapping[str, np.ndarray]) -> None:
        start = 0
        total = len(next(iter(columns.values())))
        while start < total:
            rows = self._unfilled[0]
            stop = min(total, start + len(rows) - self._rows_in_first)
            for name, array in columns.items():
                data = np.ascontiguousarray(array[start:stop], self._entry(table, name, array)["dtype"]).data
                self._hashes.setdefault((table, name, rows), xxhash.xxh3_64()).update(data)
                with self._file(table, name, rows).open("ab") as file:
                    file.write(data)
            self._rows_in_first += stop - start
            if self._rows_in_first == len(rows):
                self._unfilled.pop(0)
                self._rows_in_first = 0
            start = stop

    def pieces(self) -> list[Piece]:
        assert not self._unfilled, "Some rows were not written."
        found = []
        for (table, name, rows), state in self._hashes.items():
            entry = self.index[table][name]
            path = self._file(table, name, rows)
            found.append(Piece(table, name, rows, entry["dtype"], tuple(entry["shape"][1:]), path, state.hexdigest()))
        return found

    def _file(self, table: str, name: str, rows: range) -> Path:
        return self._folder / f"{table}.{name}.{rows.start}"


def join_pieces(store: ArrayFolder, pieces: Sequence[Piece]) -> dict[str, Any]:
    """Adds all the pieces of one array to the rows that the store has of it, and returns its entry for the index."""
    ordered = sorted(pieces, key=lambda piece: piece.rows.start)
    first = ordered[0]
    path = store.file(first.table, first.column)
    rows = first.rows.start
    with files.atomic(path) as partial, partial.open("wb") as joined:
        if rows:  # a count, and not the whole file, which an earlier attempt may have joined already
            joined.write(np.memmap(path, first.dtype, "r", shape=(rows, *first.row_shape)).data)
        for piece in ordered:
            assert (piece.rows.start, piece.dtype, piece.row_shape) == (rows, first.dtype, first.row_shape), piece
            state = xxhash.xxh3_64()
            with piece.path.open("rb") as file:
                while block := file.read(_BYTES_AT_A_TIME):
                    state.update(block)
                    joined.write(block)
            if state.hexdigest() != piece.checksum:
                raise OSError(f"{piece.path} does not hold what was written to it, so the shared disk has lost data")
            rows = piece.rows.stop
    return {"dtype": first.dtype, "shape": [rows, *first.row_shape]}
