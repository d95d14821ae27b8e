"""The items that a server may recommend: how a newer side table changes them, and how an export stores them."""

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from jaxtyping import Bool, Float32, Int64, UInt64

from hetero_mmoe.data import ids
from hetero_mmoe.data.arrays import ArrayFolder
from hetero_mmoe.data.catalogue import LATEST, hide_unknown_ids, item_columns
from hetero_mmoe.data.description import Description
from hetero_mmoe.data.prepare.newer_tables import NewerTables
from hetero_mmoe.errors import InputError
from hetero_mmoe.next_item.top_items import Items, TopItems
from hetero_mmoe.next_item.transitions import Transitions
from hetero_mmoe.serving.featuriser import Featuriser
from hetero_mmoe.serving.results import wrap_in_arrow
from hetero_mmoe.serving.runtime import Runtime
from hetero_mmoe.tasks import NOT_A_NUMBER

_NAMES_FILE = "items.parquet"
_ITEMS_AT_A_TIME = 4096


class ServedCatalogue(NamedTuple):
    items: Items  # their vectors, and all else that scores them
    names: pa.Array  # their ids as the log writes them
    removed: UInt64[np.ndarray, " removed"]  # those that a side table lists no longer. No event brings them back

    def tabulate(self, top: TopItems) -> pa.Table:
        """Returns one query's best items as a request's answer."""
        columns = [wrap_in_arrow(top.rank), self.names.take(wrap_in_arrow(top.item)), wrap_in_arrow(top.score)]
        return pa.Table.from_arrays(columns, names=["rank", "item", "score"])


def update_catalogue(
    catalogue: ServedCatalogue, runtime: Runtime, featuriser: Featuriser, newer: NewerTables
) -> ServedCatalogue:
    """Adds and removes items as the newer tables do. All are embedded again, since any attribute may have changed."""
    old = catalogue.items
    if old.is_known is None or not runtime.has_function("item_vectors"):
        raise InputError("This export is too old to take a newer table. Export its workdir again.")
    item_ids, names = newer.catalogue(old.ids, catalogue.names)
    old_positions = ids.positions(old.ids, item_ids)  # -1 for a new item
    is_known = (old_positions >= 0) & old.is_known[old_positions]
    vectors = _embed_items(runtime, featuriser, item_ids, is_known, width=old.vectors.shape[1])
    items = dataclasses.replace(old, ids=item_ids, vectors=vectors, is_known=is_known)
    return ServedCatalogue(items, names, np.union1d(catalogue.removed, newer.gone))


def add_new_items(
    catalogue: ServedCatalogue, runtime: Runtime, featuriser: Featuriser, texts: Mapping[int, str]
) -> ServedCatalogue:
    """Returns the catalogue with those of some items that are new. They are given as texts by fingerprint."""
    old = catalogue.items
    item_ids, names, places = insert_new_items(old.ids, catalogue.names, catalogue.removed, texts)
    if not len(places):
        return catalogue
    assert old.is_known is not None
    # No side table has them, or the catalogue would. So they share one vector, and only their counts tell them apart.
    first_new = item_ids[places[:1]]
    vector = _embed_items(runtime, featuriser, first_new, np.zeros(1, bool), width=old.vectors.shape[1])
    vectors = np.insert(old.vectors, places, vector, axis=0)
    items = dataclasses.replace(old, ids=item_ids, vectors=vectors, is_known=np.insert(old.is_known, places, False))
    return catalogue._replace(items=items, names=names)


def insert_new_items(
    listed: UInt64[np.ndarray, " items"],
    names: pa.Array,
    removed: UInt64[np.ndarray, " removed"],
    texts: Mapping[int, str],
) -> tuple[UInt64[np.ndarray, " more_items"], pa.Array, Int64[np.ndarray, " new"]]:
    """Returns a sorted catalogue and its names, with the items of `texts` that are neither listed nor removed.

    Also returns the places in the old catalogue before which those were inserted.
    """
    items = np.sort(np.fromiter(texts, np.uint64, len(texts)))
    new_items = items[(ids.positions(listed, items) < 0) & ~np.isin(items, removed)]
    places = np.searchsorted(listed, new_items)
    if not len(places):
        return listed, names, places
    new_names = pa.array([texts[item] for item in new_items.tolist()], names.type)
    order = np.insert(np.arange(len(names)), places, len(names) + np.arange(len(new_names)))
    return np.insert(listed, places, new_items), pa.concat_arrays([names, new_names]).take(order), places


def _embed_items(
    runtime: Runtime,
    featuriser: Featuriser,
    item_ids: UInt64[np.ndarray, " items"],
    is_known: Bool[np.ndarray, " items"],
    width: int,
) -> Float32[np.ndarray, "items width"]:
    """An item that training never met is embedded by its attributes alone."""
    item_slot = featuriser.description.slot(str(featuriser.description.item))
    item_fields = [field for field in runtime.fitted.fields if field.on_candidate]
    count = len(item_ids)
    size = min(count, _ITEMS_AT_A_TIME)
    vectors = np.empty((count, width), np.float32)
    for start in range(0, count, size):
        rows = np.arange(start, start + size).clip(max=count - 1)  # the last chunk repeats an item, to keep the shape
        columns = item_columns(featuriser, item_ids[rows], LATEST)
        columns = hide_unknown_ids(columns, item_slot, is_known[rows])
        cells = featuriser.make_cells(runtime.fitted, item_fields, columns, featuriser.pools)
        vectors[rows] = runtime.embed_items(cells)
    if not np.isfinite(vectors.sum()):
        raise InputError(NOT_A_NUMBER)
    return vectors


def write_catalogue(catalogue: ServedCatalogue, folder: ArrayFolder) -> None:
    items = catalogue.items
    arrays = {
        "ids": items.ids,
        "vectors": items.vectors,
        "weights": items.repeat_weights,
        "is_known": items.is_known,
        "transition_weights": items.transition_weights,
        "trend_weights": items.trend_weights,
        "removed": catalogue.removed,
    }
    folder.append("items", {name: array for name, array in arrays.items() if array is not None})
    if items.transitions:
        folder.append("transitions", vars(items.transitions))
    pq.write_table(pa.table({"item": catalogue.names}), folder.path / _NAMES_FILE)


def read_catalogue(folder: ArrayFolder, description: Description) -> ServedCatalogue | None:
    """Returns the catalogue of an export, if its model recommends."""
    task = description.recommends
    if task is None:
        return None
    arrays = folder.read("items")
    transition_arrays = folder.read("transitions")
    items = Items(
        ids=arrays["ids"],
        vectors=arrays["vectors"],
        repeat_weights=arrays.get("weights"),
        repeats=task.repeats,
        is_known=arrays.get("is_known"),
        transitions=Transitions(**transition_arrays) if transition_arrays else None,
        transition_weights=arrays.get("transition_weights"),
        trend_weights=arrays.get("trend_weights"),
    )
    names = pq.read_table(folder.path / _NAMES_FILE)["item"].combine_chunks()
    return ServedCatalogue(items, names, arrays.get("removed", np.zeros(0, np.uint64)))
