"""The effect of each value of a column with many, such as a postcode, on the log odds of the label.

An effect is shrunk by empirical Bayes: far if its value has few rows, or if the column's values differ little.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from hetero_mmoe.clusters import Clusters
from hetero_mmoe.distinct import find_distinct
from hetero_mmoe.selection.blocks import is_present
from hetero_mmoe.selection.levels import MOST_LEVELS

Values = Float[np.ndarray, " rows"]
_LEAST_Z = 3.5


class Effects(NamedTuple):
    values: Float[np.ndarray, " distinct"]  # sorted
    effects: Float[np.ndarray, " distinct"]
    out_of_fold: Values  # each row's effect, from the rows of other folds, so that none is told its own label


def effects_of(
    values: Values,
    labels: Values,
    clusters: Clusters,
    folds: Int[np.ndarray, " rows"],
    is_category: bool,
    weights: Values,
) -> Effects | None:
    """Returns None unless the values differ beyond chance. Numbers must differ from their neighbours too.

    The rows of one cluster with one value are one observation, and must be in one fold. Labels lie from 0 to 1.
    """
    known = is_present(values)
    distinct, row_level, _ = find_distinct(values[known])
    if len(distinct) <= MOST_LEVELS:
        return None
    _, first_rows, observation = np.unique(
        clusters[known] * len(distinct) + row_level, return_index=True, return_inverse=True
    )
    if len(distinct) > len(first_rows) / (1 if is_category else 3):
        return None
    level = row_level[first_rows]
    folds = folds[known][first_rows]
    sums = np.bincount(observation, weights[known])
    rates = np.bincount(observation, (weights * labels)[known]) / sums
    weights = sums / np.bincount(observation)
    weights *= weights.sum() / (weights @ weights)  # so that they add up to the effective number of observations
    overall = (weights @ rates + 0.5 * rates.max()) / (weights.sum() + 1)
    if not np.ptp(rates):
        return None
    # The mean of several labels, or a share of an amount's range, varies less than one label does.
    dispersion = np.average((rates - overall) ** 2, weights=weights) / (overall * (1 - overall))

    z, variance = _spread(level, rates, np.full(len(rates), overall), weights)
    if not is_category:
        counts = np.bincount(level)
        bins = ((counts.cumsum() - counts / 2) * MOST_LEVELS / len(rates)).astype(int)[level]
        local = (np.bincount(bins, weights * rates) + overall) / (np.bincount(bins, weights) + 1)
        z = min(z, _spread(level, rates, local[bins], weights)[0])
    if z / dispersion < _LEAST_Z:
        return None

    def fitted(chosen: np.ndarray) -> np.ndarray:
        surprise = np.bincount(level[chosen], (weights * (rates - overall))[chosen], len(distinct))
        sizes = np.bincount(level[chosen], weights[chosen], len(distinct))
        return surprise / (sizes * overall * (1 - overall) + dispersion / variance)

    from_other_folds = np.zeros(len(rates))
    for fold in np.unique(folds):
        from_other_folds[folds == fold] = fitted(folds != fold)[level[folds == fold]]
    out_of_fold = np.zeros(len(values))
    out_of_fold[known] = from_other_folds[observation]
    return Effects(distinct, fitted(folds >= 0), out_of_fold)


def _spread(level: Int[np.ndarray, " rows"], labels: Values, expected: Values, weights: Values) -> tuple[float, float]:
    """Returns the z-score of how alike the labels of one level are, and the variance of effects that explains it."""

    def over_pairs(x: Values) -> np.ndarray:
        return np.bincount(level, x) ** 2 - np.bincount(level, x**2)

    variances = expected * (1 - expected)
    level_weights = 1 / (np.bincount(level, weights * variances) + 1)
    alike = level_weights @ over_pairs(weights * (labels - expected))
    by_chance = 2 * level_weights**2 @ over_pairs(weights**2 * variances)
    per_unit_of_variance = level_weights @ over_pairs(weights * variances)
    return alike / np.sqrt(by_chance + 1e-12), alike / (per_unit_of_variance + 1e-12)
