"""Recognises learned rows in a log with no time, by a hash of their cells.

An equal row need not be the same row: an ad may have been shown again. The outcomes tell which is the case.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float32

from hetero_mmoe.data.event_keys import Keys, mixed, repeated

_DISTINCT_SHARE = 0.9  # of the keys, at which they tell rows apart
_UNSEEN_SHARE = 0.1  # of a log's rows, which is enough to evaluate on


class KeyedRows(NamedTuple):
    keys: Keys
    outcomes: Float32[np.ndarray, " rows"]


def find_equal_rows(learned: KeyedRows, new: KeyedRows) -> tuple[Bool[np.ndarray, " rows"], Bool[np.ndarray, " rows"]]:
    """Returns which new rows were learned, and which may have been.

    A row's own outcome counts only where nothing else can tell: leaving out the rows that agree with the learned
    ones by chance would bias the rest.
    """
    is_seen = np.isin(new.keys, learned.keys)
    new_with_outcomes = mixed(new)
    learned_with_outcomes = mixed(learned)

    _, counts = np.unique(learned.outcomes, return_counts=True)
    chance_of_differing = 1 - ((counts / counts.sum()) ** 2).sum()
    differing = (is_seen & ~np.isin(new_with_outcomes, learned_with_outcomes)).sum()
    are_copies = differing <= is_seen.sum() * chance_of_differing / 4  # not so if users come back with new outcomes
    if are_copies and measure_distinct_share(learned.keys) >= _DISTINCT_SHARE:
        return is_seen, is_seen

    is_copy = repeated(new_with_outcomes, learned_with_outcomes) & _have_common_rows(learned, new)
    has_enough_unseen = (~is_seen).mean() >= _UNSEEN_SHARE
    may_be_copy = is_seen if has_enough_unseen else is_copy
    return is_copy, may_be_copy


def measure_distinct_share(keys: Keys) -> float:
    return len(np.unique(keys)) / len(keys) if len(keys) else 1.0


def _have_common_rows(learned: KeyedRows, new: KeyedRows) -> bool:
    """Returns whether two logs with few distinct keys have rows in common.

    Then a key's mean outcomes in the two agree better than those of independent samples do. This is the lower tail
    of a chi-square test: without common rows, each key's squared z-score has a mean of 1.
    """
    _, group = np.unique(np.concatenate([learned.keys, new.keys]), return_inverse=True)
    outcomes = np.concatenate([learned.outcomes, new.outcomes], dtype=float)
    is_new = np.arange(len(group)) >= len(learned.keys)
    sizes = np.bincount(group)
    new_sizes = np.bincount(group, is_new)
    residuals = outcomes - (np.bincount(group, outcomes) / sizes)[group]
    variances = np.bincount(group, residuals**2) * new_sizes * (sizes - new_sizes) / np.maximum(sizes**2 - sizes, 1)
    varies = variances > 1e-12
    if not varies.any():  # equal rows never differ in their outcome, as is the way of copies
        return True
    squared_scores = np.bincount(group, residuals * is_new)[varies] ** 2 / variances[varies]
    standard_error = (2 / len(squared_scores)) ** 0.5
    return bool(squared_scores.mean() < 1 - 2.5 * standard_error)
