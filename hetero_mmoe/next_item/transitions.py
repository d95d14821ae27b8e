"""Which items came shortly before and after each item in training. The counts keep what vectors blur: a rare pair.

Workdirs of format version 2 do not store them, and count them again. So `count_transitions` must keep its results.
"""

from dataclasses import dataclass

import numpy as np
import scipy.sparse
from jaxtyping import Bool, Float32, Int, Int64, UInt64

from hetero_mmoe.activity import doing
from hetero_mmoe.data import ids
from hetero_mmoe.data.catalogue import item_slot
from hetero_mmoe.data.ranges import expand_ranges, find_runs
from hetero_mmoe.data.store import Store
from hetero_mmoe.next_item.past_items import PastItems

STRENGTHS = 6  # the features of a history's neighbour

_MOST_TARGETS = 2**20
_MOST_PAIRS = 2**22
_MOST_EVENTS_BACK = 8  # that a target is paired with
_MOST_NEIGHBOURS = 64  # that an item keeps
_LATEST_ITEMS = 8  # of a history, whose neighbours count
# A pair's count is divided by (targets + _SMOOTHING) ** _POWER for each of its items.
_SMOOTHING = 3
_POWER = 0.25
_GAIN = 10  # a feature is log(1 + _GAIN * strength)


@dataclass(frozen=True)
class Transitions:
    """A sparse matrix in compressed rows. A strength is a count of pairs, discounted if its items are common."""

    items: UInt64[np.ndarray, " items"]  # sorted
    starts: Int64[np.ndarray, " items_and_one"]  # of each item's pairs
    neighbours: Int[np.ndarray, " pairs"]  # positions in `items`
    strengths: Float32[np.ndarray, "pairs 3"]  # the neighbour came next, a little later, and before

    def find_neighbours(self, past: PastItems) -> tuple[np.ndarray, np.ndarray, Float32[np.ndarray, "entries 6"]]:
        """Returns each history with the neighbours of its latest items, and their strengths.

        The first three strengths come from the items of the latest instant, and the others from the items before.
        """
        recency = _rank_by_recency(past)
        item = ids.positions(self.items, past.item)
        sources = np.flatnonzero((recency < _LATEST_ITEMS) & (item >= 0))
        source_of_pair, pairs = expand_ranges(self.starts[item[sources]], self.starts[item[sources] + 1])
        sources = sources[source_of_pair]

        keys, entry = np.unique(past.history[sources] * len(self.items) + self.neighbours[pairs], return_inverse=True)
        strengths = self.strengths[pairs] / (1 + recency[sources, None])
        bins = 2 * entry + (recency[sources] > 0)
        sums = np.stack([np.bincount(bins, column, 2 * len(keys)) for column in strengths.T], axis=1, dtype=np.float32)
        history, neighbour = np.divmod(keys, len(self.items))
        return history, neighbour, np.log1p(_GAIN * sums).reshape(len(keys), STRENGTHS)


@doing("Counting transitions")
def count_transitions(store: Store, rows: Int64[np.ndarray, " rows"] | None = None) -> Transitions:
    """Pairs each of the latest `rows`, by default of training, with the last events that it sees.

    A pair counts 1 / d, where the earlier event is in the d-th instant before the row's.
    """
    if rows is None:
        rows = np.arange(store.rows("train").stop)
    by_time = np.argsort(store.impressions["time"][rows], stable=True)
    rows = np.sort(rows[by_time[-_MOST_TARGETS:]])
    target_ids = store.impressions[item_slot(store.description)][rows]
    earlier_ids, distance = _look_back(store, rows, min(_MOST_PAIRS // len(rows), _MOST_EVENTS_BACK))

    items = np.union1d(target_ids, earlier_ids)
    targets = np.searchsorted(items, target_ids).astype(np.int32)
    popularity = np.bincount(targets, minlength=len(items))
    discount = scipy.sparse.diags_array((popularity + _SMOOTHING) ** -_POWER, dtype=np.float32)

    def count_pairs(is_counted: Bool[np.ndarray, "back rows"]) -> scipy.sparse.csr_array:
        is_pair = is_counted & (earlier_ids != ids.MISSING) & (earlier_ids != target_ids[None])
        earlier = np.searchsorted(items, earlier_ids[is_pair]).astype(np.int32)
        later = targets[is_pair.nonzero()[1]]
        weights = 1 / distance[is_pair].astype(np.float32)
        counts = scipy.sparse.csr_array((weights, (earlier, later)), (len(items), len(items)))
        return discount @ counts @ discount

    return _keep_strongest(items, count_pairs(distance == 1), count_pairs(distance > 1))


def _look_back(
    store: Store, rows: Int64[np.ndarray, " rows"], count: int
) -> tuple[UInt64[np.ndarray, "count rows"], Int[np.ndarray, "count rows"]]:
    """Returns the items of the histories' last `count` events, latest first, and how many instants back each is."""
    events = store.impressions["end"][rows][None] - np.arange(1, count + 1)[:, None]
    is_in_history = events >= store.impressions["start"][rows][None]
    events = events.clip(min=0)
    items = np.where(is_in_history, store.events[item_slot(store.description)][events], np.uint64(ids.MISSING))
    times = store.events["time"][events]
    is_new_instant = np.vstack([np.ones_like(times[:1], bool), times[1:] != times[:-1]])
    return items, is_new_instant.cumsum(axis=0, dtype=np.int8)


def _keep_strongest(
    items: UInt64[np.ndarray, " items"], came_next: scipy.sparse.csr_array, came_later: scipy.sparse.csr_array
) -> Transitions:
    came_after = came_next + came_later
    came_before = came_after.T.tocsr()
    total = (came_after + came_before / 2).sorted_indices().tocoo()
    # Complex numbers sort by their real part first. Unlike a lexsort, that gains from the rows being in order.
    strongest_first = np.argsort(total.row - 1j * total.data, stable=True)
    row_starts = np.r_[0, np.bincount(total.row).cumsum()]
    place_in_row = np.arange(len(total.row)) - row_starts[total.row]
    kept = strongest_first[place_in_row < _MOST_NEIGHBOURS]

    item = total.row[kept]
    neighbour = total.col[kept]
    strengths = np.zeros((0, 3), np.float32)
    if len(kept):
        strengths = np.stack([counts[item, neighbour] for counts in (came_next, came_later, came_before)], axis=1)
    return Transitions(items, np.searchsorted(item, np.arange(len(items) + 1)), neighbour, strengths)


def _rank_by_recency(past: PastItems) -> Int64[np.ndarray, " entries"]:
    """Returns how many of its history's items were met later than each one. Those of one instant tie."""
    latest_first = np.argsort((past.history << 32) - past.position)  # far quicker than a lexsort
    history = past.history[latest_first]
    firsts, instant = find_runs(history, past.time[latest_first])
    ranks = np.zeros(len(history), np.int64)
    ranks[latest_first] = firsts[instant] - history.searchsorted(history)
    return ranks
