"""Figures of held-out rows with their 95% intervals, which take a cluster and not a row as what was drawn.

`test_share` is the share of the table that the rows are, if it was split at random, and so by strata. Otherwise 1.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import stats

from hetero_mmoe.campaign.features import Values
from hetero_mmoe.clusters import Clusters, Spread, design_effect, estimate_spread, stratify

Z = 1.96


def auc_spread(labels: Values, scores: Values, clusters: Clusters) -> tuple[float, Spread]:
    auc, influence = _auc_influence(labels, scores)
    return auc, estimate_spread(influence, clusters)


def auc_interval(labels: Values, scores: Values, clusters: Clusters, test_share: float = 1) -> list[float]:
    """DeLong's variance, in Obuchowski's form for clusters. Wilson's shape keeps it honest on few responders."""
    auc, influence = _auc_influence(labels, scores)
    spread = _estimate_auc_spread(_stratifier(labels, clusters, test_share)(influence), labels, clusters)
    if 1e-9 < auc < 1 - 1e-9 and 0 < spread.variance < np.inf:
        return wilson_interval(auc, auc * (1 - auc) / spread.variance, spread.critical)
    return wilson_interval(auc, _count_rarer_clusters(labels, clusters))


def auc_difference(labels: Values, first: Values, second: Values, clusters: Clusters) -> list[float]:
    """Returns the first AUC less the second, and the ends of its interval."""
    first_auc, first_influence = _auc_influence(labels, first)
    second_auc, second_influence = _auc_influence(labels, second)
    margin = _estimate_auc_spread(first_influence - second_influence, labels, clusters).margin
    return np.clip(first_auc - second_auc + np.array([0, -margin, margin]), -1, 1).tolist()


def _estimate_auc_spread(influence: Values, labels: Values, clusters: Clusters) -> Spread:
    spread = estimate_spread(influence, clusters)
    return spread._replace(freedom=np.clip(_count_rarer_clusters(labels, clusters) - 1, 1, spread.freedom))


def _count_rarer_clusters(labels: Values, clusters: Clusters) -> int:
    return min(len(np.unique(clusters[labels == label])) for label in (0, 1))


def _auc_influence(labels: Values, scores: Values) -> tuple[float, Values]:
    """Returns the AUC, and each row's part in its error, from the share of the other class that the row outscores."""
    ranks = stats.rankdata(scores)
    influence = np.zeros(len(labels))
    for label, sign in ((0, -1), (1, 1)):
        in_class = labels == label
        outscored = (ranks[in_class] - stats.rankdata(scores[in_class])) / (~in_class).sum()
        influence[in_class] = sign * (outscored - outscored.mean()) / in_class.sum()
    return float(outscored.mean()), influence


def _stratifier(labels: Values, clusters: Clusters, test_share: float) -> Callable[[Values], Values]:
    """Returns a function that shrinks the part of an influence that lies between strata.

    A stratified part has the whole table's mix of strata, so that mix is as certain as the whole table makes it.
    """
    strata = np.unique(stratify(clusters, labels == 1), return_inverse=True)[1]

    def shrink(influence: Values) -> Values:
        means = np.bincount(strata, influence - influence.mean()) / np.bincount(strata)
        return influence - (1 - np.sqrt(test_share)) * means[strata]

    return shrink


def wilson_interval(share: float, rows: float, critical: float = Z) -> list[float]:
    centre = (share * rows + critical**2 / 2) / (rows + critical**2)
    margin = critical * np.sqrt(max(rows * share * (1 - share), 0) + critical**2 / 4) / (rows + critical**2)
    return [max(float(centre - margin), 0), min(float(centre + margin), 1)]


def rate_interval(labels: Values, clusters: Clusters) -> list[float]:
    return _share_interval(labels.mean(), (labels - labels.mean()) / len(labels), clusters, clusters)


def _share_interval(share: float, influence: Values, clusters: Clusters, counted: Clusters) -> list[float]:
    """Wilson's, for as many independent rows as would give the same variance. `counted` are those it is a share of.

    A share of 0 or 1 shows no variance, and then each cluster counts once.
    """
    variance = estimate_spread(influence, clusters).variance
    if 1e-9 < share < 1 - 1e-9 and 0 < variance < np.inf:
        return wilson_interval(share, min(share * (1 - share) / variance, 2 * len(counted)))
    return wilson_interval(share, len(np.unique(counted)))


def lift(labels: Values, scores: Values, clusters: Clusters, test_share: float = 1) -> list[dict[str, Any]]:
    """Returns tenths by score, the best first. Tied rows share their responders, so the file's order has no say.

    A tenth's `design_effect` is that of the number of responders in it and above it.
    """
    _, tie, tie_sizes = np.unique(-scores, return_inverse=True, return_counts=True)
    shared = (np.bincount(tie, labels) / tie_sizes)[tie]
    order = np.argsort(tie)
    stratified = _stratifier(labels, clusters, test_share)

    tenths: list[dict[str, Any]] = []
    above = np.zeros(len(labels))  # how far each row belongs to the tenths so far
    cut = np.zeros(len(labels))  # the influence of the cut below them, which moves from one sample to another
    end = 0
    for rows in np.array_split(order, min(10, len(order))):
        inside = (np.bincount(tie[rows], minlength=len(tie_sizes)) / tie_sizes)[tie]
        above = above + inside
        end += len(rows)
        near_cut = order[max(end - len(rows) // 2 - 1, 0) : end + len(rows) // 2]
        upper_cut = cut
        cut = above * shared[near_cut].mean()
        responders = inside * labels - cut + upper_cut

        rate = shared[rows].mean()
        held = shared[rows].sum() / labels.sum()
        held_influence = stratified(responders - held * labels) / labels.sum()
        held_interval = _share_interval(held, held_influence, clusters, clusters[labels == 1])
        tenths.append(
            {
                "rows": len(rows),
                "rate": rate,
                "rate_interval": _share_interval(rate, stratified(responders) / len(rows), clusters, clusters[rows]),
                "predicted": scores[rows].mean(),
                "lift": rate / labels.mean(),
                "lift_interval": [share * len(labels) / len(rows) for share in held_interval],
                "reached": above @ labels / labels.sum(),
                "design_effect": _total_design_effect(above * (labels - scores), clusters, stratified),
            }
        )
    return tenths


def _total_design_effect(influence: Values, clusters: Clusters, stratified: Callable[[Values], Values]) -> float:
    """Returns the effect of the clusters on a variance, times that of the strata."""
    without_strata = estimate_spread(influence, clusters).variance
    with_strata = estimate_spread(stratified(influence), clusters).variance
    of_strata = with_strata / without_strata if 0 < without_strata < np.inf else 1
    return design_effect(influence, clusters) * of_strata
