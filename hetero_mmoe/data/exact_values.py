"""Finds the numbers whose exact values matter, such as an amount that a tax rule or a price list fixes."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Bool, Float32, Shaped, UInt64
from scipy.special import chdtrc

from hetero_mmoe.data.ids import MISSING
from hetero_mmoe.hashing import scramble

_FEWEST_ROWS = 10  # of a value
_BINS = 16
_P_VALUE = 1e-4


def find_telling_values(
    scaled: Float32[np.ndarray, " rows"],
    labels: Bool[np.ndarray, "rows tasks"],
    owners: Sequence[UInt64[np.ndarray, " rows"]],
    most: int,
) -> tuple[float, ...]:
    """Returns the commonest values, if some task's rate differs between neighbours. Otherwise they would add noise.

    `owners` are columns of ids, such as the user and the item. Rows with one value and one owner count once:
    a price that only names a store says nothing that the store's id does not.
    """
    known = np.flatnonzero(np.isfinite(scaled))
    for owner in owners:
        named = np.where(owner[known] == MISSING, known.astype(np.uint64), owner[known])
        _, first_of_each_pair = np.unique(named ^ scramble(scaled[known]), return_index=True)
        known = known[first_of_each_pair]
    values, value_of_row, rows = np.unique(scaled[known], return_inverse=True, return_counts=True)
    commonest = np.argsort(-rows, kind="stable")[:most]
    chosen = np.sort(commonest[rows[commonest] >= _FEWEST_ROWS])
    bins = (values[chosen] * _BINS).astype(int)
    for label in labels[known].T:
        positives = np.bincount(value_of_row, label)
        if _compute_p_value(positives[chosen], rows[chosen], bins) < _P_VALUE:
            return tuple(values[chosen].tolist())
    return ()


def _compute_p_value(
    positives: Shaped[np.ndarray, " values"], rows: Shaped[np.ndarray, " values"], bins: Shaped[np.ndarray, " values"]
) -> float:
    """Pearson's chi-squared test that all values of a bin have one rate."""
    rate = np.bincount(bins, positives)[bins] / np.bincount(bins, rows)[bins]
    variance = rows * rate * (1 - rate)
    tested = variance >= 1  # with fewer expected cases, the statistic is far from chi-squared
    freedom = tested.sum() - len(np.unique(bins[tested]))
    if not freedom:
        return 1.0
    statistic = ((positives - rows * rate)[tested] ** 2 / variance[tested]).sum()
    return float(chdtrc(freedom, statistic))
