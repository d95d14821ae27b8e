"""Figures of held-out rows with their 95% intervals, which take a cluster and not a row as what was drawn.

Labels are 0 and 1, or amounts. `weights` say how many people each row stands for, in any unit.
`test_share` is the share of the table that the rows are, if it was split at random, and so by strata. Otherwise 1.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool

from hetero_mmoe.campaign.features import Values
from hetero_mmoe.campaign.shares import count_effective_rows, count_rarer_clusters, mark_positives
from hetero_mmoe.clusters import Clusters, Spread, design_effect, estimate_spread, stratify
from hetero_mmoe.selection.blocks import is_binary

Z = 1.96
_PRIOR_AMOUNTS = 3  # how many of a group's own amounts the spread of everybody's counts for


class _Sample(NamedTuple):
    labels: Values
    clusters: Clusters
    weights: Values  # with a mean of 1

    @classmethod
    def of(cls, labels: Values, clusters: Clusters, weights: Values | None) -> "_Sample":
        return cls(labels, clusters, np.ones(len(labels)) if weights is None else weights / weights.mean())

    @property
    def rarer_clusters(self) -> int:
        return count_rarer_clusters(self.clusters, mark_positives(self.labels))


def auc_spread(
    labels: Values, scores: Values, clusters: Clusters, weights: Values | None = None
) -> tuple[float, Spread]:
    """The AUC is the share of pairs of rows that are in the right order, each counted by its labels' difference.

    For amounts, that is (1 + the normalised Gini coefficient) / 2.
    """
    auc, influence = _auc_influence(_Sample.of(labels, clusters, weights), scores)
    return auc, estimate_spread(influence, clusters)


def auc_interval(
    labels: Values, scores: Values, clusters: Clusters, test_share: float = 1, weights: Values | None = None
) -> list[float]:
    """DeLong's variance, in Obuchowski's form for clusters. Wilson's shape keeps it honest on few positives."""
    sample = _Sample.of(labels, clusters, weights)
    auc, influence = _auc_influence(sample, scores)
    spread = _estimate_auc_spread(_stratifier(sample, test_share)(influence), sample)
    if 1e-9 < auc < 1 - 1e-9 and 0 < spread.variance < np.inf:
        return wilson_interval(auc, auc * (1 - auc) / spread.variance, spread.critical)
    return wilson_interval(auc, sample.rarer_clusters)


def auc_difference(
    labels: Values, first: Values, second: Values, clusters: Clusters, weights: Values | None = None
) -> list[float]:
    """Returns the first AUC less the second, and the ends of its interval."""
    sample = _Sample.of(labels, clusters, weights)
    first_auc, first_influence = _auc_influence(sample, first)
    second_auc, second_influence = _auc_influence(sample, second)
    margin = _estimate_auc_spread(first_influence - second_influence, sample).margin
    return np.clip(first_auc - second_auc + np.array([0, -margin, margin]), -1, 1).tolist()


def _estimate_auc_spread(influence: Values, sample: _Sample) -> Spread:
    spread = estimate_spread(influence, sample.clusters)
    return spread._replace(freedom=np.clip(sample.rarer_clusters - 1, 1, spread.freedom))


def _auc_influence(sample: _Sample, scores: Values) -> tuple[float, Values]:
    """Returns the AUC, and each row's part in its error."""
    labels, _, weights = sample
    if not np.ptp(labels):
        return 0.5, np.zeros(len(labels))
    agreement = _sum_over_pairs(sample, scores)
    most = _sum_over_pairs(sample, labels)
    gini = (weights @ agreement) / (weights @ most)
    return float(1 + gini) / 2, weights * (agreement - gini * most) / (weights @ most)


def _sum_over_pairs(sample: _Sample, scores: Values) -> Values:
    """Returns, for each row i, the sum over j of weight[j] (label[i] - label[j]) sign(score[i] - score[j])."""
    tie = np.unique(scores, return_inverse=True)[1]

    def below_less_above(values: Values) -> Values:
        sums = np.bincount(tie, values)
        return (2 * sums.cumsum() - sums - sums.sum())[tie]

    labels = sample.labels - sample.labels.min()
    return labels * below_less_above(sample.weights) - below_less_above(sample.weights * labels)


def _stratifier(sample: _Sample, test_share: float) -> Callable[[Values], Values]:
    """Returns a function that shrinks the part of an influence that lies between strata.

    A stratified part has the whole table's mix of strata, so that mix is as certain as the whole table makes it.
    """
    strata = np.unique(stratify(sample.clusters, mark_positives(sample.labels)), return_inverse=True)[1]

    def shrink(influence: Values) -> Values:
        means = np.bincount(strata, influence - influence.mean()) / np.bincount(strata)
        return influence - (1 - np.sqrt(test_share)) * means[strata]

    return shrink


def wilson_interval(share: float, rows: float, critical: float = Z) -> list[float]:
    centre = (share * rows + critical**2 / 2) / (rows + critical**2)
    margin = critical * np.sqrt(max(rows * share * (1 - share), 0) + critical**2 / 4) / (rows + critical**2)
    return [max(float(centre - margin), 0), min(float(centre + margin), 1)]


def rate_interval(
    labels: Values, clusters: Clusters, weights: Values | None = None, members: Bool[np.ndarray, " rows"] | None = None
) -> list[float]:
    """Returns the interval of the mean label, among the `members` or among all."""
    sample = _Sample.of(labels, clusters, weights)
    counted = sample.weights if members is None else sample.weights * members
    mean = counted @ labels / counted.sum()
    influence = counted * (labels - mean) / counted.sum()
    return _mean_interval(mean, estimate_spread(influence[counted > 0], clusters[counted > 0]), sample, counted)


