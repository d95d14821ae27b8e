"""Clusters: rows that are not independent, because they are copies of each other or share a person or a group.

A model that has seen one row of a cluster knows something about the others. So splits deal whole clusters, and
intervals treat the cluster, not the row, as what was drawn.

A *key* is a 64-bit hash that rows share, such as a person's fingerprint. A row with `NO_KEY` shares nothing.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int, Shaped, UInt64
from scipy import sparse, special
from scipy.sparse import csgraph

from hetero_mmoe.hashing import scramble

Keys = UInt64[np.ndarray, " rows"]
Clusters = Int[np.ndarray, " rows"]  # the rows of one cluster have one number
Labels = Bool[np.ndarray, " rows"]
Values = Float[np.ndarray, " rows"]
ReadCells = Callable[[Int[np.ndarray, " chosen"]], Sequence[Shaped[np.ndarray, " chosen"]]]

NO_KEY = 0
_FEWEST_TO_STRATIFY = 100  # clusters
_FEWEST_COMBINATIONS, _MOST_COMBINATIONS = 20, 100_000  # of values, for the tests on a coarse table
_MOST_COPIES = 20  # of the average row. With more, the table is a coarse one
_POISSON = (special.pdtr(np.arange(12), 1) * 2.0**64).astype(np.uint64)


def join_clusters(*keys: Keys) -> Clusters:
    """Returns the clusters of rows that are linked by any of the keys, directly or through other rows."""
    rows = np.arange(len(keys[0]))
    linked = []
    for key in keys:
        _, first_rows, group = np.unique(key, return_index=True, return_inverse=True)
        linked.append(np.where(key == NO_KEY, rows, first_rows[group]))
    ends = (np.tile(rows, len(keys)), np.concatenate(linked))
    graph = sparse.coo_array((np.ones(len(ends[0]), bool), ends), shape=(len(rows), len(rows)))
    return csgraph.connected_components(graph, directed=False)[1].astype(np.int64)


def find_copies(hashes: Keys, labels: Labels, read_cells: ReadCells) -> Keys:
    """Returns a key for each set of rows that are copies of each other.

    Args:
        hashes: `hash_rows` of the features. The label stays out: were a combination's responders in one part and
            its other rows in another, a model would be judged worse than chance.
        labels: They tell copies from the equal rows that a table of a few coarse columns has by nature.
        read_cells: Returns each feature at some ascending row numbers. It is called for a coarse table only.
    """
    keys = drop_common_keys(hashes, labels)
    rows = np.flatnonzero(keys != NO_KEY)
    _, first, group, sizes = np.unique(keys[rows], return_index=True, return_inverse=True, return_counts=True)
    if 4 * len(sizes) < len(rows):  # dealing such large sets whole would hide much from a model
        order = np.argsort(first)
        responders = np.bincount(group, labels[rows])[order]
        if not _labels_show_copies(sizes[order], responders, lambda: read_cells(rows[first[order]])):
            return np.full_like(keys, NO_KEY)
    keys[rows[sizes[group] == 1]] = NO_KEY
    return keys


def drop_common_keys(keys: Keys, labels: Labels) -> Keys:
    """Drops the keys that far more rows share than any other, such as those of `unknown` or of a row of zeros.

    A key stays if all its rows are of the class with fewer keys, since that is the class that people oversample.
    """
    _, group, sizes = np.unique(keys, return_inverse=True, return_counts=True)
    rates = np.bincount(group, labels) / sizes
    rarer_class = float(rates.mean() < 0.5)
    is_common = (sizes > max(0.02 * len(keys), 10 * sizes.mean(), 20)) & (rates != rarer_class)
    return np.where(is_common[group], np.uint64(NO_KEY), keys)


def _labels_show_copies(
    sizes: Int[np.ndarray, " combinations"],
    responders: Float[np.ndarray, " combinations"],
    read_cells: Callable[[], Sequence[Shaped[np.ndarray, " combinations"]]],
) -> bool:
    """Returns whether equal rows agree in their label as copies do, and as different people would not."""
    rate = responders.sum() / sizes.sum()
    if len(sizes) < _FEWEST_COMBINATIONS or rate in (0, 1):
        return False
    for counts in (responders, sizes - responders):  # each row of a class was repeated equally often
        if np.count_nonzero(counts) >= _FEWEST_COMBINATIONS and np.gcd.reduce(counts.astype(int)) > 1:
            return True
    within = (responders * (1 - responders / sizes)).sum() / (sizes - 1).sum()
    if within < rate * (1 - rate) / 2:  # the intraclass correlation is above a half
        return True
    return len(sizes) <= _MOST_COMBINATIONS and _is_overdispersed(sizes, responders, read_cells())


def are_exact_copies(
    sizes: Int[np.ndarray, " kinds"], positives: Int[np.ndarray, "kinds tasks"], sets: Int[np.ndarray, " kinds"]
) -> bool:
    """Returns whether equal rows are copies, by a stricter test than `find_copies`, and from a histogram alone.

    That suits a log of impressions, where showing an ad again is usual and is what a model learns from.
    There are `sets` sets of equal rows with each size and number of positives.
    """
    if sets[sizes > 1].sum() < _FEWEST_COMBINATIONS or sets @ sizes > _MOST_COPIES * sets.sum():
        return False
    for counts in (*positives.T, *(sizes[None] - positives.T)):  # each row of a class was repeated equally often
        if sets[counts > 0].sum() >= _FEWEST_COMBINATIONS and np.gcd.reduce(counts) > 1:
            return True
    return share_their_labels(sizes, positives, sets)


def share_their_labels(
    sizes: Int[np.ndarray, " kinds"], positives: Int[np.ndarray, "kinds tasks"], sets: Int[np.ndarray, " kinds"]
) -> bool:
    """Returns whether the rows of a set hardly ever differ in a label, where independent rows would."""
    is_repeated = sizes > 1
    if sets[is_repeated].sum() < _FEWEST_COMBINATIONS:
        return False
    agree = True
    expected_disagreement = 0.0
    for counts in positives.T:
        rate = sets @ counts / (sets @ sizes)
        repeated_rate = (sets * counts)[is_repeated].sum() / (sets * sizes)[is_repeated].sum()
        disagreement = sets @ (counts * (1 - counts / sizes))
        agree &= disagreement <= 0.1 * repeated_rate * (1 - repeated_rate) * (sets @ (sizes - 1))
        expected_disagreement += rate * (1 - rate) * (sets @ (sizes - 1))
    return bool(agree and expected_disagreement >= 4)


def _is_overdispersed(
    sizes: Int[np.ndarray, " combinations"],
    responders: Float[np.ndarray, " combinations"],
    columns: Sequence[Shaped[np.ndarray, " combinations"]],
) -> bool:
    """Returns whether the combinations' rates differ far more than a logistic model of main effects allows."""
    from scipy import optimize  # slow to import, and seldom needed

    levels = [np.unique(column, return_inverse=True)[1] for column in columns]
    indicators = [sparse.csr_array((np.ones(len(sizes)), (np.arange(len(sizes)), level))) for level in levels]
    design = sparse.hstack(indicators, format="csr")
    freedom = len(sizes) - 1 - sum(level.max() for level in levels)
    if freedom < _FEWEST_COMBINATIONS / 2:
        return False

    def loss(weights: np.ndarray) -> tuple[float, np.ndarray]:
        logits = design @ weights
        value = sizes @ np.logaddexp(0, logits) - responders @ logits + weights @ weights / 200
        return value, design.T @ (sizes * special.expit(logits) - responders) + weights / 100

    fit = optimize.minimize(loss, np.zeros(design.shape[1]), jac=True, method="L-BFGS-B", options={"maxiter": 200})
    rates = special.expit(design @ fit.x)
    pearson = ((responders - sizes * rates) ** 2 / (sizes * rates * (1 - rates) + 0.1)).sum()
    dispersion = pearson / freedom  # about the number of copies of a row
    correlation = (dispersion - 1) / (sizes.mean() - 1)
    return bool(special.chdtrc(freedom, pearson) < 1e-4 and 1.5 < dispersion < 50 and correlation > 0.02)


