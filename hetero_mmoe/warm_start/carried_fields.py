"""Reads the events and rows of an earlier store as those of a new one, whose description may have other fields."""

import dataclasses
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from jaxtyping import Int64

from hetero_mmoe.data.arrays import Columns, PoolWriter
from hetero_mmoe.data.description import Description
from hetero_mmoe.data.prepare.join import Join
from hetero_mmoe.data.prepare.rows import POOLED, blank
from hetero_mmoe.data.store import Store
from hetero_mmoe.errors import InputError

_ROWS_AT_A_TIME = 1 << 18


def read_in_parts(table: Columns, rows: Int64[np.ndarray, " rows"] | None = None) -> Iterator[Columns]:
    """Yields those rows of a stored table, or all of them, a part at a time. Each has its number as `row`."""
    if rows is None:
        rows = np.arange(len(table["user"]))
    for start in range(0, len(rows), _ROWS_AT_A_TIME):
        part = rows[start : start + _ROWS_AT_A_TIME]
        yield {name: column[part] for name, column in table.items()} | {"row": part}


@dataclasses.dataclass(frozen=True)
class FieldCarrier:
    """From the `earlier` store to the one that is being built, which has the `description`, `sides` and `pools`."""

    earlier: Store
    description: Description
    sides: Sequence[Columns]
    pools: PoolWriter

    def carry(self, rows: Columns, names: Iterable[str]) -> Columns:
        """Returns fields of earlier rows or events, under the new store's slots.

        A field that they lack, or had as another kind, comes from the new side tables, or else is missing.
        """
        before = self.earlier.description
        stored = {name: rows[before.slot(name)] for name in before.kinds if before.slot(name) in rows}
        keys = {name: cells for name, cells in stored.items() if before.kinds[name] == "id"}
        keys_and_user = keys | {self.description.user: rows["user"]}
        join = Join(self.description.tables, self.sides, keys_and_user.get, rows["time"], Counter())
        fields = {}
        for name in names:
            slot = self.description.slot(name)
            kind = self.description.kinds[name]
            if name not in stored or before.kinds[name] != kind:
                joined = join.column(slot)
                fields[slot] = blank(kind, len(rows["user"])) if joined is None else joined
            elif kind in POOLED:
                fields[slot] = self._copy_pooled(name, stored[name])
            else:
                fields[slot] = stored[name]
        return fields

    def _copy_pooled(self, name: str, cells: Int64[np.ndarray, " rows"]) -> Int64[np.ndarray, " rows"]:
        """Copies lists or vectors to the new store's pool, and returns their cells there."""
        slot = self.description.slot(name)
        earlier_pool = self.earlier.pools[self.earlier.description.slot(name)]
        width = self.pools.longest[slot]
        if self.description.kinds[name] == "vector" and width and earlier_pool.longest not in (0, width):
            raise InputError(f"The vectors of {name!r} have {width} numbers, and the model's {earlier_pool.longest}.")
        return self.pools.copy(slot, earlier_pool, cells)
