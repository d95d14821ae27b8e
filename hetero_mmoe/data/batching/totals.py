"""Decayed sums of outcomes by key, as they stood at any point of a sequence of events.

For one key, the sums after an event are   outcomes + (the sums before) * 2 ** -(time since then / half-life).
Sorted by key, that is one bidiagonal system for all keys, which LAPACK solves in one pass.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int, Int64, UInt64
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

    def take(self, rows: Int[np.ndarray, "*rows"], found: Bool[np.ndarray, "*rows"]) -> "Totals":
        """Blank where not `found`."""
        taken = Totals.blank(found.size, self.latest.shape[1])
        for target, source in zip(taken, self, strict=True):
            target[found.ravel()] = source[rows[found]]
        return Totals(*(x.reshape(*found.shape, *x.shape[1:]) for x in taken))


def totals_before(
    events: Totals,
    keys: UInt64[np.ndarray, "events K"],
    asked: UInt64[np.ndarray, "rows A"],
    ends: Int[np.ndarray, " rows"],
    capacity: int = 0,
) -> Totals:
    """Returns, for each key that a row asks for, the totals of the events before the row's end that have it.

    With a `capacity`, only that many keys are held: a new one replaces the one that was met longest ago.
    """
    event, column = np.nonzero(keys)  # an entry for each key of each event
    met, stops = keys[event, column], np.searchsorted(event, ends)[:, None]
    oldest = _oldest_held(met, capacity) if capacity else np.zeros(len(met) + 1, int)

    wanted, asked_rank = np.unique(asked, return_inverse=True)
    rank = np.searchsorted(wanted, met).clip(max=len(wanted) - 1)
    entries = np.flatnonzero(wanted[rank] == met)
    if not len(entries):
        return events.take(asked_rank, np.zeros(asked.shape, bool))
    entries = entries[np.argsort(rank[entries], kind="stable")]
    rank = rank[entries]
    goes_on = np.r_[False, (rank[1:] == rank[:-1]) & (entries[:-1] >= oldest[entries[1:]])]

    last = np.searchsorted(rank * len(met) + entries, asked_rank * len(met) + stops) - 1
    found = (last >= 0) & (rank[last] == asked_rank) & (entries[last] >= oldest[stops])
    return _running(events, event[entries], goes_on).take(last, found)


def _running(events: Totals, order: Int[np.ndarray, " entries"], goes_on: Bool[np.ndarray, " entries"]) -> Totals:
    """The totals after each of the events in `order`. They start from zero wherever `goes_on` is false."""
    latest = events.latest[order]
    gaps = np.where(goes_on[1:], np.diff(latest[:, 0]), 0) / 1e6
    sums, band = np.empty((*latest.shape, len(HALF_LIVES)), np.float32), np.ones((2, len(order)), order="F")
    for scale, half_life in enumerate(HALF_LIVES):
        band[1, :-1] = -np.exp2(-gaps / half_life) * goes_on[1:]
        sums[..., scale] = dtbtrs(band, events.sums[order, :, scale], uplo="L", diag="U")[0]
    marks = np.where((latest != NEVER) | ~goes_on[:, None], np.arange(len(order))[:, None], 0)
    return Totals(np.take_along_axis(latest, np.maximum.accumulate(marks, axis=0), axis=0), sums)


def _oldest_held(keys: UInt64[np.ndarray, " entries"], capacity: int) -> Int64[np.ndarray, " entries_and_one"]:
    """Returns, before each entry and after the last, the position from which on every key is still held."""
    order, count = np.argsort(keys, kind="stable"), len(keys)
    repeats = keys[order[1:]] == keys[order[:-1]]
    if count - repeats.sum() <= capacity:
        return np.zeros(count + 1, np.int64)
    earlier, later = np.full(count, -1), np.full(count, count)
    earlier[order[1:][repeats]], later[order[:-1][repeats]] = order[:-1][repeats], order[1:][repeats]
    found, oldest, held, next_entry = [0], 0, 0, later.tolist()
    for entry, previous in enumerate(earlier.tolist()):
        held += previous < oldest
        if held > capacity:
            while next_entry[oldest] <= entry:  # its key has been met again since
                oldest += 1
            oldest, held = oldest + 1, capacity
        found.append(oldest)
    return np.array(found)


def latest_keys(keys: UInt64[np.ndarray, "events K"], most: int) -> UInt64[np.ndarray, " keys"]:
    """The `most` distinct keys that were met last, the latest at the end."""
    distinct, from_end = np.unique(keys[keys != NO_KEY][::-1], return_index=True)
    return distinct[np.argsort(from_end)[:most]][::-1]
