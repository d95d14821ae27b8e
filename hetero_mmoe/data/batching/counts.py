"""Lifelong counts: how often, and how long ago, the user met each of the candidate's values.

A group is the events that share the candidate's value in one field; group 0 is all the user's events.
A channel is one kind of outcome, such as an order; channel 0 is any event. For each group and channel
there is a decayed sum for each half-life, and then the seconds since the latest event, or -1.
"""

from collections.abc import Iterator, Sequence

import numpy as np
from jaxtyping import Float32, Int64, UInt64

from hetero_mmoe.batch import HALF_LIVES, Field
from hetero_mmoe.data.batching.cells import Cells
from hetero_mmoe.data.batching.totals import NEVER, NO_KEY, Totals, find_latest_keys, sum_events_before
from hetero_mmoe.data.fitted import NUMBER_BINS, Fitted
from hetero_mmoe.hashing import scramble

Counts = Float32[np.ndarray, "rows groups channels scales_and_age"]
KeptCounts = tuple[np.ndarray, ...]
"""What is kept of one user: for each group, its keys and the two arrays of their `Totals`, the least recent first."""


def compute_keys(field: Field, cells: np.ndarray) -> UInt64[np.ndarray, "rows K"]:
    """Returns the keys that cells are counted under: one for each bin of a number, and none for a missing value."""
    match field.kind:
        case "id" | "ids":
            ids_per_cell = max(cells[:1].size // 2, 1)
            return np.ascontiguousarray(cells).view("<u8").reshape(len(cells), ids_per_cell)
        case "index":
            keys = cells + 1
        case "number":
            keys = np.nan_to_num(np.rint(cells * (NUMBER_BINS - 1)) + 1)
        case "vector":
            hashes = scramble(scramble(cells) + np.arange(field.size, dtype=np.uint64)[None]).sum(axis=1)
            keys = np.where(np.isnan(cells[:, 0]), np.uint64(NO_KEY), hashes)
    return keys.astype(np.uint64)[:, None]


def compute_channels(fields: Sequence[Field], events: Cells, count: int) -> Float32[np.ndarray, "events channels"]:
    """Returns the events' outcomes: a channel for each common value of an id, and x and 1 - x for a number."""
    channels = [np.ones(count)]
    for field in fields:
        if field.on_candidate:
            continue
        if field.kind == "number":
            channels += [np.nan_to_num(events[field.name]), np.nan_to_num(1 - events[field.name])]
        for value in field.common:
            channels.append(compute_keys(field, events[field.name])[:, 0] == np.uint64(value))
    return np.stack(channels, axis=1, dtype=np.float32)


def decay_to(totals: Totals, keys: UInt64[np.ndarray, "rows K"], time: Int64[np.ndarray, " rows"]) -> np.ndarray:
    """Returns one group's counts at each row's time. A cell of several ids gets their mean sums and least age."""
    ages = (time[:, None, None] - totals.latest) / 1e6
    sums = totals.sums * np.exp2(-ages[:, :, :1, None] / np.reshape(HALF_LIVES, (1, 1, 1, -1)))
    means = sums.sum(axis=1) / np.count_nonzero(keys, axis=1).clip(min=1)[:, None, None]
    least_age = np.where((totals.latest != NEVER).any(axis=1), ages.min(axis=1), -1)
    return np.concatenate([means, least_age[..., None]], axis=-1, dtype=np.float32)


class UserCounter:
    """Counts for one user's requests. With the capacities of a streaming model, what it keeps has a fixed size.

    Attributes:
        shape: That of one candidate's counts.
        initial_state: What is kept of a user with no events.
    """

    def __init__(self, fitted: Fitted) -> None:
        self._fields = fitted.counted
        self._group_fields = fitted.shared
        self._capacities = [1, *(fitted.capacities.get(field.name, 0) for field in fitted.shared)]
        self._channels = 1
        for field in fitted.counted:
            if not field.on_candidate:
                self._channels += 2 if field.kind == "number" else len(field.common)
        self.shape = (len(self._capacities), self._channels, len(HALF_LIVES) + 1)
        self.initial_state: KeptCounts = tuple(
            array for capacity in self._capacities for array in self._make_free_slots(capacity)
        )

    def update(self, kept: KeptCounts, events: Cells, times: Int64[np.ndarray, " events"]) -> KeptCounts:
        """Returns the counts after `events`, which are in time order and later than all that `kept` has counted."""
        event_totals = Totals.of_events(times, compute_channels(self._fields, events, len(times)))
        groups = zip(_split_groups(kept), self._compute_group_keys(events, len(times)), self._capacities, strict=True)
        arrays: list[np.ndarray] = []
        for (keys, totals), event_keys, capacity in groups:
            if len(times) == 1 and capacity:
                arrays += _add_one_event(keys, totals, event_keys[0], event_totals)
            else:
                arrays += self._add_events(keys, totals, event_keys, event_totals, capacity)
        return tuple(arrays)

    def compute_counts(self, kept: KeptCounts, candidates: Cells, time: Int64[np.ndarray, " rows"]) -> Counts:
        """Returns each candidate's counts at its time."""
        rows = len(time)
        queries = self._compute_group_keys(candidates, rows)
        totals = [_look_up(*group, query) for group, query in zip(_split_groups(kept), queries, strict=True)]
        counts = np.empty((rows, *self.shape), np.float32)
        for keys_per_row in {query.shape[1] for query in queries}:  # most groups have one, and are decayed together
            groups = [group for group, query in enumerate(queries) if query.shape[1] == keys_per_row]
            decayed = decay_to(
                Totals.concatenate([totals[group] for group in groups]),
                np.concatenate([queries[group] for group in groups]),
                np.tile(time, len(groups)),
            )
            counts[:, groups] = decayed.reshape(len(groups), rows, *self.shape[1:]).swapaxes(0, 1)
        return counts

    def _add_events(
        self,
        keys: UInt64[np.ndarray, " keys"],
        totals: Totals,
        event_keys: UInt64[np.ndarray, "events K"],
        event_totals: Totals,
        capacity: int,
    ) -> KeptCounts:
        """Returns one group after some events. A key's totals so far are treated as one earlier event."""
        is_used = keys != NO_KEY
        earlier_keys = np.zeros((is_used.sum(), event_keys.shape[1]), np.uint64)
        earlier_keys[:, 0] = keys[is_used]
        all_keys = np.concatenate([earlier_keys, event_keys])
        all_totals = Totals.concatenate([Totals(totals.latest[is_used], totals.sums[is_used]), event_totals])

        kept_keys = find_latest_keys(all_keys, capacity or all_keys.size)
        ends = np.full(len(kept_keys), len(all_keys))
        kept_totals = sum_events_before(all_totals, all_keys, kept_keys[:, None], ends, capacity)
        free_slots = self._make_free_slots(max(capacity - len(kept_keys), 0))
        used_slots = (kept_keys, kept_totals.latest[:, 0], kept_totals.sums[:, 0])
        return tuple(np.concatenate(parts) for parts in zip(free_slots, used_slots, strict=True))

    def _compute_group_keys(self, cells: Cells, count: int) -> list[UInt64[np.ndarray, "rows K"]]:
        all_events = np.ones((count, 1), np.uint64)
        return [all_events, *(compute_keys(field, cells[field.name]) for field in self._group_fields)]

    def _make_free_slots(self, count: int) -> KeptCounts:
        return np.full(count, NO_KEY, np.uint64), *Totals.blank(count, self._channels)


def _split_groups(kept: KeptCounts) -> Iterator[tuple[UInt64[np.ndarray, " keys"], Totals]]:
    for start in range(0, len(kept), 3):
        keys, latest, sums = kept[start : start + 3]
        yield keys, Totals(latest, sums)


def _look_up(keys: UInt64[np.ndarray, " keys"], totals: Totals, query: UInt64[np.ndarray, "rows K"]) -> Totals:
    if not len(keys):
        return totals.take(np.zeros(query.shape, int), np.zeros(query.shape, bool))
    order = np.argsort(keys)
    slots = order.take(np.searchsorted(keys[order], query), mode="clip")
    return totals.take(slots, (query != NO_KEY) & (keys[slots] == query))


def _add_one_event(
    keys: UInt64[np.ndarray, " keys"], totals: Totals, event_keys: UInt64[np.ndarray, " K"], event: Totals
) -> KeptCounts:
    """Returns a group of fixed size after one event. Each of its keys moves to the end, or evicts the first."""
    keys = keys.copy()
    latest = totals.latest.copy()
    sums = totals.sums.copy()
    for key in event_keys[event_keys != NO_KEY]:
        slot = int((keys == key).argmax())  # 0 for a new key
        key_latest = event.latest[0]
        key_sums = event.sums[0]
        if keys[slot] == key:
            decay = np.exp2((latest[slot, 0] - key_latest[0]) / 1e6 / np.array([HALF_LIVES]))
            key_latest = np.maximum(key_latest, latest[slot])
            key_sums = key_sums + sums[slot] * decay
        for array, last in ((keys, key), (latest, key_latest), (sums, key_sums)):
            array[slot:-1] = array[slot + 1 :]
            array[-1] = last
    return keys, latest, sums
