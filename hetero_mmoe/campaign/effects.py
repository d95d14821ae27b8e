"""The effect of each value of a column with many, such as a postcode, on the log odds of a response.

An effect is shrunk by empirical Bayes: far if its value has few rows, or if the column's values differ little.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from hetero_mmoe.clusters import Clusters
from hetero_mmoe.selection.blocks import is_present
from hetero_mmoe.selection.levels import MOST_LEVELS

Values = Float[np.ndarray, " rows"]
_LEAST_Z = 3.5


class Effects(NamedTuple):
    values: Float[np.ndarray, " distinct"]  # sorted
    effects: Float[np.ndarray, " distinct"]
    out_of_fold: Values  # each row's effect, from the rows of other folds, so that none is told its own label


def effects_of(
    values: Values, labels: Values, clusters: Clusters, folds: Int[np.ndarray, " rows"], is_category: bool
) -> Effects | None:
    """Returns None unless the values differ beyond chance. Numbers must differ from their neighbours too.

    The rows of one cluster with one value are one observation, and must be in one fold.
    """
    known = is_present(values)
    distinct, row_level = np.unique(values[known], return_inverse=True)
    if len(distinct) <= MOST_LEVELS:
        return None
    _, first_rows, observation = np.unique(
        clusters[known] * len(distinct) + row_level, return_index=True, return_inverse=True
    )
    if len(distinct) > len(first_rows) / (1 if is_category else 3):
        return None
    level = row_level[first_rows]
    folds = folds[known][first_rows]
    rates = np.bincount(observation, labels[known]) / np.bincount(observation)
    overall = (rates.sum() + 0.5) / (len(rates) + 1)
    # The mean of several labels varies less than one label does.
    dispersion = max(1 - (rates * (1 - rates)).mean() / (overall * (1 - overall)), 0.01)

    z, variance = _spread(level, rates, np.full(len(rates), overall))
    if not is_category:
        counts = np.bincount(level)
        bins = ((counts.cumsum() - counts / 2) * MOST_LEVELS / len(rates)).astype(int)[level]
        local = (np.bincount(bins, rates) + overall) / (np.bincount(bins) + 1)
        z = min(z, _spread(level, rates, local[bins])[0])
    if z / dispersion < _LEAST_Z:
        return None

    def fitted(chosen: np.ndarray) -> np.ndarray:
        surprise = np.bincount(level[chosen], rates[chosen] - overall, len(distinct))
        sizes = np.bincount(level[chosen], minlength=len(distinct))
        return surprise / (sizes * overall * (1 - overall) + dispersion / variance)

    from_other_folds = np.zeros(len(rates))
    for fold in np.unique(folds):
        from_other_folds[folds == fold] = fitted(folds != fold)[level[folds == fold]]
    out_of_fold = np.zeros(len(values))
    out_of_fold[known] = from_other_folds[observation]
    return Effects(distinct, fitted(folds >= 0), out_of_fold)


def _spread(level: Int[np.ndarray, " rows"], labels: Values, expected: Values) -> tuple[float, float]:
    """Returns the z-score of how alike two rows of one level respond, and the variance of effects that explains it."""

    def over_pairs(x: Values) -> np.ndarray:
        return np.bincount(level, x) ** 2 - np.bincount(level, x**2)

    variances = expected * (1 - expected)
    weights, pairs = 1 / (np.bincount(level, variances) + 1), over_pairs(variances)
    alike = weights @ over_pairs(labels - expected)
    return alike / np.sqrt(2 * weights**2 @ pairs + 1e-9), alike / (weights @ pairs + 1e-9)
