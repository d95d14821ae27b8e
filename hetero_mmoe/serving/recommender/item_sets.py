"""The items that one request names, as in `among` and `exclude`. item_tables.py reads those of a batch."""

import os
from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from jaxtyping import Int64, UInt64

from hetero_mmoe.data import ids
from hetero_mmoe.errors import InputError
from hetero_mmoe.next_item.top_items import ItemFilter, ItemNumbers
from hetero_mmoe.serving.featuriser import Featuriser
from hetero_mmoe.serving.recommender.catalogue import ServedCatalogue
from hetero_mmoe.tables.frames import are_rows, list_ids
from hetero_mmoe.tables.objects import ObjectTable, as_array
from hetero_mmoe.tables.reader import Reader, Source

RawItems = Any
"""One id, a collection of ids, rows that have the item's column, or an `ItemSet`."""


@dataclass(frozen=True, eq=False, repr=False)
class ItemSet:
    """Items that `Server.read_items` has looked up. A request that takes them spends no time on their ids."""

    featuriser: Featuriser  # which spelled their ids
    catalogue: ServedCatalogue
    fingerprints: UInt64[np.ndarray, " rows"]  # of all ids, as they were given
    numbers: ItemNumbers  # sorted and distinct
    unknown_ids: Counter[str]  # how many of the ids the catalogue lacks, under the item's column
    table: ObjectTable | None  # the rows, if the items came as rows
    first_rows: Int64[np.ndarray, " some"]  # where each of `numbers` is first named

    def __len__(self) -> int:
        return len(self.numbers)

    def take_rows(self, items: ItemNumbers) -> dict[str, pa.Array]:
        """Returns the rows of `table` that name some of these items."""
        assert self.table is not None
        rows = self.first_rows[np.searchsorted(self.numbers, items)]
        return {name: as_array(self.table.cells(at)).take(rows) for at, name in enumerate(self.table.columns)}


def read_item_set(featuriser: Featuriser, catalogue: ServedCatalogue, items: RawItems, argument: str) -> ItemSet:
    """Reads the ids like cells of the log. Empty cells are left out. Messages call the items by their `argument`."""
    if isinstance(items, ItemSet):
        if items.featuriser is not featuriser:
            raise InputError(f"`{argument}` was read by another server. Call this one's `read_items`.")
        if items.catalogue is catalogue:
            return items
        return _look_up(featuriser, catalogue, items.fingerprints, items.table)  # events have brought new items
    if isinstance(items, os.PathLike):
        raise InputError(f"`{argument}` cannot be a path. Pass ids, or a DataFrame with the item's column.")

    column = str(featuriser.description.item)
    table = ObjectTable(items if are_rows(items) else {column: list_ids(items)}, argument)
    fingerprints = ids.fingerprint(featuriser.respell(column, _read_ids(featuriser, table)))
    return _look_up(featuriser, catalogue, fingerprints, table if are_rows(items) else None)


def _look_up(
    featuriser: Featuriser,
    catalogue: ServedCatalogue,
    fingerprints: UInt64[np.ndarray, " rows"],
    table: ObjectTable | None,
) -> ItemSet:
    # Sorted ids are found several times as fast in a large catalogue, and their numbers come out sorted.
    rows = np.argsort(fingerprints)
    numbers = ids.positions(catalogue.items.ids, fingerprints[rows])
    unknown = int(np.count_nonzero((numbers < 0) & (fingerprints[rows] != ids.MISSING)))
    rows = rows[numbers >= 0]
    numbers = numbers[numbers >= 0]
    starts = np.flatnonzero(np.diff(numbers, prepend=-1))
    return ItemSet(
        featuriser,
        catalogue,
        fingerprints,
        numbers[starts],
        Counter({str(featuriser.description.item): unknown} if unknown else {}),
        table,
        first_rows=np.minimum.reduceat(rows, starts),
    )


def read_item_filter(
    featuriser: Featuriser,
    catalogue: ServedCatalogue,
    among: RawItems | None,
    exclude: RawItems | None,
    unknown_ids: Counter[str] | None,
) -> ItemFilter:
    """Returns what a request allows. `unknown_ids` gains the ids that the catalogue lacks."""

    def read_numbers(items: RawItems | None, argument: str) -> ItemNumbers | None:
        if items is None:
            return None
        item_set = read_item_set(featuriser, catalogue, items, argument)
        if unknown_ids is not None:
            unknown_ids.update(item_set.unknown_ids)
        return item_set.numbers

    return ItemFilter(read_numbers(among, "among"), read_numbers(exclude, "exclude"))


def read_query(
    featuriser: Featuriser, catalogue: ServedCatalogue, item: object, unknown_ids: Counter[str] | None
) -> ItemNumbers:
    """Returns one item's number, or none if the catalogue lacks it. `unknown_ids` gains it unless training met it."""
    query = read_item_set(featuriser, catalogue, [item], "item")
    if not (len(query) or query.unknown_ids):
        raise InputError(f"`item` cannot be {item!r}. It takes one item's id.")
    is_known = catalogue.items.is_known
    was_met = len(query) and (is_known is None or is_known[query.numbers[0]])
    if unknown_ids is not None and not was_met:
        unknown_ids[str(featuriser.description.item)] += 1
    return query.numbers


def _read_ids(featuriser: Featuriser, table: ObjectTable) -> pa.Array:
    if not table.length:
        return pa.array([], pa.string())
    description = featuriser.description
    item = str(description.item)
    user = str(description.user)
    (chunk,) = Reader(Source(table.name, notation=description.notation, table=table)).read([item], [user])
    if user in chunk and len(chunk.ids(user, is_user=True).unique()) > 1:
        raise InputError(f"`{table.name}` has several of {user!r}. Pass one user's rows, or only the items.")
    return chunk.ids(item)
