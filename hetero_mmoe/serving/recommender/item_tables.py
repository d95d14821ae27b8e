"""The tables that name items for a batch, as `--among` does. With the user's column, each user has their own."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from jaxtyping import UInt64

from hetero_mmoe.data import ids
from hetero_mmoe.data.catalogue import Tables
from hetero_mmoe.data.description import Description, same_column
from hetero_mmoe.data.id_matching import KnownColumn, match_ids
from hetero_mmoe.data.known_ids import KnownIds, with_side_keys
from hetero_mmoe.data.prepare.table_ids import AS_A_FLAG, Renames
from hetero_mmoe.data.ranges import expand_ranges
from hetero_mmoe.errors import InputError
from hetero_mmoe.next_item.top_items import ItemNumbers, ItemPairs
from hetero_mmoe.storage import outputs
from hetero_mmoe.storage.table_writer import check_name
from hetero_mmoe.tables.frames import Location, locate
from hetero_mmoe.tables.notation import Notation
from hetero_mmoe.tables.reader import Reader, Source

_ITEM_IN_OUTPUT = "item"  # `recommend` writes these names, and its output may be a later `--exclude`
_USER_IN_OUTPUT = "user"


class IdColumn(NamedTuple):
    names: pa.Array  # as their table writes them
    fingerprints: UInt64[np.ndarray, " ids"]  # of their spelling in training

    def keep_distinct(self) -> "IdColumn":
        """Returns each id once, in the order in which they first appear, and without the missing one."""
        distinct, first_rows = np.unique(self.fingerprints, return_index=True)
        first_rows = np.sort(first_rows[distinct != ids.MISSING])
        return IdColumn(self.names.take(first_rows), self.fingerprints[first_rows])


class ItemsByUser:
    """Each user's own items. `users` are all that the table names, also those whose items the catalogue lacks."""

    def __init__(self, users: IdColumn, items: ItemNumbers) -> None:
        self.users = users.keep_distinct()
        rows = np.flatnonzero(items >= 0)
        rows = rows[np.argsort(users.fingerprints[rows])]
        self._user = users.fingerprints[rows]
        self._item = items[rows]

    def select(self, users: UInt64[np.ndarray, " users"]) -> ItemPairs:
        start = np.searchsorted(self._user, users, side="left")
        end = np.searchsorted(self._user, users, side="right")
        user, rows = expand_ranges(start, end)
        return ItemPairs(user, self._item[rows])


