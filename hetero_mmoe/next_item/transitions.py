"""Which items came shortly before and after each item in training. They recall what vectors blur: a rare pair.

Workdirs of format version 2 do not store them, and count them again. So `transitions_of` must keep its results.
"""

from dataclasses import dataclass

import numpy as np
import scipy.sparse
from jaxtyping import Float32, Int, Int64, UInt64

from hetero_mmoe.activity import doing
from hetero_mmoe.data import ids
from hetero_mmoe.data.catalogue import spans
from hetero_mmoe.data.own_items import OwnItems
from hetero_mmoe.data.store import Store

_MOST_TARGETS, _MOST_PAIRS, _LONGEST_SPAN, _NEIGHBOURS, _LATEST = 2**20, 2**22, 8, 64, 8
STRENGTHS = 6  # of a history's neighbour
_SMOOTHING, _POWER, _GAIN = 3, 0.25, 10


@dataclass(frozen=True)
class Transitions:
    """A sparse matrix, row by row. A strength is a count of pairs, discounted if its items are common."""

    items: UInt64[np.ndarray, " items"]  # sorted
    starts: Int64[np.ndarray, " items_and_one"]
    neighbours: Int[np.ndarray, " pairs"]
    strengths: Float32[np.ndarray, "pairs 3"]  # the neighbour came next, a little later, and before

    def of(self, own: OwnItems) -> tuple[np.ndarray, np.ndarray, Float32[np.ndarray, "entries 6"]]:
        """Returns each history with the neighbours of its latest items, and their strengths.

        The first three are from the items of the latest instant, and the others from the items before.
        """
        later, item = _later_items(own), ids.positions(self.items, own.item)
        used = np.flatnonzero((later < _LATEST) & (item >= 0))
        source, pair = spans(self.starts[item[used]], self.starts[item[used] + 1])
        later = later[used][source]
        keys, entry = np.unique(
            own.history[used][source] * len(self.items) + self.neighbours[pair], return_inverse=True
        )
        place, strengths = 2 * entry + (later > 0), self.strengths[pair] / (1 + later[:, None])
        sums = np.stack([np.bincount(place, x, 2 * len(keys)) for x in strengths.T], axis=1, dtype=np.float32)
        return keys // len(self.items), keys % len(self.items), np.log1p(_GAIN * sums).reshape(len(keys), STRENGTHS)


@doing("Counting transitions")
def transitions_of(store: Store, among: Int64[np.ndarray, " rows"] | None = None) -> Transitions:
    """Pairs each of the latest targets with the last events that it could see. Nearer instants count more.

    The targets are `among` those rows, by default all the training rows.
    """
    slot = store.description.slot(str(store.description.item))
    among = np.arange(store.rows("train").stop) if among is None else among
    rows = np.sort(among[np.argsort(store.impressions["time"][among], stable=True)[-_MOST_TARGETS:]])
    start, end, targets = (store.impressions[name][rows] for name in ("start", "end", slot))
    seen = end[None] - np.arange(1, min(_MOST_PAIRS // len(rows), _LONGEST_SPAN) + 1)[:, None]
    earlier = np.where(seen >= start[None], store.events[slot][seen.clip(min=0)], np.uint64(ids.MISSING))
    items = np.union1d(targets, earlier)
    target, shape = np.searchsorted(items, targets).astype(np.int32), (len(items), len(items))
    scale = scipy.sparse.diags_array(
        (np.bincount(target, minlength=len(items)) + _SMOOTHING) ** -_POWER, dtype=np.float32
    )

    times = store.events["time"][seen.clip(min=0)]
    distance = 1 + np.vstack([np.zeros_like(times[:1], bool), times[1:] != times[:-1]]).cumsum(axis=0, dtype=np.int8)

    def counted(chosen: np.ndarray) -> scipy.sparse.csr_array:
        is_pair = chosen & (earlier != ids.MISSING) & (earlier != targets[None])
        pairs = np.searchsorted(items, earlier[is_pair]).astype(np.int32), target[is_pair.nonzero()[1]]
        return scale @ scipy.sparse.csr_array((1 / distance[is_pair].astype(np.float32), pairs), shape) @ scale

    following, later = counted(distance == 1), counted(distance > 1)
    kinds = following, later, (following + later).T.tocsr()
    total = (following + later + kinds[2] / 2).tocoo()
    order = np.lexsort((total.col, -total.data, total.row))
    kept = order[np.arange(len(order)) - np.searchsorted(total.row, total.row) < _NEIGHBOURS]
    item, neighbour = total.row[kept], total.col[kept]
    strengths = (
        np.stack([kind[item, neighbour] for kind in kinds], axis=1) if len(kept) else np.zeros((0, 3), np.float32)
    )
    return Transitions(items, np.searchsorted(item, np.arange(len(items) + 1)), neighbour, strengths)


def _later_items(own: OwnItems) -> Int64[np.ndarray, " entries"]:
    """Returns how many of its history's items each one was last met before. Those of one instant tie."""
    order, later = np.lexsort((-own.time, own.history)), np.zeros(len(own.time), np.int64)
    history, time = own.history[order], own.time[order]
    opens = (np.diff(history, prepend=-1) != 0) | (np.diff(time, prepend=0) != 0)
    later[order] = np.maximum.accumulate(np.arange(len(order)) * opens) - np.searchsorted(history, history)
    return later
