"""Requests: the rows that were ranked together. A listwise loss needs all of a request's rows in one micro-batch."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int, Int32, Int64, UInt64

from hetero_mmoe.data import ids
from hetero_mmoe.data.batching.batches import PADDING
from hetero_mmoe.data.batching.row_groups import find_group_starts, mark_changes, measure_groups
from hetero_mmoe.data.store import Log
from hetero_mmoe.hashing import scramble


class Requests(NamedTuple):
    """Some rows of a log, reordered so that each request is a run. Requests are in the order of their first rows."""

    order: Int64[np.ndarray, " rows"]
    is_first: Bool[np.ndarray, " rows"]  # at each position of `order`, whether a request begins

    def take(
        self, positions: Int[np.ndarray, "*shape B"]
    ) -> tuple[Int64[np.ndarray, "*shape B"], Int32[np.ndarray, "*shape B"]]:
        """Returns the rows at these positions, which hold whole requests and padding, and their `Targets.request`."""
        is_padding = positions == PADDING
        rows = np.where(is_padding, PADDING, self.order[positions])
        return rows, find_group_starts(self.is_first[positions] | is_padding).astype(np.int32)


def find_request_keys(log: Log, rows: slice) -> UInt64[np.ndarray, " rows"] | None:
    """Returns what names each row's request: its column, else its user and instant. An unknown one is a missing id."""
    if log.description.request:
        return log.impressions["request"][rows]
    if not (log.description.user and log.description.time):
        return None
    users = log.impressions["user"][rows]
    keys = scramble(users ^ scramble(log.impressions["time"][rows]))
    return np.where(users == ids.MISSING, users, keys)


def group_requests(log: Log, rows: slice, max_rows: int) -> Requests:
    """Groups the rows by request. A row whose request is unknown is alone. A request of over `max_rows` is cut."""
    keys = find_request_keys(log, rows)
    if keys is None:
        return separate_rows(rows)
    indices = np.arange(len(keys))
    _, first_indices, key_numbers = np.unique(keys, return_index=True, return_inverse=True)
    request = np.where(keys == ids.MISSING, indices, first_indices[key_numbers])
    order = np.argsort(request, kind="stable")

    # A large request's rows go to its parts in turn. A log often lists the best first, and each part should get some.
    is_first = mark_changes(request[order])
    _, sizes = measure_groups(is_first)
    part_counts = np.repeat(-(-sizes // max_rows), sizes)
    starts = find_group_starts(is_first)
    part = starts + (indices - starts) % part_counts
    by_part = np.argsort(part, kind="stable")
    return Requests(rows.start + order[by_part], mark_changes(part[by_part]))


def separate_rows(rows: slice) -> Requests:
    """Returns each row as a request of its own."""
    order = np.arange(rows.start, rows.stop)
    return Requests(order, np.ones(len(order), bool))
