"""Looks up rows in the side tables: by key and, in a dated table, as of each row's time."""

import functools
from collections import Counter
from collections.abc import Callable, Sequence

import numpy as np
from jaxtyping import Bool, Int64, UInt64

from hetero_mmoe.data import ids
from hetero_mmoe.data.arrays import Columns
from hetero_mmoe.data.description import Description, SideTable
from hetero_mmoe.data.history import find_visible_range
from hetero_mmoe.hashing import scramble

Keys = UInt64[np.ndarray, " rows"]


def key_slot(table: int, part: int) -> str:
    """Returns the name under which one side table stores a column of a later one's key."""
    return f"key{table}_{part}" if part else f"key{table}"


def combined(keys: Sequence[Keys]) -> Keys:
    """Returns one fingerprint for a key of several columns. It is missing if any of them is."""
    if len(keys) == 1:
        return keys[0]
    mixed = functools.reduce(lambda first, second: scramble(first) ^ second, keys)
    return np.where(np.all(keys, axis=0), mixed, np.uint64(ids.MISSING))


class Join:
    """A left join of some rows. Each table is searched at most once, and only when one of its columns is asked for.

    `own_key` gives a column of the rows, or None if they lack it. `unmatched` counts, for each table, the rows
    that find nothing there.
    """

    def __init__(
        self,
        tables: Sequence[SideTable],
        sides: Sequence[Columns],
        own_key: Callable[[str], Keys | None],
        times: Int64[np.ndarray, " rows"],
        unmatched: Counter[int],
    ) -> None:
        self._tables, self._sides, self._own_key = tables, sides, own_key
        self._times, self._unmatched = times, unmatched
        self._found: dict[int, tuple[np.ndarray, np.ndarray] | None] = {}

    def completed(self, own: np.ndarray, is_given: Bool[np.ndarray, " rows"], slot: str) -> np.ndarray:
        """The rows' own column, with the side tables' cells wherever it has none."""
        joined = None if np.count_nonzero(is_given) == len(is_given) else self.column(slot)
        return own if joined is None else np.where(is_given, own, joined)

    def column(self, slot: str) -> np.ndarray | None:
        for table, side in enumerate(self._sides):
            if slot in side and (found := self._find(table)):
                rows, unmatched_rows = found
                cells = side[slot][rows]
                if len(unmatched_rows):
                    cells[unmatched_rows] = np.nan if cells.dtype.kind == "f" else 0
                return cells
        return None

    def key(self, table: int, part: int) -> Keys | None:
        own = self._own_key(self._tables[table].key[part])
        return self.column(key_slot(table, part)) if own is None else own

    def _find(self, table: int) -> tuple[np.ndarray, np.ndarray] | None:
        if table not in self._found:
            parts = [self.key(table, part) for part in range(len(self._tables[table].key))]
            known = [part for part in parts if part is not None]
            self._found[table] = self._search(table, combined(known)) if len(known) == len(parts) else None
        return self._found[table]

    def _search(self, table: int, keys: Keys) -> tuple[np.ndarray, np.ndarray]:
        """Returns each key's row of the table, and the positions of the keys that have none."""
        side = self._sides[table]
        if "known" in side:
            versions = find_visible_range({"user": side["key"], "time": side["known"]}, keys, self._times)
            rows = versions["end"] - 1
            is_unmatched = versions["end"] <= versions["start"]
        else:
            rows = side["key"][:-1].searchsorted(keys)
            is_unmatched = side["key"][rows] != keys
        (unmatched_rows,) = is_unmatched.nonzero()
        self._unmatched[table] += len(unmatched_rows)
        return rows, unmatched_rows


def stored_keys(description: Description, sides: Sequence[Columns], number: int, rows: Columns) -> Keys | None:
    """Returns the rows' keys of a table, or None if their stored columns and the earlier tables do not give them."""
    slots = {name: description.slot(name) for name, kind in description.kinds.items() if kind == "id"}
    slots |= description.joining_keys | {str(description.user): "user"}
    stored = {name: rows[slot] for name, slot in slots.items() if slot in rows and rows[slot].any()}
    join = Join(description.tables, sides, stored.get, rows["time"], Counter())
    parts = [join.key(number, part) for part in range(len(description.tables[number].key))]
    known = [part for part in parts if part is not None]
    return combined(known) if len(known) == len(parts) else None
