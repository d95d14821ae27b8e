"""The items that can be recommended, and how often training met each."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Int64, UInt64

from hetero_mmoe.data import ids
from hetero_mmoe.data.catalogue import item_slot
from hetero_mmoe.data.ranges import expand_ranges
from hetero_mmoe.data.store import Store
from hetero_mmoe.data.tally import count_ids


@dataclass(frozen=True)
class Catalogue:
    """An item's number is its position here."""

    items: UInt64[np.ndarray, " items"]  # sorted
    targets: Int64[np.ndarray, " items"]  # how often each was to be predicted in training
    events: Int64[np.ndarray, " items"]  # how often it was in a training timeline. A new item has 0


def build_catalogue(store: Store, trained: Store) -> Catalogue:
    """Returns the items of `store`, with the counts of the store that the model was `trained` on."""
    slot = item_slot(trained.description)

    def count_each(occurrences: UInt64[np.ndarray, " rows"]) -> Int64[np.ndarray, " items"]:
        counted = count_ids([occurrences])
        counts = np.append(counted.counts, 0)  # for position -1, which is that of an item that never occurs
        return counts[ids.positions(counted.ids, store.catalogue)]

    return Catalogue(
        items=store.catalogue,
        targets=count_each(trained.impressions[slot][trained.rows("train")]),
        events=count_each(trained.events[slot][find_training_events(trained)]),
    )


def find_training_events(store: Store) -> Int64[np.ndarray, " events"]:
    """Returns the rows of the events that training may read: each user's, up to the last training target."""
    start = store.impressions["start"][store.rows("train")]
    target = store.impressions["event"][store.rows("train")]
    is_users_last = np.r_[start[1:] != start[:-1], True]
    _, events = expand_ranges(start[is_users_last], target[is_users_last] + 1)
    return events
