"""Decayed sums of outcomes by key, as they stood at any point of a sequence of events.

For one key, the sums after an event are   outcomes + (the sums before) * 2 ** -(time since then / half-life).
Sorted by key, that is one bidiagonal system for all keys, which LAPACK solves in one pass.

An event may have several keys. An entry is one key of one event.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Float32, Int, Int64, UInt64
from scipy.linalg.lapack import dtbtrs

from hetero_mmoe.batch import HALF_LIVES

NEVER = -(2**62)  # as a time
NO_KEY = 0


class Totals(NamedTuple):
    """What is known of some events: a single one, or all with one key. Channel 0 counts every event."""

    latest: Int64[np.ndarray, "*shape channels"]  # the time of each channel's latest event
    sums: Float[np.ndarray, "*shape channels scales"]  # as of the latest event of all

    @classmethod
    def of_events(cls, time: Int64[np.ndarray, " events"], outcomes: Float[np.ndarray, "events channels"]) -> "Totals":
        sums = np.broadcast_to(outcomes[..., None], (*outcomes.shape, len(HALF_LIVES)))
        return cls(np.where(outcomes > 0, time[:, None], NEVER), sums)

    @classmethod
    def blank(cls, count: int, channels: int) -> "Totals":
        return cls(np.full((count, channels), NEVER), np.zeros((count, channels, len(HALF_LIVES)), np.float32))

    @classmethod
    def concatenate(cls, parts: list["Totals"]) -> "Totals":
        return cls(np.concatenate([part.latest for part in parts]), np.concatenate([part.sums for part in parts]))

    def take(self, rows: Int[np.ndarray, "*rows"], is_found: Bool[np.ndarray, "*rows"]) -> "Totals":
        """Returns the totals in these rows, and blank ones where `is_found` is false."""
        taken = Totals.blank(is_found.size, self.latest.shape[1])
        for target, source in zip(taken, self, strict=True):
            target[is_found.ravel()] = source[rows[is_found]]
        return Totals(*(array.reshape(*is_found.shape, *array.shape[1:]) for array in taken))


def sum_events_before(
    events: Totals,
    event_keys: UInt64[np.ndarray, "events K"],
    query_keys: UInt64[np.ndarray, "rows Q"],
    ends: Int[np.ndarray, " rows"],
    capacity: int = 0,
) -> Totals:
    """Returns, for each key that a row queries, the totals of the events before the row's end that have it.

    With a `capacity`, only that many keys are kept at a time: a new one evicts the least recently seen.
    """
    entry_events, entry_columns = np.nonzero(event_keys)
    entry_keys = event_keys[entry_events, entry_columns]
    entry_count = len(entry_keys)
    entry_ends = np.searchsorted(entry_events, ends)[:, None]
    oldest_kept = _find_oldest_kept(entry_keys, capacity) if capacity else np.zeros(entry_count + 1, int)

    # Number the queried keys, and sort the entries that have one by that number and then by time.
    distinct_keys, query_numbers = np.unique(query_keys, return_inverse=True)
    numbers = np.searchsorted(distinct_keys, entry_keys).clip(max=len(distinct_keys) - 1)
    entries = np.flatnonzero(distinct_keys[numbers] == entry_keys)
    if not len(entries):
        return events.take(query_numbers, np.zeros(query_keys.shape, bool))
    entries = entries[np.argsort(numbers[entries], kind="stable")]
    numbers = numbers[entries]

    # An entry adds to the one before it if that has the same key, and the key was not evicted in between.
    continues = np.r_[False, (numbers[1:] == numbers[:-1]) & (entries[:-1] >= oldest_kept[entries[1:]])]
    running_totals = _accumulate(events, entry_events[entries], continues)

    last = np.searchsorted(numbers * entry_count + entries, query_numbers * entry_count + entry_ends) - 1
    is_found = (last >= 0) & (numbers[last] == query_numbers) & (entries[last] >= oldest_kept[entry_ends])
    return running_totals.take(last, is_found)


def find_latest_keys(keys: UInt64[np.ndarray, "events K"]) -> UInt64[np.ndarray, " keys"]:
    """Returns the distinct keys, with the one that was seen last at the end."""
    latest_first = keys[keys != NO_KEY][::-1]
    distinct, distance_from_end = np.unique(latest_first, return_index=True)
    return distinct[np.argsort(distance_from_end)][::-1]


def accumulate_decayed(
    time: Int64[np.ndarray, " entries"],
    values: Float[np.ndarray, "entries channels scales"],
    continues: Bool[np.ndarray, " entries"],
    half_lives: Sequence[float],
) -> Float32[np.ndarray, "entries channels scales"]:
    """Returns the decayed sums after each entry. They start from zero wherever `continues` is false."""
    sums = np.empty(values.shape, np.float32)
    if not len(time):
        return sums
    gap_seconds = np.where(continues[1:], np.diff(time), 0) / 1e6
    bands = np.ones((2, len(time)), order="F")  # the diagonal, and the one below it
    for scale, half_life in enumerate(half_lives):
        bands[1, :-1] = -np.exp2(-gap_seconds / half_life) * continues[1:]
        sums[..., scale], _ = dtbtrs(bands, values[..., scale], uplo="L", diag="U")
    return sums


def _accumulate(events: Totals, order: Int[np.ndarray, " entries"], continues: Bool[np.ndarray, " entries"]) -> Totals:
    """Returns the totals after each of the events in `order`. They start from zero wherever `continues` is false."""
    latest = events.latest[order]
    sums = accumulate_decayed(latest[:, 0], events.sums[order], continues, HALF_LIVES)

    # A channel's latest time is that of the last entry that has one, since the sums last started from zero.
    sets_latest = (latest != NEVER) | ~continues[:, None]
    sources = np.maximum.accumulate(np.where(sets_latest, np.arange(len(order))[:, None], 0), axis=0)
    return Totals(np.take_along_axis(latest, sources, axis=0), sums)


def _find_oldest_kept(keys: UInt64[np.ndarray, " entries"], capacity: int) -> Int64[np.ndarray, " entries_and_one"]:
    """Returns, before each entry and after the last, the position from which on no key has been evicted."""
    count = len(keys)
    order = np.argsort(keys, kind="stable")
    is_repeat = keys[order[1:]] == keys[order[:-1]]
    if count - is_repeat.sum() <= capacity:
        return np.zeros(count + 1, np.int64)

    earlier = order[:-1][is_repeat]
    later = order[1:][is_repeat]
    previous_with_key = np.full(count, -1)
    previous_with_key[later] = earlier
    next_with_key = np.full(count, count)
    next_with_key[earlier] = later
    next_entries = next_with_key.tolist()

    oldest = 0
    kept_keys = 0
    oldest_kept = [0]
    for entry, previous in enumerate(previous_with_key.tolist()):
        if previous < oldest:
            kept_keys += 1
        if kept_keys > capacity:
            while next_entries[oldest] <= entry:  # its key has been seen again since
                oldest += 1
            oldest += 1
            kept_keys = capacity
        oldest_kept.append(oldest)
    return np.array(oldest_kept)