def _mean_interval(mean: float, spread: Spread, sample: _Sample, counted: Values) -> list[float]:
    """Wilson's, for the mean as a share of the labels' range. `counted` is each row's weight in the mean.

    A group with two buyers shows little of how large a purchase can be, so everybody's amounts have a say in that.
    """
    if is_binary(sample.labels):
        return _share_interval(mean, spread, sample, counted)
    low = sample.labels.min()
    span = np.ptp(sample.labels)
    if not span:
        return [float(low), float(low)]
    shares = (sample.labels - low) / span
    overall = np.average(shares, weights=sample.weights)
    dispersion = np.average((shares - overall) ** 2, weights=sample.weights) / (overall * (1 - overall))
    rows = _count_draws(sample, counted) / dispersion
    share = (mean - low) / span
    if 1e-12 < share < 1 - 1e-12 and 0 < spread.variance < np.inf:
        own_rows = share * (1 - share) * span**2 / spread.variance
        amounts = np.count_nonzero(counted * shares)
        rows = (amounts + _PRIOR_AMOUNTS) / (amounts / own_rows + _PRIOR_AMOUNTS / rows)
    return [float(low + span * end) for end in wilson_interval(share, rows)]


def _share_interval(share: float, spread: Spread, sample: _Sample, counted: Values) -> list[float]:
    """Wilson's, for as many independent rows as would give the same variance. A share of 0 or 1 shows no variance."""
    if 1e-9 < share < 1 - 1e-9 and 0 < spread.variance < np.inf:
        most = 2 * counted.sum() / sample.weights.min()
        return wilson_interval(share, min(share * (1 - share) / spread.variance, most))
    return wilson_interval(share, _count_draws(sample, counted))


def _count_draws(sample: _Sample, counted: Values) -> float:
    """Each cluster counts once at most."""
    return min(len(np.unique(sample.clusters[counted > 0])), count_effective_rows(counted))


def is_mean_above_zero(labels: Values, clusters: Clusters, weights: Values | None = None) -> bool:
    """Returns whether a ratio to the mean label says anything. With profits and losses, it may not."""
    return bool(labels.min() >= 0 or rate_interval(labels, clusters, weights)[0] > 0)


def lift(
    labels: Values, scores: Values, clusters: Clusters, test_share: float = 1, weights: Values | None = None
) -> list[dict[str, Any]]:
    """Returns tenths of the weight by score, the best first. Tied rows share their labels, so their order has no say.

    A tenth's `variance` is that of one person's label, and its `design_effect` is that of the sum of the labels in it
    and above it.
    """
    sample = _Sample.of(labels, clusters, weights)
    weights = sample.weights
    tie = np.unique(-scores, return_inverse=True)[1]
    tie_weights = np.bincount(tie, weights)
    tie_ends = tie_weights.cumsum()

    def between(start: float, end: float) -> Values:
        """Returns how much of each row's weight lies in that stretch of the list."""
        overlaps = np.clip(tie_ends, start, end) - np.clip(tie_ends - tie_weights, start, end)
        return weights * (overlaps.round(9) / tie_weights)[tie]

    stratified = _stratifier(sample, test_share)
    total = weights @ labels
    has_lift = is_mean_above_zero(labels, clusters, weights)
    tenths: list[dict[str, Any]] = []
    cut = np.zeros(len(labels))  # the influence of the cut below the tenths so far, which moves from sample to sample
    end = 0
    for size in map(len, np.array_split(labels, min(10, len(labels)))):
        inside = between(end, end + size)
        end += size
        above = between(0, end)
        upper_cut = cut
        cut = above * np.average(labels, weights=between(end - size // 2 - 1, end + size // 2))
        influence = inside * labels - cut + upper_cut

        rate = np.average(labels, weights=inside)
        spread = estimate_spread(stratified(influence) / size, clusters)
        tenth = {
            "rows": round((inside / weights).sum()),
            "weight": size,
            "rate": rate,
            "rate_interval": _mean_interval(rate, spread, sample, inside),
            "predicted": np.average(scores, weights=inside),
            "variance": np.average((labels - scores) ** 2, weights=inside),
            "design_effect": _total_design_effect(labels - scores, above, sample, stratified),
        }
        if has_lift:
            tenth["lift"] = rate * len(labels) / total
            tenth["lift_interval"] = _lift_interval(influence, inside, sample, stratified)
            tenth["reached"] = above @ labels / total
        tenths.append(dict.fromkeys(("lift", "lift_interval", "reached")) | tenth)
    return tenths


def _lift_interval(
    influence: Values, inside: Values, sample: _Sample, stratified: Callable[[Values], Values]
) -> list[float]:
    """`influence` is that of the sum of the labels `inside` a tenth."""
    labels, clusters, weights = sample
    total = weights @ labels
    held = inside @ labels / total
    influence = stratified(influence - held * weights * labels)
    if is_binary(labels):
        ends = _share_interval(held, estimate_spread(influence / total, clusters), sample, weights * labels)
        return [end * len(labels) / inside.sum() for end in ends]
    spread = estimate_spread(influence / inside.sum(), clusters)
    return [end * len(labels) / total for end in _mean_interval(held * total / inside.sum(), spread, sample, inside)]


def _total_design_effect(
    errors: Values, counted: Values, sample: _Sample, stratified: Callable[[Values], Values]
) -> float:
    """Returns the effect of the clusters on the variance of a weighted sum, times those of the strata and weights."""
    influence = counted * errors
    without_strata = estimate_spread(influence, sample.clusters).variance
    if not 0 < without_strata < np.inf:
        return 1
    of_strata = estimate_spread(stratified(influence), sample.clusters).variance / without_strata
    of_weights = np.average(sample.weights, weights=counted * errors**2)
    return float(design_effect(influence, sample.clusters) * of_strata * of_weights)
