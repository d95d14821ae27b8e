"""Erases users from the log that a warm start carries on, and keeps their old rows out of later ones.

A store remembers each erased user by a hash and the time of the erasure. Rows after that time are new, and stay.
"""

import os
from collections.abc import Iterable

import numpy as np
import pyarrow as pa
from jaxtyping import Bool, UInt64

from hetero_mmoe.data import ids
from hetero_mmoe.data.arrays import ArrayFolder, Columns
from hetero_mmoe.data.description import Description, same_column
from hetero_mmoe.data.id_matching import match_ids
from hetero_mmoe.data.known_ids import id_columns, known_ids, stored_ids
from hetero_mmoe.data.prepare.rows import RowReader
from hetero_mmoe.data.store import Store
from hetero_mmoe.data.tally import count_ids
from hetero_mmoe.errors import InputError
from hetero_mmoe.hashing import scramble
from hetero_mmoe.storage import files
from hetero_mmoe.tables.chunk import Chunk
from hetero_mmoe.tables.reader import Reader, Source
from hetero_mmoe.warm_start.erased_keys import KeyEraser

Users = UInt64[np.ndarray, " users"]
UserList = str | os.PathLike[str] | Iterable[str | int]  # a table with the user column, or the ids themselves
_TABLE = "forgotten"


def read_users(listed: UserList, store: Store) -> Users:
    """Returns the sorted fingerprints of the listed users, spelled as the store spells them."""
    column = store.description.user
    if not column:
        raise InputError(
            "`forget` needs a model whose description has `user`. Remove those people's rows from the log, and train "
            "from nothing."
        )
    if isinstance(listed, str | os.PathLike):
        source = Source(str(files.expand_path(listed)), (), store.description.notation, (column,))
        chunks: Iterable[Chunk] = Reader(source).read([column])
    else:
        chunks = [Chunk({column: pa.array(map(str, listed), pa.string())}, "forget")]
    texts = sorted({text for chunk in chunks for text in chunk.ids(column, True).drop_null().to_pylist()})
    known = known_ids(store)[column]
    renames = match_ids(texts, known, "`forget`", "training", "leave them out of the list").renames
    respelled = known.respell(pa.array([renames.get(text, text) for text in texts], pa.string()))
    return np.unique(ids.fingerprint(respelled))


def find_ids_only_of(users: Users, store: Store) -> dict[str, UInt64[np.ndarray, " ids"]]:
    """Returns, by column, the ids that those users' rows have and nobody else's do, such as their devices'."""
    if not len(users):
        return {}
    tables = [(table, np.isin(table["user"], users)) for table in (store.impressions, store.events) if table]
    ids_by_column = {}
    for name, slot in id_columns(store.description).items():
        if not slot:
            continue
        theirs = []
        others = []
        for table, is_theirs in tables:
            if slot in table:
                theirs.append(count_ids(stored_ids({slot: table[slot][is_theirs]}, slot, store.pools)).ids)
                others.append(count_ids(stored_ids({slot: table[slot][~is_theirs]}, slot, store.pools)).ids)
        ids_by_column[name] = np.setdiff1d(count_ids(theirs).ids, count_ids(others).ids)
    return ids_by_column | {str(store.description.user): users}


class Eraser:
    """Drops from a new log all rows of the `users`, and the old rows of those that the `earlier` store has erased."""

    def __init__(self, earlier: Store, users: Users) -> None:
        self._earlier = earlier
        self._listed_hashes = scramble(users)
        self._key_eraser = KeyEraser(earlier, users)
        self._erased = _merge_erasures(earlier, self._listed_hashes)
        self._latest_time = 0  # of the erased rows, and of the earlier events
        self._met_users = set[int]()  # the erased users that either log has
        if len(users):
            if earlier.events:
                self._latest_time = int(earlier.events["time"].max())
            known_users = known_ids(earlier)[str(earlier.description.user)].ids
            assert known_users is not None
            self._met_users.update(np.intersect1d(users, known_users).tolist())

    def drops(self, row_reader: RowReader, source: Source, chunk: Chunk) -> Bool[np.ndarray, " rows"]:
        """Tells a `RowReader` which rows to leave out.

        A side table's row goes whatever its time, if its key has an erased user or belongs to one.
        """
        is_erased = self._find_rows_of_users(row_reader, source, chunk) | self._key_eraser.drops(
            row_reader, source, chunk
        )
        self._key_eraser.note_later_keys(row_reader, source, chunk, is_erased)
        return is_erased

    def _find_rows_of_users(self, row_reader: RowReader, source: Source, chunk: Chunk) -> Bool[np.ndarray, " rows"]:
        description = row_reader.description
        nothing = np.zeros(len(chunk), bool)
        if not len(self._erased["hashes"]):
            return nothing
        if not description.user:
            raise InputError("Users were erased from the model's log, so the description needs `user` to find them.")
        side_keys = [table.key for table in description.tables if table.source == source]
        is_side_table = bool(side_keys)
        names = side_keys[0] if is_side_table else chunk.cells
        column = same_column(description.user, dict.fromkeys(names, ""))
        if column is None or column not in chunk:
            return nothing
        users = row_reader.key(chunk, column)
        positions = ids.positions(self._erased["hashes"], scramble(users))
        is_erased = positions >= 0
        if is_erased.any() and description.time and not is_side_table:
            times = chunk.times(description.time).earliest
            is_erased &= times <= self._erased["until"][positions]
            self._latest_time = int(times[is_erased].max(initial=self._latest_time))
        self._met_users.update(users[is_erased].tolist())
        return is_erased

    def write(self, folder: ArrayFolder, description: Description) -> dict[str, int]:
        """Stores who is erased, and returns how many users were listed now, and how many of those the logs had."""
        until = self._erased["until"]
        if description.clock:
            earlier_clock = self._earlier.description.clock
            earlier_end = earlier_clock.last if earlier_clock else 0
            now = max(self._latest_time, description.clock.last, earlier_end)
            until = np.where(np.isin(self._erased["hashes"], self._listed_hashes), now, until)
        folder.append(_TABLE, self._erased | {"until": until})
        self._key_eraser.write(folder)
        was_met = np.isin(self._listed_hashes, scramble(np.array(list(self._met_users), np.uint64)))
        return {"listed_users": len(self._listed_hashes), "erased_users": int(was_met.sum())}


def _merge_erasures(earlier: Store, listed_hashes: UInt64[np.ndarray, " users"]) -> Columns:
    """Returns the sorted `hashes` of all erased users, and `until` when each one's rows are dropped.

    The users that are listed now lose every row, whatever its time.
    """
    saved = ArrayFolder(earlier.path, earlier.manifest["arrays"]).read(_TABLE)
    if not saved:
        saved = {"hashes": np.zeros(0, np.uint64), "until": np.zeros(0, np.int64)}
    is_kept = ~np.isin(saved["hashes"], listed_hashes)
    hashes = np.concatenate([saved["hashes"][is_kept], listed_hashes])
    until = np.concatenate([saved["until"][is_kept], np.full(len(listed_hashes), np.iinfo(np.int64).max)])
    order = np.argsort(hashes)
    return {"hashes": hashes[order], "until": until[order]}
