"""A log's events as item counts take them."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Int64, Shaped, UInt64

from hetero_mmoe.data.arrays import Columns
from hetero_mmoe.data.batching.row_groups import find_group_starts, mark_changes
from hetero_mmoe.data.description import Description
from hetero_mmoe.data.event_keys import repeated
from hetero_mmoe.data.ids import MISSING
from hetero_mmoe.data.item_counts.settings import ItemCountSettings, list_event_tables
from hetero_mmoe.data.store import Log
from hetero_mmoe.hashing import hash_rows


class ItemEvents(NamedTuple):
    user: UInt64[np.ndarray, " events"]  # only to know an event that is given again. Missing in an export
    time: Int64[np.ndarray, " events"]  # from when on it is known
    engagement: UInt64[np.ndarray, " events"]
    ids: UInt64[np.ndarray, "events fields"]  # the item first
    previous: UInt64[np.ndarray, " events"]  # see `find_previous_items`. Missing unless pairs are counted
    text: Shaped[np.ndarray, " events"]  # the item's id as it was written, if a recommender may need it; else None

    def select(self, rows: np.ndarray | slice) -> "ItemEvents":
        return ItemEvents(*(column[rows] for column in self))

    def compute_hashes(self) -> UInt64[np.ndarray, " events"]:
        return hash_rows([self.user, self.time, self.engagement, *self.ids.T, self.previous])

    def without(self, others: "ItemEvents") -> "ItemEvents":
        """Returns the difference of two multisets."""
        if not (len(self.time) and len(others.time)):
            return self
        return self.select(~repeated(self.compute_hashes(), others.compute_hashes()))

    def with_texts(self, texts: Mapping[int, str]) -> "ItemEvents":
        """Returns the events with their items' texts, which are given by fingerprint."""
        items, item_of_event = np.unique(self.ids[:, 0], return_inverse=True)
        return self._replace(text=np.array([texts.get(item) for item in items.tolist()], object)[item_of_event])

    @classmethod
    def concatenate(cls, parts: Sequence["ItemEvents"]) -> "ItemEvents":
        return cls(*map(np.concatenate, zip(*parts, strict=True)))


def gather_ids(description: Description, settings: ItemCountSettings, table: Columns) -> UInt64[np.ndarray, "rows F"]:
    """Returns the counted fields of some stored events or candidates."""
    return np.concatenate([table[description.slot(name)][:, None] for name in settings.fields], axis=1)


def make_item_events(description: Description, settings: ItemCountSettings, events: Columns) -> ItemEvents:
    """Takes events as a store holds them, sorted by user and time, but without its blank one."""
    ids = gather_ids(description, settings, events)
    previous = np.zeros(len(ids), np.uint64)
    if settings.counts_pairs:
        previous = find_previous_items(events["user"], events["time"], ids[:, 0])
    return ItemEvents(events["user"], events["time"], events["engagement"], ids, previous, np.full(len(ids), None))


def list_item_events(settings: ItemCountSettings, log: Log) -> ItemEvents:
    parts = [
        make_item_events(log.description, settings, table) for table in list_event_tables(log, settings.counts_shown)
    ]
    return parts[0] if len(parts) == 1 else ItemEvents.concatenate(parts)


def find_previous_items(
    user: UInt64[np.ndarray, " events"], time: Int64[np.ndarray, " events"], item: UInt64[np.ndarray, " events"]
) -> UInt64[np.ndarray, " events"]:
    """Returns the item of each user's previous instant. The events are sorted by user and time.

    Of an instant's several items, the one with the largest fingerprint stands for all, whatever their order.
    """
    if not len(user):
        return item
    is_new_user = mark_changes(user)
    is_new_instant = is_new_user | mark_changes(time)
    item_of_instant = np.maximum.reduceat(item, np.flatnonzero(is_new_instant))
    previous = item_of_instant[is_new_instant.cumsum() - 2]
    is_in_first_instant = is_new_user[find_group_starts(is_new_instant)]
    return np.where(is_in_first_instant, np.uint64(MISSING), previous)