def deal_clusters(
    clusters: Clusters, labels: Labels, shares: Sequence[float], random: np.random.Generator
) -> Int[np.ndarray, " rows"]:
    """Returns each row's part, at random and stratified. The parts get `shares` of the rows, in whole clusters."""
    strata = stratify(clusters, labels)
    positions = np.zeros(len(clusters))
    for stratum in np.unique(strata):
        rows = np.flatnonzero(strata == stratum)
        _, first, cluster, sizes = np.unique(clusters[rows], return_index=True, return_inverse=True, return_counts=True)
        order = np.argsort(random.permutation(len(rows))[first])
        middles = np.zeros(len(sizes))
        middles[order] = sizes[order].cumsum() - (sizes[order] + 1) / 2
        positions[rows] = middles[cluster] / len(rows)
    return np.searchsorted(np.cumsum(shares)[:-1], positions + 1e-12, "right")


def stratify(clusters: Clusters, labels: Labels) -> Int[np.ndarray, " rows"]:
    """Returns each row's stratum: its cluster's rate in quarters, rounded up. A few clusters are one stratum."""
    _, cluster, sizes = np.unique(clusters, return_inverse=True, return_counts=True)
    if len(sizes) < min(_FEWEST_TO_STRATIFY, len(clusters) / 2):
        return np.zeros(len(clusters), int)
    return np.ceil(4 * np.bincount(cluster, labels) / sizes).astype(int)[cluster]


def times_drawn(keys: UInt64[np.ndarray, " clusters"], resamples: Int[np.ndarray, " resamples"]) -> np.ndarray:
    """Returns how often each resample of a Poisson bootstrap draws each cluster. It is the same on every machine."""
    return np.searchsorted(_POISSON, scramble(scramble(keys)[None] ^ scramble(resamples)[:, None]))


class Spread(NamedTuple):
    """How an estimate would vary over resamples of the clusters."""

    variance: float
    freedom: float  # Satterthwaite's degrees: few, if a few clusters make most of the variance

    @property
    def critical(self) -> float:
        """Student's t for a 95% interval."""
        return float(special.stdtrit(self.freedom, 0.975))

    @property
    def margin(self) -> float:
        return self.critical * self.variance**0.5


def estimate_spread(influence: Values, clusters: Clusters) -> Spread:
    """Returns the cluster-robust variance of an estimate whose error is the sum of the rows' `influence`.

    That is the limit of a bootstrap over the clusters, without its noise or its cost.
    """
    sums = np.bincount(np.unique(clusters, return_inverse=True)[1], influence - influence.mean())
    if len(sums) < 2:
        return Spread(np.inf, 1)
    squares = sums**2
    unevenness = ((squares - squares.mean()) ** 2).sum()
    freedom = 2 * squares.sum() ** 2 / unevenness if unevenness else np.inf
    return Spread(float(squares.sum() * len(sums) / (len(sums) - 1)), float(np.clip(freedom, 1, len(sums) - 1)))


def design_effect(influence: Values, clusters: Clusters) -> float:
    """Returns how many times larger the clusters make an estimate's variance than independent rows would."""
    independent = estimate_spread(influence, np.arange(len(clusters))).variance
    if not 0 < independent < np.inf:
        return 1.0
    return float(np.clip(estimate_spread(influence, clusters).variance / independent, 1, len(clusters)))
