"""Decayed sums by key, as of any time. A look-up is two binary searches, however many events a key has."""

import functools
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Float32, Int, Int64, UInt64

from hetero_mmoe.data import ids
from hetero_mmoe.data.batching.totals import accumulate_decayed
from hetero_mmoe.data.item_counts.settings import HALF_LIVES
from hetero_mmoe.tables.times import SECOND

NOT_YET = 2**62  # as the time of a first event
_HALVINGS_PER_MICROSECOND = (1 / SECOND / np.array(HALF_LIVES)).astype(np.float32)
_MOST_HALVINGS = 60  # so that no sum becomes a subnormal number, which would be slow


class Entries(NamedTuple):
    """Each is one event, or stands for all events of its key up to its time."""

    key: UInt64[np.ndarray, " entries"]
    time: Int64[np.ndarray, " entries"]
    first: Int64[np.ndarray, " entries"]  # the time of its first event
    sums: Float32[np.ndarray, "entries channels scales"]  # as of `time`

    @classmethod
    def of_events(
        cls,
        key: UInt64[np.ndarray, " events"],
        time: Int64[np.ndarray, " events"],
        channels: Float32[np.ndarray, "events channels"],
    ) -> "Entries":
        """Leaves out the events whose key is missing."""
        has_key = key != ids.MISSING
        time = time[has_key]
        sums = np.broadcast_to(channels[has_key, :, None], (len(time), channels.shape[1], len(HALF_LIVES)))
        return cls(key[has_key], time, time, sums)


class Index:
    """The running sums after each entry, sorted by key and time.

    Attributes:
        keys: The distinct ones, sorted. A key's *number* is its position here.
    """

    def __init__(self, *parts: Entries) -> None:
        key, time, first, sums = map(np.concatenate, zip(*parts, strict=True))
        self.keys, numbers = np.unique(key, return_inverse=True)
        self._distinct_times, ranks = np.unique(time, return_inverse=True)
        codes = self._encode(numbers, ranks)
        order = np.argsort(codes)
        self._codes = codes[order]
        self._starts = np.r_[0, np.bincount(numbers).cumsum()]  # of each key's entries
        self._first = np.minimum.reduceat(first[order], self._starts[:-1])
        continues = np.diff(numbers[order], prepend=-1) == 0
        self._sums = accumulate_decayed(time[order], sums[order], continues, HALF_LIVES)

    def look_up(
        self, keys: UInt64[np.ndarray, "*#shape"], before: Int[np.ndarray, "*#shape"]
    ) -> tuple[Float32[np.ndarray, "*shape channels scales"], Int64[np.ndarray, "*shape"]]:
        """Returns each key's sums over the events before a time, decayed until then, and its first event's time."""
        if not len(self.keys):
            shape = np.broadcast_shapes(keys.shape, before.shape)
            return np.zeros((*shape, *self._sums.shape[1:]), np.float32), np.full(shape, NOT_YET)
        numbers = self.keys[:-1].searchsorted(keys)
        is_found = self.keys[numbers] == keys
        if before.size == 1 and before.item() > self._distinct_times[-1]:  # as for a request in the present
            last = self._starts[1:][numbers] - 1
            times = self._last_times[numbers]
        else:
            time_ranks = np.searchsorted(self._distinct_times, before)
            last = np.searchsorted(self._codes, self._encode(numbers, time_ranks)) - 1
            is_found = is_found & (last >= self._starts[numbers])
            times = self._get_times(last)
        factors = compute_decay(before - times) * is_found[..., None]
        sums = self._sums.take(last, axis=0) * factors[..., None, :]
        return sums, np.where(is_found, self._first[numbers], NOT_YET)

    def summarise(self) -> Entries:
        """Returns one entry for each key, in place of all that it has."""
        return Entries(self.keys, self._last_times, self._first, self._sums[self._starts[1:] - 1])

    @functools.cached_property
    def _last_times(self) -> Int64[np.ndarray, " keys"]:
        return self._get_times(self._starts[1:] - 1)

    def _get_times(self, entries: Int[np.ndarray, "*shape"]) -> Int64[np.ndarray, "*shape"]:
        return self._distinct_times[self._codes[entries] % (len(self._distinct_times) + 1)]

    def _encode(self, numbers: np.ndarray, time_ranks: np.ndarray) -> np.ndarray:
        """Returns one integer that sorts as the pair of a key and a time does."""
        return numbers * (len(self._distinct_times) + 1) + time_ranks


def compute_decay(microseconds: Int[np.ndarray, "*shape"]) -> Float[np.ndarray, "*shape scales"]:
    halvings = microseconds.astype(np.float32)[..., None] * _HALVINGS_PER_MICROSECOND
    return np.exp2(-np.minimum(np.maximum(halvings, 0), _MOST_HALVINGS))
