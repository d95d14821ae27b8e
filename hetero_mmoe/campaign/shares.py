"""Amounts as shares of their range, and weights as evidence, so that what is built for plain 0 and 1 serves both.

A logistic model of such shares is Papke and Wooldridge's fractional logit. Where most amounts are small, its effects
multiply, as those on spending do, and it never predicts less than the lowest amount.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from hetero_mmoe.campaign.features import Examples, Values
from hetero_mmoe.clusters import Clusters
from hetero_mmoe.selection.blocks import is_binary

_CLIPPED_SHARE = 0.001
_FEWEST_CLIPPED = 3


class LabelRange(NamedTuple):
    low: float
    high: float

    def to_shares(self, labels: Values) -> Values:
        return np.clip((labels - self.low) / (self.high - self.low), 0, 1)


def mark_positives(labels: Values) -> Bool[np.ndarray, " rows"]:
    """Returns the rows whose label is 1, or whose amount is high. Where most amounts are 0, any above that is."""
    if is_binary(labels):
        return labels == 1
    median = np.nanmedian(labels)
    return labels > median if median < np.nanmax(labels) else labels == median


def count_rarer_clusters(clusters: Clusters, is_positive: Bool[np.ndarray, " rows"]) -> int:
    """Returns how many clusters have a row of the class that is in fewer of them."""
    return min(len(np.unique(clusters[rows])) for rows in (is_positive, ~is_positive))


def find_range(labels: Values) -> LabelRange:
    """Returns the range without the few farthest amounts at each end, so that a handful of rows cannot steer a fit."""
    ordered = np.sort(labels)
    median = ordered[len(ordered) // 2]
    most = max(int(_CLIPPED_SHARE * len(ordered)), _FEWEST_CLIPPED)
    below = min(most, int(np.sum(ordered < median)) // 10)
    above = min(most, int(np.sum(ordered > median)) // 10)
    low = float(ordered[below])
    high = float(ordered[-1 - above])
    return LabelRange(low, high if high > low else low + 1)


def count_effective_rows(weights: Values) -> float:
    """Returns how many rows of equal weight would tell as much, by Kish's formula."""
    return float(weights.sum() ** 2 / (weights @ weights))


def measure_dispersion(shares: Values, weights: Values) -> float:
    """Returns the variance of the weighted sum of the shares, over that of a count with the same mean and size."""
    mean = np.average(shares, weights=weights)
    variance = weights**2 @ (shares - mean) ** 2
    return float(variance / (weights.sum() * mean * (1 - mean))) if np.ptp(shares) else 1.0


def find_class_means(labels: Values, weights: Values) -> Float[np.ndarray, " 2"]:
    """Returns the mean weight of the rows whose label is 0, and of those whose label is 1."""
    classes = labels.astype(int)
    return np.bincount(classes, weights, 2) / np.bincount(classes, minlength=2).clip(1)


def as_shares(examples: Examples, label_range: LabelRange) -> Examples:
    """Returns the examples as models learn from them: a unit of weight is as much evidence as one label of 0 or 1.

    Each class's weights get a mean of 1. That only shifts the log odds, which calibration undoes, and it keeps the
    rare class of a case-control sample from counting for next to nothing.
    """
    labels = label_range.to_shares(examples.labels)
    validation_labels = label_range.to_shares(examples.validation_labels)
    weights = examples.weights
    validation_weights = examples.validation_weights
    if not examples.is_amount:
        class_means = find_class_means(labels, weights)
        weights = weights / class_means[labels.astype(int)]
        validation_weights = validation_weights / class_means[validation_labels.astype(int)]
    dispersion = round(measure_dispersion(labels, weights), 12) or 1
    return examples._replace(
        labels=labels,
        validation_labels=validation_labels,
        weights=weights / dispersion,
        validation_weights=validation_weights / dispersion,
        is_amount=False,
    )
