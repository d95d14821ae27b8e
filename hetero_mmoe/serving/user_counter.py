"""One user's lifelong counts, as a state keeps them. data/batching/counts.py says what they are."""

import numpy as np
from jaxtyping import Float32, Int64, UInt64

from hetero_mmoe.batch import HALF_LIVES
from hetero_mmoe.data.batching.cells import Cells
from hetero_mmoe.data.batching.counts import Counts, compute_channels, compute_keys, find_counts_shape
from hetero_mmoe.data.batching.totals import NO_KEY, Totals, find_latest_keys, sum_events_before
from hetero_mmoe.data.fitted import Fitted

_HALF_LIVES = np.array(HALF_LIVES, float)

KeptCounts = tuple[np.ndarray, ...]
"""What is kept of one user: for each group, its keys and the two arrays of their `Totals`, the least recent first."""


class UserCounter:
    """Counts for one user's requests. With the capacities of a streaming model, what it keeps has a fixed size.

    Attributes:
        initial_state: What is kept of a user with no events.
    """

    def __init__(self, fitted: Fitted) -> None:
        from hetero_mmoe.serving import count_loops  # which imports Numba

        self._loops = count_loops
        self._fields = fitted.counted
        self._group_fields = fitted.shared
        self._capacities = [1, *(fitted.capacities.get(field.name, 0) for field in fitted.shared)]
        self._shape = find_counts_shape(fitted)
        _, channels, _ = self._shape
        self.initial_state: KeptCounts = ()
        for capacity in self._capacities:
            self.initial_state += (np.full(capacity, NO_KEY, np.uint64), *Totals.blank(capacity, channels))

    def update(self, kept: KeptCounts, events: Cells, times: Int64[np.ndarray, " events"]) -> KeptCounts:
        """Returns the counts after `events`, which are in time order and later than all that `kept` has counted."""
        outcomes = compute_channels(self._fields, events, len(times))
        arrays: KeptCounts = ()
        for group, event_keys in enumerate(self._compute_group_keys(events, len(times))):
            keys, latest, sums = kept[3 * group : 3 * group + 3]
            if self._capacities[group]:
                arrays += self._loops.add_events(_HALF_LIVES, keys, latest, sums, event_keys, times, outcomes)
            else:
                arrays += _add_events_without_limit(keys, latest, sums, event_keys, times, outcomes)
        return arrays

    def compute_counts(self, kept: KeptCounts, candidates: Cells, time: Int64[np.ndarray, " rows"]) -> Counts:
        """Returns each candidate's counts at its time."""
        counts = np.zeros((len(time), *self._shape), np.float32)
        for group, queries in enumerate(self._compute_group_keys(candidates, len(time))):
            keys, latest, sums = kept[3 * group : 3 * group + 3]
            self._loops.count_group(_HALF_LIVES, keys, latest, sums, keys.argsort(), queries, time, counts[:, group])
        return counts

    def _compute_group_keys(self, cells: Cells, count: int) -> list[UInt64[np.ndarray, "rows K"]]:
        all_events = np.ones((count, 1), np.uint64)
        return [all_events, *(compute_keys(field, cells[field.name]) for field in self._group_fields)]


def _add_events_without_limit(
    keys: UInt64[np.ndarray, " keys"],
    latest: Int64[np.ndarray, "keys channels"],
    sums: Float32[np.ndarray, "keys channels scales"],
    event_keys: UInt64[np.ndarray, "events K"],
    times: Int64[np.ndarray, " events"],
    outcomes: Float32[np.ndarray, "events channels"],
) -> KeptCounts:
    """Returns a group that keeps every key, after some events. A key's totals so far stand as one earlier event."""
    earlier_keys = np.zeros((len(keys), event_keys.shape[1]), np.uint64)
    earlier_keys[:, 0] = keys
    all_keys = np.concatenate([earlier_keys, event_keys])
    all_totals = Totals.concatenate([Totals(latest, sums), Totals.of_events(times, outcomes)])

    kept_keys = find_latest_keys(all_keys)
    totals = sum_events_before(all_totals, all_keys, kept_keys[:, None], np.full(len(kept_keys), len(all_keys)))
    return kept_keys, totals.latest[:, 0], totals.sums[:, 0]
