"""Caps the users who have far more rows than anybody else, such as a crawler, or an id that stands for all guests.

Many settings follow from a count of rows or events. Uncapped, one such user would choose them for everybody.
"""

import numpy as np
from jaxtyping import Bool, Int64, UInt64

from hetero_mmoe.data import ids
from hetero_mmoe.data.store import Store

_TYPICAL_QUANTILE = 0.99
# A heavy user has more than so many times the typical number of rows, and more than so many rows.
_TIMES_TYPICAL = 10
_FEWEST_ROWS = 1000


def is_within_cap(users: UInt64[np.ndarray, " rows"]) -> Bool[np.ndarray, " rows"]:
    """Returns which rows count, if each user's lie together. A heavy user keeps as many as the 99th percentile has."""
    is_kept = np.ones(len(users), bool)
    if not len(users):
        return is_kept
    starts = np.flatnonzero(np.r_[True, users[1:] != users[:-1]])
    sizes = np.diff(starts, append=len(users))
    is_named = users[starts] != ids.MISSING
    if not is_named.any():
        return is_kept
    typical = np.quantile(sizes[is_named], _TYPICAL_QUANTILE, method="lower")
    is_heavy = is_named & (sizes > max(_TIMES_TYPICAL * typical, _FEWEST_ROWS))
    for start, size in zip(starts[is_heavy], sizes[is_heavy], strict=True):
        is_kept[start + typical : start + size] = False
    return is_kept


def find_capped_rows(store: Store, split: str) -> Int64[np.ndarray, " rows"]:
    """Returns the rows of a split that count."""
    rows = store.rows(split)
    return rows.start + np.flatnonzero(is_within_cap(store.impressions["user"][rows]))


def describe_cap(store: Store) -> list[str]:
    """Returns a line for the user, if the cap leaves out any training rows."""
    left_out = store.rows("train").stop - len(find_capped_rows(store, "train"))
    if not left_out:
        return []
    return [
        f"Some users have over {_TIMES_TYPICAL} times the rows of 99% of users. "
        f"{left_out:,} of those rows choose no setting and no table's size."
    ]


def cap_events(store: Store, events: Int64[np.ndarray, " events"]) -> Int64[np.ndarray, " kept"]:
    """Returns those of some ascending events that count."""
    return events[is_within_cap(store.events["user"][events])]
