"""The ids that a model's data has in each column, and how it spells them."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from jaxtyping import UInt64

from hetero_mmoe.data import ids
from hetero_mmoe.data.arrays import ArrayFolder, Columns, Pool
from hetero_mmoe.data.description import Description, same_column
from hetero_mmoe.data.id_matching import KnownColumn
from hetero_mmoe.data.spelling import Spelling
from hetero_mmoe.data.store import NAMES, Log, Store
from hetero_mmoe.data.tally import count_ids
from hetero_mmoe.tables.header import folded

KnownIds = Mapping[str, KnownColumn]
"""By the name that `id_columns` gives a column."""
KNOWN_TABLE = "known"
"""A store's table that has, for each column of ids, the distinct ones of this log and of those before it, sorted."""
_CELLS_AT_A_TIME = 1 << 20


def id_columns(description: Description) -> dict[str, str | None]:
    """Returns all columns of ids, each with the name under which rows store it. A mere key is not stored."""
    engagement = description.history.engagement if description.history else None
    columns: dict[str, str | None] = {}
    named: list[tuple[str | None, str | None]] = [(description.user, "user"), (engagement, "engagement")]
    named += [(name, description.slot(name)) for name, kind in description.kinds.items() if kind in ("id", "ids")]
    named += [(name, None) for table in description.tables for name in table.key]
    for name, slot in named:
        if name and folded(name) not in map(folded, columns):
            columns[name] = slot
    return columns


def stored_ids(table: Columns, slot: str | None, pools: Mapping[str, Pool]) -> Iterator[UInt64[np.ndarray, " ids"]]:
    """Yields the ids of a stored column, a part at a time, without the missing ones. Lists are flattened."""
    if slot is None or slot not in table:
        return
    pool = pools.get(slot)
    width = max(pool.longest, 1) if pool else 1
    step = _CELLS_AT_A_TIME // width + 1
    for start in range(0, len(table[slot]), step):
        cells = table[slot][start : start + step]
        cells = pool.take(cells, width) if pool else cells
        yield cells[cells != ids.MISSING]


def write_known_ids(log: Log, folder: ArrayFolder, earlier: KnownIds) -> None:
    """Stores each column's distinct ids, with those of the `earlier` model of a warm start."""
    for name, slot in id_columns(log.description).items():
        if slot:
            before = earlier[name].ids if name in earlier else None
            met = _distinct_ids(log, slot)
            folder.append(KNOWN_TABLE, {slot: met if before is None else np.union1d(met, before)})


def known_ids(store: Store) -> KnownIds:
    """Returns the ids of a store's rows and events. For an older store, they are gathered from those."""
    description = store.description
    stored = ArrayFolder(store.path, store.manifest["arrays"]).read(KNOWN_TABLE)
    known = {}
    for name, slot in id_columns(description).items():
        met = None
        if slot:
            met = stored[slot] if slot in stored else _distinct_ids(store, slot)
        names = functools.partial(_names, store, met)
        spelling = None
        if name in store.manifest.get("spellings", ()):
            spelling = Spelling.from_json(store.manifest["spellings"][name])
        elif met is not None:
            texts = names()
            spelling = Spelling.of(texts) if len(texts) == len(met) else None
        known[name] = KnownColumn(met, spelling, name == description.user, names)
    return known


def with_side_keys(known: KnownIds, description: Description, sides: list[Columns]) -> KnownIds:
    """Returns the ids that input is matched to: also the keys of side tables, which training need not have met."""
    known = dict(known)
    for table, side in zip(description.tables, sides, strict=True):
        name = same_column(table.key[0], dict.fromkeys(known, ""))
        if name and len(table.key) == 1 and len(side["key"]):  # an export has no rows of a table of users
            column = known[name]
            if column.ids is not None:
                known[name] = dataclasses.replace(column, ids=np.union1d(column.ids, side["key"]))
            # The users of an export, a mere key, or any column of an old export.
            elif column.is_user or id_columns(description)[name] is None or column.spelling is None:
                known[name] = dataclasses.replace(column, ids=side["key"])
    return known


def known_to(description: Description, trained: Store) -> KnownIds:
    """Returns a model's ids under the names of another description, whose user or engagement may be renamed."""
    known = dict(known_ids(trained))
    trained_names = {slot: name for name, slot in id_columns(trained.description).items()}
    for name, slot in id_columns(description).items():
        if slot in ("user", "engagement") and slot in trained_names:
            known[name] = known[trained_names[slot]]
    return known


def _distinct_ids(log: Log, slot: str) -> UInt64[np.ndarray, " ids"]:
    return count_ids(part for table in (log.impressions, log.events) for part in stored_ids(table, slot, log.pools)).ids


def _names(store: Store, met: UInt64[np.ndarray, " ids"] | None) -> pa.Array:
    if met is None:
        return pa.array([], pa.string())
    names = pq.read_table(store.path / NAMES)
    return names["text"].filter(np.isin(names["id"].to_numpy(), met)).combine_chunks()
