"""The items that can be recommended: how often training met each, and their own fields."""

from collections import Counter
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from jaxtyping import Int64, UInt64

from hetero_mmoe.data import ids
from hetero_mmoe.data.arrays import Columns, Pool
from hetero_mmoe.data.description import Description
from hetero_mmoe.data.prepare.join import Join
from hetero_mmoe.data.store import Store
from hetero_mmoe.data.tally import Tally, tally

LATEST = 2**62  # as a time: dated side tables give their last rows


class Tables(Protocol):
    """A store, or a model's featuriser."""

    @property
    def description(self) -> Description: ...
    @property
    def sides(self) -> list[Columns]: ...
    @property
    def pools(self) -> dict[str, Pool]: ...


@dataclass(frozen=True)
class Catalogue:
    """An item's number is its position here."""

    items: UInt64[np.ndarray, " items"]  # sorted
    targets: Int64[np.ndarray, " items"]  # how often each was to be predicted in training
    events: Int64[np.ndarray, " items"]  # how often it was in a training timeline. A new item has 0


def catalogue_of(store: Store, trained: Store) -> Catalogue:
    """Returns the items of `store`, with the counts of the store that the model was `trained` on."""
    items, slot = store.catalogue, trained.description.slot(str(trained.description.item))

    def counts(found: Tally) -> Int64[np.ndarray, " items"]:
        return np.append(found.counts, 0)[ids.positions(found.ids, items)]

    targets = tally([trained.impressions[slot][trained.rows("train")]])
    return Catalogue(items, counts(targets), counts(tally([trained.events[slot][training_events(trained)]])))


def training_events(store: Store) -> Int64[np.ndarray, " events"]:
    """Returns the rows of the events that training may read: each user's, up to the last training target."""
    start, event = (store.impressions[name][store.rows("train")] for name in ("start", "event"))
    last = np.flatnonzero(np.r_[start[1:] != start[:-1], True])
    return spans(start[last], event[last] + 1)[1]


def spans(start: Int64[np.ndarray, " spans"], end: Int64[np.ndarray, " spans"]) -> tuple[np.ndarray, np.ndarray]:
    """Returns, for all the rows from each `start` to its `end`, the span's number and the row."""
    span = np.repeat(np.arange(len(start)), lengths := end - start)
    return span, np.arange(len(span)) + (end - lengths.cumsum())[span]


def item_columns(store: Tables, items: UInt64[np.ndarray, " items"], time: int) -> Columns:
    """Returns, by slot, the items' ids and all that the side tables say of an item by itself at `time`."""
    description = store.description
    times = np.full(len(items), time)
    join = Join(
        description.tables, store.sides, lambda key: items if description.is_item(key) else None, times, Counter()
    )
    found = {slot: join.column(slot) for slot in map(description.slot, description.features)}
    return {slot: x for slot, x in found.items() if x is not None} | {description.slot(str(description.item)): items}


def as_known(columns: Columns, slot: str, is_known: np.ndarray) -> Columns:
    """Returns the columns with a missing id for the items that are not known. Those stand by their other fields."""
    return columns | {slot: np.where(is_known, columns[slot], np.uint64(ids.MISSING))}
