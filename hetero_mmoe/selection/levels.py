"""A column as a few levels: its commonest categories, its few distinct numbers, or quantile bins."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int64, UInt8

from hetero_mmoe.selection.blocks import Counts, is_present

MOST_LEVELS = 32
_FEWEST_ROWS = 10  # of a category that is not pooled


class Levels(NamedTuple):
    """There is a level for each mark, then one for all other values, then one for missing cells."""

    marks: Float[np.ndarray, " marks"]  # the bins' upper edges, or categories with the commonest first
    binned: bool

    @property
    def size(self) -> int:
        return len(self.marks) + 2

    def codes(self, values: Float[np.ndarray, " rows"]) -> UInt8[np.ndarray, " rows"]:
        """Returns each value's level. Comparing with every mark is several times faster than a binary search."""
        marks = narrow if ((narrow := self.marks.astype(values.dtype)) == self.marks).all() else self.marks
        values, count = np.ascontiguousarray(values, marks.dtype), len(marks)
        if self.binned:
            codes = (values[None] > marks[:, None]).view(np.uint8).sum(axis=0, dtype=np.uint8)
        else:
            from_end = np.arange(count, 0, -1, dtype=np.uint8)[:, None]
            codes = count - ((values[None] == marks[:, None]) * from_end).sum(axis=0, dtype=np.uint8)
        codes[~is_present(values)] = count + 1
        return codes

    def tally(self, found: Counts, rows: int) -> Int64[np.ndarray, " levels"]:
        """The rows in each level."""
        values, counts = found
        if self.binned:
            sizes = np.diff(np.append(0, counts.cumsum())[np.searchsorted(values, self.marks, "right")], prepend=0)
        else:
            sizes = counts[np.searchsorted(values, self.marks)]
        return np.append(sizes, [counts.sum() - sizes.sum(), rows - counts.sum()]).astype(np.int64)


def categories(found: Counts, most: int = MOST_LEVELS) -> Levels:
    """Returns at most `most` levels, with the rare ones pooled: mutual information favours a column of many."""
    values, counts = found
    order = np.argsort(-counts, kind="stable")
    if len(order) > most:
        order = order[: most - 1][counts[order[: most - 1]] >= _FEWEST_ROWS]
    return Levels(values[order], binned=False)


def quantile_bins(found: Counts, bins: int) -> Levels:
    """Returns bins of equal rows. A value with a bin's worth gets its own, as all do if there are few."""
    values, counts = found
    if len(values) <= MOST_LEVELS:
        return Levels(values[:-1], binned=True)
    edges = np.searchsorted(counts.cumsum() * bins, counts.sum() * np.arange(1, bins))
    edges = np.union1d(edges, edges[counts[edges] * bins >= counts.sum()] - 1)
    return Levels(values[edges[(edges >= 0) & (edges < len(values) - 1)]], binned=True)
