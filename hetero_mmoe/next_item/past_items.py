"""The items that a user has met, with how often and how lately. The repeat features are made from these counts."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Float32, Int, Int64, UInt64

from hetero_mmoe.batch import HALF_LIVES
from hetero_mmoe.data.ranges import find_runs

# Two columns that a request's events have beside the model's fields.
ITEM = "@item"
IS_TARGET = "@is_target"

REPEAT_FEATURES = 6 + 2 * len(HALF_LIVES)
_HALVINGS_PER_MICROSECOND = (1e-6 / np.array(HALF_LIVES)).astype(np.float32)


class PastItems(NamedTuple):
    """An entry for each history and item, sorted by both."""

    history: Int64[np.ndarray, " entries"]
    item: UInt64[np.ndarray, " entries"]
    time: Int64[np.ndarray, " entries"]  # of the item's latest event
    position: Int64[np.ndarray, " entries"]  # of that event in the history, from 1
    counts: Float32[np.ndarray, "entries 2 half_lives"]  # of all its events, and of the targets; decayed until `time`

    @property
    def target_count(self) -> Float32[np.ndarray, " entries"]:
        """The number of the item's events that are of a kind which the task predicts. The last half-life is endless."""
        return self.counts[:, 1, -1]

    def take(self, entries: np.ndarray) -> "PastItems":
        return PastItems(*(column[entries] for column in self))


def count_past_items(
    history: Int[np.ndarray, " events"],
    items: UInt64[np.ndarray, " events"],
    times: Int64[np.ndarray, " events"],
    positions: Int[np.ndarray, " events"],
    are_targets: Bool[np.ndarray, " events"],
    earlier: PastItems | None = None,
) -> PastItems:
    """Returns the entries of some events, which are in time order, merged with the `earlier` entries."""
    counts = np.ones((len(items), 2, len(HALF_LIVES)), np.float32)
    counts[~are_targets, 1] = 0
    unmerged = PastItems(history, items, times, positions, counts)
    if earlier is not None:
        unmerged = PastItems(*map(np.concatenate, zip(earlier, unmerged, strict=True)))
    if not len(unmerged.item):
        return unmerged

    unmerged = unmerged.take(np.lexsort((unmerged.item, unmerged.history)))
    firsts, entry = find_runs(unmerged.history, unmerged.item)
    lasts = np.append(firsts[1:], len(entry)) - 1
    merged = unmerged.take(lasts)
    decayed = unmerged.counts * _decay(merged.time[entry] - unmerged.time)
    return merged._replace(counts=np.add.reduceat(decayed, firsts))


def compute_repeat_features(past: PastItems) -> Float32[np.ndarray, "entries REPEAT_FEATURES"]:
    """Returns what tells whether an item will come again. Ages count back from the history's latest event.

    Stored weights multiply these columns, so their order must stay.
    """
    if not len(past.item):
        return np.zeros((0, REPEAT_FEATURES), np.float32)
    firsts, history = find_runs(past.history)
    age = np.maximum.reduceat(past.time, firsts)[history] - past.time
    history_length = np.maximum.reduceat(past.position, firsts)[history]
    columns = [
        np.ones(len(age)),
        past.target_count > 0,
        age == 0,
        np.log(history_length),
        np.log1p(age / 1e6) / 4,
        np.log1p(history_length - past.position),
        np.log1p(past.counts * _decay(age)).reshape(len(age), -1),
    ]
    return np.column_stack(columns).astype(np.float32)


def _decay(microseconds: Int64[np.ndarray, " entries"]) -> Float[np.ndarray, "entries 1 half_lives"]:
    return np.exp2(-microseconds.astype(np.float32)[:, None, None] * _HALVINGS_PER_MICROSECOND)


class PastItemCounter:
    """Keeps one user's past items for serving, as the columns of `PastItems` without `history`.

    A user state has a fixed size, so it evicts the items that were met longest ago. An empty slot has position 0.
    """

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self.initial_state: tuple[np.ndarray, ...] = (
            np.zeros(capacity, np.uint64),
            np.zeros(capacity, np.int64),
            np.zeros(capacity, np.int64),
            np.zeros((capacity, 2, len(HALF_LIVES)), np.float32),
        )

    def update(
        self,
        arrays: tuple[np.ndarray, ...],
        events: dict[str, np.ndarray],
        times: Int64[np.ndarray, " events"],
        fixed_size: bool,
    ) -> tuple[np.ndarray, ...]:
        """Returns the arrays after `events`, which are in time order and later than all that the arrays count."""
        earlier = unpack_past_items(arrays)
        positions = earlier.position.max(initial=0) + 1 + np.arange(len(times))
        history = np.zeros(len(times), np.int64)
        past = count_past_items(history, events[ITEM], times, positions, events[IS_TARGET], earlier)
        if not fixed_size:
            return tuple(past[1:])

        latest = np.argsort(-past.position)[: self._capacity]
        columns = past.take(np.sort(latest))[1:]
        empty_slots = [column[len(latest) :] for column in self.initial_state]
        return tuple(map(np.concatenate, zip(columns, empty_slots, strict=True)))


def unpack_past_items(arrays: tuple[np.ndarray, ...]) -> PastItems:
    """Returns the entries in the arrays of a `PastItemCounter`."""
    slots = PastItems(np.zeros(len(arrays[0]), np.int64), *arrays)
    return slots.take(slots.position > 0)
