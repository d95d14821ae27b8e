"""For the streaming encoder: runs of one user's training impressions, which share a pass over the timeline."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int, Int64

from hetero_mmoe.config import UNLIMITED
from hetero_mmoe.data.batching.batches import PADDING
from hetero_mmoe.data.store import Store

_LEAST_SPAN = 64


class Segments(NamedTuple):
    first: Int64[np.ndarray, " segments"]  # row
    size: Int64[np.ndarray, " segments"]  # in rows
    begin: Int64[np.ndarray, " segments"]  # the pass's first event
    end: Int64[np.ndarray, " segments"]

    def rows(
        self, chosen: Int[np.ndarray, "*shape T"], capacity: int
    ) -> tuple[Int64[np.ndarray, "*shape B"], Int64[np.ndarray, "*shape B"]]:
        """The rows of each T segments, padded to `capacity`, and to which of the T each belongs."""
        sizes = np.where(chosen == PADDING, 0, self.size[chosen])
        ends, places = sizes.cumsum(axis=-1), np.arange(capacity)
        timeline = (places[:, None] >= ends[..., None, :-1]).sum(axis=-1)
        rows = places + np.take_along_axis(self.first[chosen] - (ends - sizes), timeline, axis=-1)
        return np.where(places < ends[..., -1:], rows, PADDING), timeline


def segments(store: Store, most_rows: int, reach: int) -> Segments:
    """Cuts each user's training rows into even runs. A pass starts `reach` events before its first impression.

    A run is cut again where many events lie between its impressions, so that no pass is much longer than `reach`.
    """
    user, start, end = (store.impressions[name][store.rows("train")] for name in ("user", "start", "end"))
    rows, new_user = np.arange(len(user)), _changes(user)
    counts = np.diff(np.flatnonzero(new_user), append=len(rows))[new_user.cumsum() - 1]
    opens = new_user | _changes((rows - _latest(new_user)) * -(-counts // most_rows) // counts)
    if reach != UNLIMITED:
        opens |= _changes((end - end[_latest(opens)]) // max(reach // 4, _LEAST_SPAN))
    first = np.flatnonzero(opens)
    size = np.diff(first, append=len(rows))
    begin = start[first] if reach == UNLIMITED else np.maximum(start[first], end[first] - reach)
    return Segments(first, size, begin, end[first + size - 1])


def _changes(values: np.ndarray) -> Bool[np.ndarray, " rows"]:
    return np.r_[True, values[1:] != values[:-1]]


def _latest(marks: Bool[np.ndarray, " rows"]) -> Int64[np.ndarray, " rows"]:
    """Returns, for each row, the position of the last marked row up to it."""
    return np.flatnonzero(marks)[marks.cumsum() - 1]
