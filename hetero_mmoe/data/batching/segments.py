"""For an encoder that keeps a state: runs of one user's training rows, which share a pass over the timeline."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Int, Int64

from hetero_mmoe.config import UNLIMITED
from hetero_mmoe.data.batching.requests import Requests
from hetero_mmoe.data.batching.runs import concatenate_runs, find_run_starts, mark_changes, measure_runs
from hetero_mmoe.data.store import Store

_LEAST_SPAN = 64  # the events that may always lie between a segment's first and last row


class Segments(NamedTuple):
    first: Int64[np.ndarray, " segments"]  # row
    size: Int64[np.ndarray, " segments"]  # in rows
    begin: Int64[np.ndarray, " segments"]  # the pass's first event
    end: Int64[np.ndarray, " segments"]

    def rows(
        self, chosen: Int[np.ndarray, "*shape T"], capacity: int
    ) -> tuple[Int64[np.ndarray, "*shape B"], Int64[np.ndarray, "*shape B"]]:
        """Returns the rows of each T segments, padded to `capacity`, and to which of the T each belongs."""
        return concatenate_runs(self.first, self.size, chosen, capacity)


def cut_segments(store: Store, max_rows: int, reach: int, requests: Requests | None = None) -> Segments:
    """Cuts each user's training rows into even runs. A pass starts `reach` events before its first row.

    A run is cut again where many events lie between its rows, so that no pass is much longer than `reach`.

    With `requests`, each of which must be one user's, no cut falls inside one. A segment may then have up to a request
    more than `max_rows`, and its rows are positions in the requests' `order`.
    """
    rows = requests.order if requests else store.rows("train")
    user = store.impressions["user"][rows]
    history_start = store.impressions["start"][rows]
    history_end = store.impressions["end"][rows]
    # Every row goes where the first row of its request does.
    leader = find_run_starts(requests.is_first) if requests else np.arange(len(user))

    is_new_user = mark_changes(user)
    _, user_sizes = measure_runs(is_new_user)
    user_size = np.repeat(user_sizes, user_sizes)
    part_count = -(-user_size // max_rows)
    part = (leader - find_run_starts(is_new_user)) * part_count // user_size
    is_first = is_new_user | mark_changes(part)
    if reach != UNLIMITED:
        events_since_first = history_end[leader] - history_end[find_run_starts(is_first)]
        is_first |= mark_changes(events_since_first // max(reach // 4, _LEAST_SPAN))

    first, size = measure_runs(is_first)
    begin = history_start[first]
    if reach != UNLIMITED:
        begin = np.maximum(begin, np.minimum.reduceat(history_end, first) - reach)
    return Segments(first, size, begin, np.maximum.reduceat(history_end, first))
