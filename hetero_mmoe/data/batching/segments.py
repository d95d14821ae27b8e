"""For an encoder that keeps a state: groups of one user's training rows, whose events are encoded only once."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Int, Int64

from hetero_mmoe.config import UNLIMITED
from hetero_mmoe.data.batching.requests import Requests
from hetero_mmoe.data.batching.row_groups import concatenate_groups, find_group_starts, mark_changes, measure_groups
from hetero_mmoe.data.store import Store

_LEAST_SPAN = 64  # the events that may always lie between a segment's first and last row


class Segments(NamedTuple):
    first: Int64[np.ndarray, " segments"]  # the segment's first row
    size: Int64[np.ndarray, " segments"]  # in rows
    start: Int64[np.ndarray, " segments"]  # its timeline is the events from `start` to `end`
    end: Int64[np.ndarray, " segments"]

    def list_rows(
        self, chosen: Int[np.ndarray, "*shape T"], padded_size: int
    ) -> tuple[Int64[np.ndarray, "*shape B"], Int64[np.ndarray, "*shape B"]]:
        """Returns the rows of each T segments, padded to `padded_size`, and to which of the T each belongs."""
        return concatenate_groups(self.first, self.size, chosen, padded_size)


def cut_segments(store: Store, max_rows: int, reach: int, requests: Requests | None = None) -> Segments:
    """Cuts each user's training rows into even segments. A timeline starts `reach` events before its first row.

    A segment is cut again where many events lie between its rows, so that no timeline is much longer than `reach`.

    With `requests`, each of which must be one user's, no cut falls inside one. A segment may then have up to a request
    more than `max_rows`, and its rows are positions in the requests' `order`.
    """
    rows = requests.order if requests else store.rows("train")
    user = store.impressions["user"][rows]
    history_start = store.impressions["start"][rows]
    history_end = store.impressions["end"][rows]
    # Every row goes where the first row of its request does.
    leader = find_group_starts(requests.is_first) if requests else np.arange(len(user))

    is_new_user = mark_changes(user)
    _, user_sizes = measure_groups(is_new_user)
    user_size = np.repeat(user_sizes, user_sizes)
    part_count = -(-user_size // max_rows)
    part = (leader - find_group_starts(is_new_user)) * part_count // user_size
    is_first = is_new_user | mark_changes(part)
    if reach != UNLIMITED:
        events_since_first = history_end[leader] - history_end[find_group_starts(is_first)]
        is_first |= mark_changes(events_since_first // max(reach // 4, _LEAST_SPAN))

    first, size = measure_groups(is_first)
    timeline_start = history_start[first]
    if reach != UNLIMITED:
        timeline_start = np.maximum(timeline_start, np.minimum.reduceat(history_end, first) - reach)
    return Segments(first, size, timeline_start, np.maximum.reduceat(history_end, first))
