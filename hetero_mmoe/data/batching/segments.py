"""Segments: groups of one user's rows that share a timeline, whose events are embedded only once."""

import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Int, Int64

from hetero_mmoe.config import UNLIMITED, Config
from hetero_mmoe.data.batching.batches import PADDING, pad_rows
from hetero_mmoe.data.batching.requests import Requests, separate_rows
from hetero_mmoe.data.batching.row_groups import concatenate_groups, find_group_starts, mark_changes, measure_groups
from hetero_mmoe.data.store import Log, Store

_LEAST_SPAN = 64  # the events that may always lie between a segment's first and last row
_READS_FOR_A_TOKEN = 24  # so many rows that read an event take as much time and cache as encoding it does


class Segments(NamedTuple):
    first: Int64[np.ndarray, " segments"]  # the segment's first row
    size: Int64[np.ndarray, " segments"]  # in rows
    start: Int64[np.ndarray, " segments"]  # its timeline is the events from `start` to `end`
    end: Int64[np.ndarray, " segments"]

    @property
    def lengths(self) -> Int64[np.ndarray, " segments"]:
        return self.end - self.start

    def list_rows(
        self, chosen: Int[np.ndarray, "*shape T"], padded_size: int
    ) -> tuple[Int64[np.ndarray, "*shape B"], Int64[np.ndarray, "*shape B"]]:
        """Returns the rows of each T segments, padded to `padded_size`, and to which of the T each belongs."""
        return concatenate_groups(self.first, self.size, chosen, padded_size)

    def deal(
        self, chosen: Int[np.ndarray, " chosen"], layout: tuple[int, int, int]
    ) -> tuple[Int64[np.ndarray, "batches devices micro_batches T"], int]:
        """Gives segments to batches of this layout, the largest first, so that all get about equally many rows.

        Also returns the rows to pad a micro-batch to. That is a power of two, so that few shapes are compiled.
        """
        devices, micro_batches, timelines = layout
        batches = -(-len(chosen) // math.prod(layout))
        by_size = chosen[np.argsort(-self.size[chosen], stable=True)]
        dealt = np.moveaxis(pad_rows(by_size, (timelines, batches, devices, micro_batches)), 0, -1)
        most_rows = int(np.where(dealt == PADDING, 0, self.size[dealt]).sum(axis=-1).max())
        return dealt, 1 << (most_rows - 1).bit_length()

    def find_events(self, chosen: Int[np.ndarray, "*shape T"]) -> tuple[np.ndarray, np.ndarray]:
        """Returns where the chosen segments' timelines start and end. Those of padding are empty."""
        is_padding = chosen == PADDING
        return np.where(is_padding, 0, self.start[chosen]), np.where(is_padding, 0, self.end[chosen])


def count_tokens(events: int, rows: float) -> int:
    """Returns the cost, in encoded events, of encoding so many `events` and having so many `rows` read each."""
    return round(events * (1 + rows / _READS_FOR_A_TOKEN))


def cut_training_segments(store: Store, config: Config, requests: Requests | None = None) -> Segments:
    """Without `requests`, the segments' rows are the store's, since its training rows come first."""
    max_rows = min(config.train.segment_rows, config.train.batch_size)
    return cut_segments(store, requests or separate_rows(store.rows("train")), max_rows, config.events_before_a_row)


def cut_segments(log: Log, requests: Requests, max_rows: int, reach: int) -> Segments:
    """Cuts each user's rows into even segments. A timeline starts `reach` events before its first row.

    A segment is cut again where many events lie between its rows, so that no timeline is much longer than `reach`.

    The rows are those of `requests`, which come user by user, and each of which must be one user's. No cut falls inside
    a request, so a segment may have up to a request more than `max_rows`. Its rows are positions in their `order`.
    """
    user = log.impressions["user"][requests.order]
    history_start = log.impressions["start"][requests.order]
    history_end = log.impressions["end"][requests.order]
    leader = find_group_starts(requests.is_first)  # every row goes where the first row of its request does

    is_new_user = mark_changes(user) | mark_changes(history_start)  # each of a user's `history.lists` is a timeline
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
