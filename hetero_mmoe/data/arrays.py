"""A folder of flat arrays that are appended to once and memory-mapped from then on."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Int, Int64, Shaped

from hetero_mmoe.errors import InputError

RowNumbers = Int[np.ndarray, " rows"]
Columns = dict[str, np.ndarray]
_VALUES_AT_A_TIME = 1 << 22


def cut_short(path: Path) -> InputError:
    return InputError(f"{path} is missing or cut short. Run `train` again to prepare the data anew.")


class ArrayFolder:
    """Arrays are grouped into tables. `index` has their types and shapes, and belongs in the manifest."""

    def __init__(self, path: Path, index: dict[str, dict[str, Any]] | None = None) -> None:
        self.path, self.index = path, index or {}

    def append(self, table: str, columns: Mapping[str, np.ndarray]) -> None:
        for name, array in columns.items():
            entry = self._entry(table, name, array)
            with self.file(table, name).open("ab") as file:
                file.write(np.ascontiguousarray(array, entry["dtype"]).data)
            if array.ndim:
                entry["shape"][0] += len(array)

    def file(self, table: str, name: str) -> Path:
        return self.path / f"{table}.{name}.bin"

    def _entry(self, table: str, name: str, array: np.ndarray) -> dict[str, Any]:
        empty = {"dtype": array.dtype.newbyteorder("<").str, "shape": [0, *array.shape[1:]] if array.ndim else []}
        return self.index.setdefault(table, {}).setdefault(name, empty)

    def length(self, table: str, name: str) -> int:
        return self.index[table][name]["shape"][0]

    def read(self, table: str) -> Columns:
        return {name: _mapped(self.file(table, name), entry) for name, entry in self.index.get(table, {}).items()}


def _mapped(path: Path, entry: dict[str, Any]) -> np.ndarray:
    shape = tuple(entry["shape"])
    size = np.dtype(entry["dtype"]).itemsize * int(np.prod(shape))
    try:
        with path.open("rb") as file:  # on NFS, only opening it shows what another machine has just written
            if os.fstat(file.fileno()).st_size != size:
                raise cut_short(path)
            if not size:
                return np.empty(shape, entry["dtype"])
            return np.asarray(np.memmap(file, entry["dtype"], "r")).reshape(shape)
    except (FileNotFoundError, IsADirectoryError):
        raise cut_short(path) from None


class ArraysInMemory:
    """The same for the few rows of a request."""

    def __init__(self) -> None:
        self._tables: dict[str, Columns] = {}

    def append(self, table: str, columns: Mapping[str, np.ndarray]) -> None:
        kept = self._tables.setdefault(table, {})
        for name, array in columns.items():
            kept[name] = np.concatenate([kept[name], array], dtype=kept[name].dtype) if name in kept else array

    def length(self, table: str, name: str) -> int:
        return len(self._tables[table][name])

    def read(self, table: str) -> Columns:
        return self._tables[table]


Arrays = ArrayFolder | ArraysInMemory


@dataclass(frozen=True)
class Pool:
    """The cells of an `ids` or `vector` column. A row holds its cell's number, where 0 is an empty cell.

    A side table's cell is thus kept once, however many rows join it. A pool may continue the
    numbering of an `earlier` one: that is how rows to be scored refer to a model's side tables.
    """

    values: Shaped[np.ndarray, " items"]
    offsets: Int64[np.ndarray, " cells_and_one"]
    longest: int
    earlier: "Pool | None" = None

    @property
    def first(self) -> int:
        return self.earlier.end if self.earlier else 0

    @property
    def end(self) -> int:
        return self.first + len(self.offsets) - 1

    def lengths(self, cells: Int[np.ndarray, "*shape"]) -> Int64[np.ndarray, "*shape"]:
        local = np.maximum(cells - self.first, 0)
        own = self.offsets[local + 1] - self.offsets[local]
        return own + self.earlier.lengths(cells * (cells < self.first)) if self.earlier else own

    def take(self, cells: Int[np.ndarray, "*shape"], width: int) -> Shaped[np.ndarray, "*shape width"]:
        """The cells, cut or padded to `width`: ids with 0, vectors with NaN."""
        local = (np.maximum(cells - self.first, 0) if self.earlier else cells)[..., None]
        places = self.offsets[local] + np.arange(width)
        taken = self.values.take(places, mode="clip")
        taken[places >= self.offsets[1:][local]] = np.nan if taken.dtype.kind == "f" else 0
        if self.earlier is None:
            return taken
        is_earlier = cells < self.first
        return np.where(is_earlier[..., None], self.earlier.take(cells * is_earlier, width), taken)


class PoolWriter:
    """Appends cells to the pools of a folder."""

    def __init__(self, folder: Arrays, dtypes: Mapping[str, type], earlier: Mapping[str, Pool]) -> None:
        self._folder, self._earlier = folder, earlier
        self.longest = {slot: earlier[slot].longest if slot in earlier else 0 for slot in dtypes}
        for slot, dtype in dtypes.items():
            self._begin(slot, dtype)

    def _begin(self, slot: str, dtype: type | np.dtype) -> None:
        """Writes the empty cell, after one value so that no array is empty."""
        self._folder.append(f"pool_{slot}", {"values": np.zeros(1, dtype), "offsets": np.ones(2, np.int64)})

    def add(
        self, slot: str, values: Shaped[np.ndarray, " items"], counts: Int64[np.ndarray, " rows"]
    ) -> Int64[np.ndarray, " rows"]:
        """Returns the number of each row's cell."""
        table, filled = f"pool_{slot}", counts > 0
        last = self._folder.length(table, "offsets") - 2 + (self._earlier[slot].end if slot in self._earlier else 0)
        offsets = self._folder.length(table, "values") + np.cumsum(counts[filled])
        self._folder.append(table, {"values": values, "offsets": offsets})
        self.longest[slot] = max(self.longest[slot], int(counts.max(initial=0)))
        return np.where(filled, last + np.cumsum(filled), 0)

    def copy(self, slot: str, pool: Pool, cells: Int64[np.ndarray, " rows"]) -> Int64[np.ndarray, " rows"]:
        """Adds some cells of another pool, each once, and returns their new numbers."""
        distinct, position = np.unique(cells, return_inverse=True)
        numbers = []
        for some in np.array_split(distinct, len(distinct) * pool.longest // _VALUES_AT_A_TIME + 1):
            width = int((counts := pool.lengths(some)).max(initial=0))
            numbers.append(self.add(slot, pool.take(some, width)[np.arange(width)[None] < counts[:, None]], counts))
        return np.concatenate(numbers)[position]

    def pools(self) -> dict[str, Pool]:
        return read_pools(self._folder, self.longest, self._earlier)


class RequestPoolWriter(PoolWriter):
    """Continues a model's pools in memory. Most requests add no cell, and then read those pools as they are."""

    def __init__(self, earlier: Mapping[str, Pool]) -> None:
        super().__init__(ArraysInMemory(), {}, earlier)
        self.longest = {slot: pool.longest for slot, pool in earlier.items()}
        self._continued: set[str] = set()

    def add(
        self, slot: str, values: Shaped[np.ndarray, " items"], counts: Int64[np.ndarray, " rows"]
    ) -> Int64[np.ndarray, " rows"]:
        if slot not in self._continued:
            self._begin(slot, self._earlier[slot].values.dtype)
            self._continued.add(slot)
        return super().add(slot, values, counts)

    def pools(self) -> dict[str, Pool]:
        longest = {slot: self.longest[slot] for slot in self._continued}
        return {**self._earlier, **read_pools(self._folder, longest, self._earlier)}


def read_pools(folder: Arrays, longest: Mapping[str, int], earlier: Mapping[str, Pool]) -> dict[str, Pool]:
    return {
        slot: Pool(**folder.read(f"pool_{slot}"), longest=length, earlier=earlier.get(slot))
        for slot, length in longest.items()
    }
