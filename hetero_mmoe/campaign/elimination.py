"""A campaign's default selection: boosted trees see all columns, and then ever fewer, without the least useful.

Like mRMR it weighs relevance against redundancy, since a column gains only by what the others have left unexplained.
"""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from hetero_mmoe.campaign.shares import mark_positives
from hetero_mmoe.campaign.trees import CampaignTrees
from hetero_mmoe.clusters import deal_clusters

_SHARE_KEPT = 0.7
_SHARE_KEPT_ON_PLENTY_OF_ROWS = 0.5  # where the gains are surer


def order(binned: CampaignTrees, kept: Sequence[int], count: int) -> dict[int, float]:
    """Returns `count` columns with their shares of the gain: those `kept`, and then the last to be dropped first."""
    examples = binned.examples
    left, dropped = [*kept, *(i for i in range(len(examples.features)) if i not in kept)], list[int]()
    shares, size = dict[int, float](), 3 * count
    share_kept = _SHARE_KEPT_ON_PLENTY_OF_ROWS if examples.has_plenty_of_rows else _SHARE_KEPT
    while len(left) > max(len(kept), 1):
        trees = CampaignTrees(examples.of(left), binned.seed) if dropped or kept else binned
        gains = dict(zip(left, trees.sum_gains(trees.fit_to_rank()), strict=True))
        if len(left) >= count or not shares:
            shares = {column: gain / (sum(gains.values()) or 1) for column, gain in gains.items()}
        ranked = [*kept, *sorted(left[len(kept) :], key=gains.__getitem__, reverse=True)]
        size = max(min(size, int(share_kept * len(left))), len(kept), 1, count * (len(left) > count))
        left, dropped = ranked[:size], ranked[size:] + dropped
    return {column: shares.get(column, 0) for column in (left + dropped)[:count]}


def order_by_one_fit(trees: CampaignTrees, kept: Sequence[int], count: int) -> dict[int, float]:
    """Does the same for few positives, where dropping columns in rounds would chase the noise."""
    gains = trees.sum_gains(trees.fit_without_validation())
    ranked = dict.fromkeys([*kept, *np.argsort(-gains, kind="stable").tolist()])
    return {column: gains[column] / (gains.sum() or 1) for column in list(ranked)[:count]}


def stability(trees: CampaignTrees, count: int, resamples: int, most_rows: int) -> dict[str, float]:
    """Returns the share of random halves of the clusters on which each column is among the `count` that gain most."""
    if not resamples:
        return {}
    examples = trees.examples
    random = np.random.default_rng(trees.seed)
    is_positive = mark_positives(examples.labels)
    samples = []
    for _ in range(resamples):
        half = np.flatnonzero(deal_clusters(examples.clusters, is_positive, [0.5, 0.5], random) == 0)
        samples.append(random.permutation(half)[: most_rows // 2].tolist())
    picked = Counter[int]()
    for gains in map(trees.sum_gains, trees.fit_quickly(samples)):
        picked.update(i for i in np.argsort(-gains)[:count].tolist() if gains[i])
    return {feature.name: picked[i] / resamples for i, feature in enumerate(examples.features)}
