"""Finds events that were logged twice, as after a retry. The first gives the second away, so that is no target."""

import numpy as np
from jaxtyping import Bool, Int64, UInt64

from hetero_mmoe.data.arrays import Columns
from hetero_mmoe.data.history import find_visible_range
from hetero_mmoe.data.target_events import is_predictable
from hetero_mmoe.hashing import hash_rows
from hetero_mmoe.tables.times import EARLIEST, SECOND
from hetero_mmoe.tasks import NextItemTask

_EVENTS_AT_A_TIME = 1 << 18


def find_event_copies(
    task: NextItemTask, events: Columns, items: UInt64[np.ndarray, " events"], among: range
) -> Bool[np.ndarray, " among"]:
    """Returns which events to predict come up to a second after one with the same user and item.

    Events of one instant do not see each other, and times that only give an order have no seconds.
    """
    is_copy = np.zeros(len(among), bool)
    for start in among[::_EVENTS_AT_A_TIME]:
        part = slice(_find_second_before(events, start), min(start + _EVENTS_AT_A_TIME, among.stop))
        has_date = events["time"][part] >= EARLIEST
        rows = part.start + np.flatnonzero(is_predictable(task, events["engagement"][part], items[part]) & has_date)
        copies = _find_quick_repeats(events, items, rows)
        copies = copies[copies >= start]
        is_copy[copies - among.start] = ~_has_order_for_times(events, events["user"][copies])
    return is_copy


def _find_second_before(events: Columns, row: int) -> int:
    """Returns the first of the user's events that `row`, or a later one, could be a copy of."""
    return find_visible_range(events, events["user"][[row]], events["time"][[row]] - SECOND)["end"][0]


def _find_quick_repeats(
    events: Columns, items: UInt64[np.ndarray, " events"], rows: Int64[np.ndarray, " rows"]
) -> Int64[np.ndarray, " repeats"]:
    """Returns those of `rows` that come up to a second after another of them with the same user and item."""
    pairs = hash_rows([events["user"][rows], items[rows]])
    order = np.argsort(pairs, stable=True)
    rows = rows[order]
    pairs = pairs[order]
    times = events["time"][rows]
    # With each pair of a user and an item in the place of a user, a row's history is its earlier repeats.
    earlier = find_visible_range({"user": pairs, "time": times}, pairs, times)
    has_earlier = earlier["end"] > earlier["start"]
    gaps = times - times[earlier["end"] - 1]
    return rows[has_earlier & (gaps <= SECOND)]


def _has_order_for_times(events: Columns, users: UInt64[np.ndarray, " users"]) -> Bool[np.ndarray, " users"]:
    """Returns whose events are a second apart from first to last, as where an order was written as times."""
    first = np.searchsorted(events["user"], users, side="left")
    last = np.searchsorted(events["user"], users, side="right") - 1
    return events["time"][last] - events["time"][first] == (last - first) * SECOND
