"""How often each id occurs, counted a chunk at a time."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Int64, UInt64

from hetero_mmoe.data.ids import MISSING


class Tally(NamedTuple):
    ids: UInt64[np.ndarray, " ids"]  # sorted, and without the missing id
    counts: Int64[np.ndarray, " ids"]

    def most_common(self, most: int) -> list[int]:
        """Returns the commonest ids, sorted by id."""
        return sorted(self.ids[np.argsort(-self.counts, kind="stable")[:most]].tolist())

    def mean_count(self) -> float:
        return float(self.counts.sum() / max(len(self.ids), 1))


def count_ids(chunks: Iterable[UInt64[np.ndarray, "..."]]) -> Tally:
    parts = [Tally(np.zeros(0, np.uint64), np.zeros(0, np.int64))]
    for chunk in chunks:
        parts.append(Tally(*np.unique(chunk[chunk != MISSING], return_counts=True)))
        # Merging only when the new parts are as large as the first keeps the work near linear.
        if sum(len(part.ids) for part in parts[1:]) >= len(parts[0].ids):
            parts = [merge_tallies(parts)]
    return merge_tallies(parts)


def merge_tallies(parts: Sequence[Tally]) -> Tally:
    ids, position = np.unique(np.concatenate([part.ids for part in parts]), return_inverse=True)
    counts = np.bincount(position, np.concatenate([part.counts for part in parts]), len(ids))
    return Tally(ids, counts.astype(np.int64))
