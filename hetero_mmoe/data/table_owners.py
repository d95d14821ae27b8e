"""Which users have which keys of a side table, as a member has an email address."""

from typing import NamedTuple

import numpy as np
from jaxtyping import UInt64

from hetero_mmoe.data import ids
from hetero_mmoe.data.arrays import ArrayFolder, Columns
from hetero_mmoe.data.description import Description, SideTable
from hetero_mmoe.data.event_keys import Keys
from hetero_mmoe.data.prepare.join import stored_keys
from hetero_mmoe.data.store import Store
from hetero_mmoe.hashing import hash_rows
from hetero_mmoe.tables.header import folded

OWNERS_TABLE = "owners"
"""A store's table of who had which row of a personal side table before a warm start: `table`, `user` and `key`."""


class Uses(NamedTuple):
    """The user and the key of each of some rows."""

    users: Keys
    keys: Keys

    def where(self, chosen: np.ndarray) -> "Uses":
        return Uses(self.users[chosen], self.keys[chosen])

    def distinct(self) -> "Uses":
        return self.where(np.unique(hash_rows(self), return_index=True)[1])


def concatenate_uses(parts: list[Uses]) -> Uses:
    none = np.zeros(0, np.uint64)
    return Uses(*map(np.concatenate, zip(Uses(none, none), *parts, strict=True)))


def fingerprint_key(table: SideTable) -> np.uint64:
    """Returns what a table is known by from day to day, since its path and its position may change."""
    return ids.of_texts([repr([folded(name) for name in table.key])])[0]


def find_uses(store: Store, number: int) -> Uses:
    """Returns those of the store's impressions and events that have a key of the table."""
    parts = []
    for rows in (store.impressions, store.events):
        if rows:
            keys = stored_keys(store.description, store.sides, number, rows)
            if keys is None:
                keys = _trace_cells(store.sides[number], rows, store.description)
            parts.append(Uses(rows["user"], keys).where(keys != ids.MISSING))
    return concatenate_uses(parts)


def read_earlier_uses(store: Store, number: int) -> Uses:
    """Returns the uses of a personal table in the logs before this one, which a warm start has carried on."""
    saved = ArrayFolder(store.path, store.manifest["arrays"]).read(OWNERS_TABLE)
    if not saved:
        return concatenate_uses([])
    return Uses(saved["user"], saved["key"]).where(saved["table"] == fingerprint_key(store.description.tables[number]))


def _trace_cells(side: Columns, rows: Columns, description: Description) -> UInt64[np.ndarray, " rows"]:
    """Returns the keys that the rows' joined cells came from, where no other key has the same cells.

    Events, and the stores of earlier releases, do not keep a column that only joins a table.
    """
    slots = [slot for slot in map(description.slot, description.kinds) if slot in side and slot in rows]
    if not slots:
        return np.zeros(len(rows["user"]), np.uint64)
    versions = np.unique(np.column_stack([hash_rows([side[slot] for slot in slots]), side["key"]]), axis=0)
    cells, first, counts = np.unique(versions[:, 0], return_index=True, return_counts=True)
    keys = np.where(counts == 1, versions[first, 1], np.uint64(ids.MISSING))
    at = ids.positions(cells, hash_rows([rows[slot] for slot in slots]))
    return np.where(at >= 0, keys[at], np.uint64(ids.MISSING))
