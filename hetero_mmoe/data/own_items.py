"""A user's own items, with how often and how lately each was met. They are what a recommender may repeat."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Float32, Int, Int64, UInt64

from hetero_mmoe.batch import HALF_LIVES
from hetero_mmoe.data import ids
from hetero_mmoe.tasks import NextItemTask

ITEM, IS_TARGET = "@item", "@is_target"  # among the fields of a request's events
FEATURES = 6 + 2 * len(HALF_LIVES)
_PER_MICROSECOND = (1e-6 / np.array(HALF_LIVES)).astype(np.float32)


class OwnItems(NamedTuple):
    """An entry for each history and item, sorted by both. The sums have faded until the entry's `time`."""

    history: Int64[np.ndarray, " entries"]
    item: UInt64[np.ndarray, " entries"]
    time: Int64[np.ndarray, " entries"]  # of the item's latest event
    position: Int64[np.ndarray, " entries"]  # of that event in the history, from 1
    sums: Float32[np.ndarray, "entries 2 half_lives"]  # of all events, and of those that the task predicts

    @property
    def times_had(self) -> Float32[np.ndarray, " entries"]:
        return self.sums[:, 1, -1]

    def where(self, chosen: np.ndarray) -> "OwnItems":
        return OwnItems(*(column[chosen] for column in self))


def is_target(task: NextItemTask, engagements: UInt64[np.ndarray, " events"]) -> Bool[np.ndarray, " events"]:
    """Returns which events are of a kind that the task predicts."""
    return np.isin(engagements, ids.of_texts(task.engagement + task.joined)) | (not task.engagement)


def of_events(
    history: Int[np.ndarray, " events"],
    items: UInt64[np.ndarray, " events"],
    times: Int64[np.ndarray, " events"],
    positions: Int[np.ndarray, " events"],
    are_targets: Bool[np.ndarray, " events"],
    earlier: OwnItems | None = None,
) -> OwnItems:
    """Returns the entries of some events, which are in time order, together with the `earlier` ones."""
    sums = np.ones((len(items), 2, len(HALF_LIVES)), np.float32)
    sums[~are_targets, 1] = 0
    new = OwnItems(history, items, times, positions, sums)
    both = OwnItems(*map(np.concatenate, zip(earlier, new, strict=True))) if earlier else new
    if not len(both.item):
        return both
    both = both.where(np.lexsort((both.item, both.history)))
    firsts, lasts, entry = _runs(both.history, both.item)
    faded = both.sums * _fading(both.time[lasts][entry] - both.time)
    return both.where(lasts)._replace(sums=np.add.reduceat(faded, firsts))


def features(own: OwnItems) -> Float32[np.ndarray, "entries FEATURES"]:
    """Returns what tells whether an item will come again. Ages count back from the history's latest event."""
    if not len(own.item):
        return np.zeros((0, FEATURES), np.float32)
    firsts, _, history = _runs(own.history)
    age, length = np.maximum.reduceat(own.time, firsts)[history] - own.time, np.maximum.reduceat(own.position, firsts)
    sums = np.log1p(own.sums * _fading(age)).reshape(len(age), -1)
    since = np.log1p(age / 1e6) / 4, np.log1p(length[history] - own.position)
    others = np.ones(len(age)), own.times_had > 0, age == 0, np.log(length[history]), *since
    return np.column_stack([*others, sums]).astype(np.float32)


def _fading(microseconds: Int64[np.ndarray, " entries"]) -> Float[np.ndarray, "entries 1 half_lives"]:
    return np.exp2(-microseconds.astype(np.float32)[:, None, None] * _PER_MICROSECOND)


def _runs(*keys: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns the first and the last row of each run of equal keys, and each row's run."""
    opens = np.r_[True, np.any([key[1:] != key[:-1] for key in keys], axis=0)]
    firsts = np.flatnonzero(opens)
    return firsts, np.r_[firsts[1:], len(opens)] - 1, opens.cumsum() - 1


class OwnCounter:
    """Keeps one user's own items in arrays. A state's have a fixed size, so those met longest ago make way."""

    def __init__(self, capacity: int) -> None:
        sums = np.zeros((capacity, 2, len(HALF_LIVES)), np.float32)
        self.blank: tuple[np.ndarray, ...] = (np.zeros(capacity, np.uint64), *np.zeros((2, capacity), np.int64), sums)

    def updated(
        self,
        held: tuple[np.ndarray, ...],
        events: dict[str, np.ndarray],
        times: Int64[np.ndarray, " events"],
        fixed_size: bool,
    ) -> tuple[np.ndarray, ...]:
        """Returns the arrays after `events`, which are in time order and later than all that `held` has counted."""
        positions = held[2].max() + 1 + np.arange(len(times))
        own = of_events(positions * 0, events[ITEM], times, positions, events[IS_TARGET], held_items(held))
        if not fixed_size:
            return tuple(own[1:])
        kept = own.where(np.sort(np.argsort(-own.position)[: len(held[0])]))
        return tuple(np.concatenate([x, blank[len(x) :]]) for x, blank in zip(kept[1:], self.blank, strict=True))


def held_items(held: tuple[np.ndarray, ...]) -> OwnItems:
    """Returns the entries in the arrays of an `OwnCounter`."""
    return OwnItems(np.zeros(len(held[0]), np.int64), *held).where(held[2] > 0)