@dataclass(frozen=True)
class ItemTableReader:
    """Looks up tables' items in a catalogue, once they are matched to the spelling of training."""

    model: Tables
    known: KnownIds
    catalogue: UInt64[np.ndarray, " items"]  # sorted
    notation: Notation
    notify: Callable[[str], object]

    def read_items(self, table: Location | None) -> ItemNumbers | None:
        """Returns the table's distinct items, sorted. A user's column counts for nothing here."""
        return None if table is None else _keep_distinct(self.read_rows(table))

    def read_items_by_user(self, table: Location | None) -> ItemNumbers | ItemsByUser | None:
        """Does the same for a table with no user's column. One that has it gives each user their own items."""
        if table is None:
            return None
        description = self.model.description
        reader = self._open(table)
        user_columns = reader.present([str(description.user)])
        if not reader.present([str(description.item)]):
            user_columns = user_columns or reader.present([_USER_IN_OUTPUT])
        if not user_columns:
            return self.read_items(table)

        items = self.read_rows(table)
        names = _read_column(reader, user_columns[0], is_user=True)
        notice = f"{reader.source.path} has the column {user_columns[0]!r}, so each row counts for its user alone."
        if names.null_count:
            notice += f" {names.null_count:,} rows have no user, and count for nobody."
        self.notify(notice)
        return ItemsByUser(IdColumn(names, self._fingerprint(reader, names, str(description.user))), items)

    def read_rows(self, table: Location) -> ItemNumbers:
        """Returns each row's item. It is -1 if the cell is empty, or if the catalogue lacks the item."""
        column = str(self.model.description.item)
        reader = self._open(table)
        names = self._read_item_column(reader)
        numbers = ids.positions(self.catalogue, self._fingerprint(reader, names, column))
        unknown = names.filter(numbers < 0).drop_null()
        if len(unknown):
            total = len(names) - names.null_count
            self.notify(
                f"Unknown ids in {reader.source.path}, which the catalogue lacks: {column} {len(unknown):,} of "
                f"{total:,} ({len(unknown.unique()):,} distinct), such as {unknown[0].as_py()!r}."
            )
        return numbers

    def _open(self, table: Location) -> Reader:
        description = self.model.description
        expected = (str(description.item), str(description.user), _ITEM_IN_OUTPUT)
        return Reader(Source("", (), self.notation.over(_find_event_notation(description)), expected).at(table))

    def _read_item_column(self, reader: Reader) -> pa.Array:
        """A table of one column may call it anything, or have no header."""
        description = self.model.description
        column = str(description.item)
        for name in reader.present([column, _ITEM_IN_OUTPUT]):
            return _read_column(reader, name)
        if not reader.columns:  # an empty list of rows
            return pa.array([], pa.large_string())
        if len(reader.columns) > 1 or reader.present([str(description.user)]):
            raise reader.lacks(column)

        (header,) = reader.columns
        names = _read_column(reader, header)
        first_line = pa.array([header], names.type)
        has_lines = all(chunk.storage in ("text", "sheet") for chunk in reader.read([header]))
        respelled = self._get_known(column).respell(first_line)
        if has_lines and ids.positions(self.catalogue, ids.fingerprint(respelled))[0] >= 0:
            self.notify(f"{reader.source.path} has no header, since its first line, {header!r}, is an item.")
            return pa.concat_arrays([first_line, names])
        self.notify(f"{reader.source.path} has one column, {header!r}, which is read as {column!r}.")
        return names

    def _fingerprint(self, reader: Reader, names: pa.Array, column: str) -> UInt64[np.ndarray, " rows"]:
        distinct = pc.unique(names).drop_null()
        if not len(distinct) or reader.source.notation.has_exact_ids(column):
            return ids.fingerprint(names)
        place = f"{reader.source.path}, column {column!r}"
        match = match_ids(distinct, self._get_known(column), place, "training", AS_A_FLAG.format(column))
        for notice in match.notices:
            self.notify(notice)
        return ids.fingerprint(Renames.of(match.renames).apply(names) if match.renames else names)

    def _get_known(self, column: str) -> KnownColumn:
        known = with_side_keys(self.known, self.model.description, self.model.sides)
        name = same_column(column, dict.fromkeys(known, ""))
        return known[name] if name else KnownColumn(self.catalogue)


def check_output(output: Path, schema: pa.Schema, inputs: Iterable[object]) -> None:
    """Refuses to write a batch's result over one of its `inputs`, or over any file but an earlier result."""
    check_name(output)
    for table in inputs:
        if table:
            outputs.check_not_input(output, str(table))
    outputs.check_table(output, schema.names, ("rank", "score"))


def locate_file(path: str | None, argument: str) -> Location | None:
    """An empty path is refused: `--among=$FILE` with a variable that is not set must not allow every item."""
    if path == "":
        raise InputError(f"`{argument}` is empty. Name a table, or leave it out.")
    return None if path is None else locate(path, argument)


def _find_event_notation(description: Description) -> Notation:
    history = description.history
    return (history.events if history and history.events else description.impressions).notation


def _read_column(reader: Reader, name: str, is_user: bool = False) -> pa.Array:
    chunks = [chunk.ids(name, is_user).cast(pa.large_string()) for chunk in reader.read([name])]
    return pa.chunked_array(chunks, pa.large_string()).combine_chunks()


def _keep_distinct(items: ItemNumbers) -> ItemNumbers:
    return np.unique(items[items >= 0])
