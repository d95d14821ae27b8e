"""Finds events that were logged twice, as after a retry. The first gives the second away, so that is no target."""

import numpy as np
from jaxtyping import Bool, UInt64

from hetero_mmoe.data import ids
from hetero_mmoe.data.arrays import Columns
from hetero_mmoe.data.history import visible_range
from hetero_mmoe.data.target_events import is_target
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
        first = slice(start, start + 1)
        lead_in = visible_range(events, events["user"][first], events["time"][first] - SECOND)["end"][0]
        part = slice(lead_in, min(start + _EVENTS_AT_A_TIME, among.stop))
        is_wanted = is_target(task, events["engagement"][part]) & (items[part] != ids.MISSING)
        rows = lead_in + np.flatnonzero(is_wanted & (events["time"][part] >= EARLIEST))
        pairs = hash_rows([events["user"][rows], items[rows]])
        order = np.argsort(pairs, stable=True)
        rows = rows[order]
        by_pair = {"user": pairs[order], "time": events["time"][rows]}
        earlier = visible_range(by_pair, by_pair["user"], by_pair["time"])
        gaps = by_pair["time"] - by_pair["time"][earlier["end"] - 1]
        is_found = (earlier["end"] > earlier["start"]) & (gaps <= SECOND) & (rows >= start)
        copies = rows[is_found]
        is_copy[copies - among.start] = ~_count_seconds(events, events["user"][copies])
    return is_copy


def _count_seconds(events: Columns, users: UInt64[np.ndarray, " users"]) -> Bool[np.ndarray, " users"]:
    """Returns whose events are a second apart from first to last, as where an order was written as times."""
    first = np.searchsorted(events["user"], users, side="left")
    last = np.searchsorted(events["user"], users, side="right") - 1
    return events["time"][last] - events["time"][first] == (last - first) * SECOND
