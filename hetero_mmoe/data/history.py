"""The point-in-time rule: an impression sees its user's events that are strictly earlier than a given time.

That time is the impression's own, less the description's `history.delay`. So `end` is the first event at or after it.
"""

import numpy as np
from jaxtyping import Int64, UInt64

from hetero_mmoe.data import ids
from hetero_mmoe.data.arrays import Columns


def find_visible_range(
    events: Columns, users: UInt64[np.ndarray, " rows"], visible_before: Int64[np.ndarray, " rows"]
) -> Columns:
    """Returns the `start` and `end` of each history in `events`, which are sorted by user and time.

    One bisection runs for all rows at once. A row with no user has no history.
    """
    start = np.searchsorted(events["user"], users, side="left")
    high = np.where(users == ids.MISSING, start, np.searchsorted(events["user"], users, side="right"))
    low = start.copy()
    while (low < high).any():
        open_rows = np.flatnonzero(low < high)
        middle = (low[open_rows] + high[open_rows]) // 2
        earlier = events["time"][middle] < visible_before[open_rows]
        low[open_rows[earlier]] = middle[earlier] + 1
        high[open_rows[~earlier]] = middle[~earlier]
    return {"start": start, "end": low}
