"""Erases users' rows from side tables that know them by another key than `user`, such as an email address.

Only the logs say whose a key is, and a user may be absent from the last. So each warm start carries on who had which.
"""

from collections import defaultdict

import numpy as np
from jaxtyping import Bool, UInt64

from hetero_mmoe.data import ids
from hetero_mmoe.data.arrays import ArrayFolder
from hetero_mmoe.data.description import SideTable
from hetero_mmoe.data.personal import is_named_for_people, personal_tables
from hetero_mmoe.data.prepare.join import combined
from hetero_mmoe.data.prepare.rows import RowReader
from hetero_mmoe.data.prepare.splits import impression_sources
from hetero_mmoe.data.store import Store
from hetero_mmoe.data.table_owners import (
    OWNERS_TABLE,
    Uses,
    concatenate_uses,
    find_uses,
    fingerprint_key,
    read_earlier_uses,
)
from hetero_mmoe.hashing import scramble
from hetero_mmoe.tables.chunk import Chunk
from hetero_mmoe.tables.reader import Reader, Source

_TABLE = "forgotten_keys"
_ANOTHER_USER = np.uint64(1)  # stands for all users who are not erased


class KeyEraser:
    """Drops from personal tables the keys that only the `users` had, and those that the `earlier` store has erased."""

    def __init__(self, earlier: Store, users: UInt64[np.ndarray, " users"]) -> None:
        self._users = users
        self._uses: dict[np.uint64, Uses] = {}  # by the fingerprint of the table's key
        description = earlier.description
        table_numbers = personal_tables(earlier) if description.user else []
        for number in table_numbers:
            if description.user not in description.tables[number].key:
                uses = concatenate_uses([read_earlier_uses(earlier, number), find_uses(earlier, number)])
                self._uses[fingerprint_key(description.tables[number])] = uses.distinct()
        saved = ArrayFolder(earlier.path, earlier.manifest["arrays"]).read(_TABLE)
        self._hashes = saved.get("hashes", np.zeros(0, np.uint64))  # of the keys to erase
        self._searched = set[np.uint64]()  # the tables whose keys are among those by now
        self._uses_in_side_tables = defaultdict[np.uint64, list[Uses]](list)

    def drops(self, row_reader: RowReader, source: Source, chunk: Chunk) -> Bool[np.ndarray, " rows"]:
        is_erased = np.zeros(len(chunk), bool)
        for table in row_reader.description.tables:
            if table.source == source and all(name in chunk for name in table.key):
                if len(self._users) and fingerprint_key(table) not in self._searched:
                    self._erase_keys(row_reader, table)
                if len(self._hashes):
                    is_erased |= np.isin(_hash_keys(table, _read_keys(row_reader, table, chunk)), self._hashes)
        return is_erased

    def note_later_keys(
        self, row_reader: RowReader, source: Source, chunk: Chunk, is_erased: Bool[np.ndarray, " rows"]
    ) -> None:
        """Notes which keys of later tables a side table's erased rows have, as a user's row has that of a home."""
        tables = row_reader.description.tables
        sources = [table.source for table in tables]
        if not len(self._users) or source not in sources:
            return
        users = np.where(is_erased, self._users[0], _ANOTHER_USER)
        for table in tables[sources.index(source) + 1 :]:
            if all(name in chunk for name in table.key):
                self._uses_in_side_tables[fingerprint_key(table)].append(
                    Uses(users, _read_keys(row_reader, table, chunk))
                )

    def write(self, folder: ArrayFolder) -> None:
        folder.append(_TABLE, {"hashes": self._hashes})
        for table, uses in self._uses.items():
            kept = uses.where(~np.isin(uses.users, self._users))
            folder.append(OWNERS_TABLE, {"table": np.full(len(kept.keys), table), "user": kept.users, "key": kept.keys})

    def _erase_keys(self, row_reader: RowReader, table: SideTable) -> None:
        """Adds the keys that no other user has, in the earlier logs, in the new one or in its side tables."""
        description = row_reader.description
        table_id = fingerprint_key(table)
        self._searched.add(table_id)
        if description.user in table.key or not (table_id in self._uses or is_named_for_people(description, table)):
            return
        earlier_uses = [self._uses[table_id]] if table_id in self._uses else []
        uses = concatenate_uses(
            [*earlier_uses, *self._uses_in_side_tables[table_id], _read_new_uses(row_reader, table)]
        )
        is_theirs = np.isin(uses.users, self._users)
        keys = np.setdiff1d(uses.keys[is_theirs], uses.keys[~is_theirs & (uses.users != ids.MISSING)])
        self._hashes = np.union1d(self._hashes, _hash_keys(table, keys))


def _read_new_uses(row_reader: RowReader, table: SideTable) -> Uses:
    """Reads ahead in the new log, since the side tables are stored before it."""
    description = row_reader.description
    user = str(description.user)
    columns = [user, *table.key]
    sources = impression_sources(description)
    if description.history and description.history.events:
        sources.append(description.history.events)
    parts = []
    for reader in map(Reader, dict.fromkeys(sources)):
        if len(reader.present(columns)) == len(columns):
            for chunk in reader.read(columns):
                parts.append(Uses(row_reader.key(chunk, user), _read_keys(row_reader, table, chunk)).distinct())
    return concatenate_uses(parts)


def _read_keys(row_reader: RowReader, table: SideTable, chunk: Chunk) -> UInt64[np.ndarray, " rows"]:
    return combined([row_reader.key(chunk, name) for name in table.key])


def _hash_keys(table: SideTable, keys: UInt64[np.ndarray, " keys"]) -> UInt64[np.ndarray, " keys"]:
    """Mixes the keys with their table, since key 17 of one table is not key 17 of another."""
    return scramble(keys ^ fingerprint_key(table))
