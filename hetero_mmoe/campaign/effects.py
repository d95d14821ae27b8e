"""The effect of each value of a column with many, such as a postcode, on the log odds of a response.

An effect is shrunk by empirical Bayes: far if its value has few rows, or if the column's values differ little.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from hetero_mmoe.selection.blocks import is_present
from hetero_mmoe.selection.levels import MOST_LEVELS

Values = Float[np.ndarray, " rows"]
_LEAST_Z = 3.5


class Effects(NamedTuple):
    values: Float[np.ndarray, " distinct"]  # sorted
    effects: Float[np.ndarray, " distinct"]
    out_of_fold: Values  # each row's effect, from the rows of other folds, so that none is told its own label


def effects_of(values: Values, labels: Values, folds: Int[np.ndarray, " rows"], is_category: bool) -> Effects | None:
    """Returns None unless the values differ beyond chance. Numbers must differ from their neighbours too."""
    known = is_present(values)
    distinct, level, counts = np.unique(values[known], return_inverse=True, return_counts=True)
    if len(distinct) <= MOST_LEVELS or len(distinct) > known.sum() / (1 if is_category else 3):
        return None
    labels, folds = labels[known], folds[known]
    overall = np.full(len(labels), (labels.sum() + 0.5) / (len(labels) + 1))
    z, variance = _spread(level, labels, overall)
    if not is_category:
        bins = ((counts.cumsum() - counts / 2) * MOST_LEVELS / len(labels)).astype(int)[level]
        local = (np.bincount(bins, labels) + overall[0]) / (np.bincount(bins) + 1)
        z = min(z, _spread(level, labels, local[bins])[0])
    if z < _LEAST_Z:
        return None

    def fitted(rows: np.ndarray) -> np.ndarray:
        surprise, sizes = (np.bincount(level[rows], x, len(distinct)) for x in ((labels - overall)[rows], None))
        return surprise / (sizes * overall[0] * (1 - overall[0]) + 1 / variance)

    own, out_of_fold = np.zeros(len(labels)), np.zeros(len(values))
    for fold in np.unique(folds):
        own[folds == fold] = fitted(folds != fold)[level[folds == fold]]
    out_of_fold[known] = own
    return Effects(distinct, fitted(folds >= 0), out_of_fold)


def _spread(level: Int[np.ndarray, " rows"], labels: Values, expected: Values) -> tuple[float, float]:
    """Returns the z-score of how alike two rows of one level respond, and the variance of effects that explains it."""

    def over_pairs(x: Values) -> np.ndarray:
        return np.bincount(level, x) ** 2 - np.bincount(level, x**2)

    variances = expected * (1 - expected)
    weights, pairs = 1 / (np.bincount(level, variances) + 1), over_pairs(variances)
    alike = weights @ over_pairs(labels - expected)
    return alike / np.sqrt(2 * weights**2 @ pairs + 1e-9), alike / (weights @ pairs + 1e-9)
