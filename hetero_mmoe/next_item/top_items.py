"""Scores all items for some user vectors, and finds the best. It is NumPy alone, so an export shares it."""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float32, Int64, Shaped, UInt64

from hetero_mmoe.data import ids
from hetero_mmoe.errors import InputError
from hetero_mmoe.next_item.past_items import PastItems, compute_repeat_features
from hetero_mmoe.next_item.transitions import Transitions
from hetero_mmoe.tasks import NOT_A_NUMBER

# Their paths among a model's parameters.
REPEAT_WEIGHTS = "repeats/weights"
TRANSITION_WEIGHTS = "transitions/weights"
TREND_WEIGHTS = "trend/weights"
CORRECTIONS = (REPEAT_WEIGHTS, TRANSITION_WEIGHTS, TREND_WEIGHTS)

TRAINED_TREND_WEIGHTS = np.ones(1, np.float32)
"""Those beside which the network has learned: it had the log share alone."""

_ITEMS_IN_A_GROUP = 32
_ITEMS_IN_A_PART = 2**15
_ITEMS_IN_A_PRODUCT = 2**11
_FEW_USERS = 32

ItemScores = Float32[np.ndarray, "histories items"]
ItemNumbers = Int64[np.ndarray, " some"]  # places in the catalogue


class ItemPairs(NamedTuple):
    """Some items for each query, which is a row of scores."""

    query: Int64[np.ndarray, " pairs"]
    item: Int64[np.ndarray, " pairs"]


class ItemFilter(NamedTuple):
    """Allows the items `among` some, but not those to `exclude`. Plain numbers are distinct, and for all queries."""

    among: ItemNumbers | ItemPairs | None = None
    exclude: ItemNumbers | ItemPairs | None = None


class TopItems(NamedTuple):
    """Each query's best items, from the best down."""

    query: Int64[np.ndarray, " found"]
    rank: Int64[np.ndarray, " found"]  # from 1
    item: Int64[np.ndarray, " found"]
    score: Float32[np.ndarray, " found"]


class SparseFeatures(NamedTuple):
    """The features of a few items for each history. Those of all other items are zero."""

    history: Int64[np.ndarray, " entries"]
    item: Int64[np.ndarray, " entries"]  # its number in the catalogue
    features: Float32[np.ndarray, "entries features"]

    def add_to(self, scores: ItemScores, weights: Float32[np.ndarray, " features"]) -> None:
        scores[self.history, self.item] += self.features @ weights


class Trend(NamedTuple):
    """What the item counts say of the next item. See trends.py."""

    log_shares: Float32[np.ndarray, "#histories items"]
    successors: SparseFeatures
    leaders: SparseFeatures

    def add_to(self, scores: ItemScores, weights: Float32[np.ndarray, " some"]) -> None:
        """Stored weights multiply the features, so their order must stay, and new ones come last."""
        leaders_start = 1 + self.successors.features.shape[1]
        weights = pad_weights(weights, leaders_start + self.leaders.features.shape[1])
        for part in _split_items(scores):
            scores[:, part] += weights[0] * self.log_shares[:, part]
        self.successors.add_to(scores, weights[1:leaders_start])
        self.leaders.add_to(scores, weights[leaders_start:])


@dataclass
class Items:
    """A catalogue as a model scores it: by a dot product, and three linear corrections.

        score(i) = scale (u . v_i + w . repeat features(i)) + t . transition strengths(i) + r . trend(i)

    Only the user's past items have repeat features, and only the neighbours of the latest ones have strengths.
    """

    ids: UInt64[np.ndarray, " items"]  # sorted
    vectors: Float32[np.ndarray, "items D"]
    repeat_weights: Float32[np.ndarray, " features"] | None  # w
    repeats: bool  # whether an item that the user has had may come again
    is_known: Bool[np.ndarray, " items"] | None = None  # whether training met it
    transitions: Transitions | None = None
    transition_weights: Float32[np.ndarray, " features"] | None = None  # t, and then the scale
    trend_weights: Float32[np.ndarray, " features"] | None = None  # r, if it was fitted

    def scores(
        self, users: Float32[np.ndarray, "histories D"], past: PastItems, trend: Trend | None = None
    ) -> ItemScores:
        """Returns the logits of the next item, with -inf for those that may not come."""
        return self.correct(self.compute_products(users), past, trend)

    def correct(self, scores: ItemScores, past: PastItems, trend: Trend | None) -> ItemScores:
        """Turns the products into logits, in place."""
        if self.repeat_weights is not None:
            self.find_repeat_features(scores, past).add_to(scores, self.repeat_weights)
        if self.transition_weights is not None:
            scores *= self.transition_weights[-1]
            self.find_transition_features(past).add_to(scores, self.transition_weights[:-1])
        if trend is not None:
            trend.add_to(scores, TRAINED_TREND_WEIGHTS if self.trend_weights is None else self.trend_weights)
        self.bar_repeats(scores, past)
        return scores

    def list_corrections(self) -> dict[str, Float32[np.ndarray, " _features"]]:
        """Returns the fitted weights, by their paths among a model's parameters."""
        weights = (self.repeat_weights, self.transition_weights, self.trend_weights)
        return {path: array for path, array in zip(CORRECTIONS, weights, strict=True) if array is not None}

    def compute_products(self, users: Float32[np.ndarray, "histories D"]) -> ItemScores:
        if not np.isfinite(users).all():
            raise InputError(NOT_A_NUMBER)
        if not 1 < len(users) < _FEW_USERS:
            return users @ self.vectors.T
        # For a few users, BLAS is up to three times as fast with the items as the left factor.
        products = np.empty((len(users), len(self.vectors)), np.float32)
        for part in _split_items(products, _ITEMS_IN_A_PRODUCT):
            products[:, part] = (self.vectors[part] @ users.T).T
        return products

    def find_repeat_features(self, products: ItemScores, past: PastItems) -> SparseFeatures:
        """To those of `compute_repeat_features`, it adds the item's log probability by the `products` alone."""
        item = ids.positions(self.ids, past.item)
        log_probability = products[past.history, item] - logsumexp(products)[past.history]
        features = np.column_stack([compute_repeat_features(past), log_probability])
        return _keep_listed(past.history, item, features)

    def find_transition_features(self, past: PastItems) -> SparseFeatures:
        assert self.transitions is not None
        history, neighbour, strengths = self.transitions.find_neighbours(past)
        return _keep_listed(history, self._number_of_neighbour[neighbour], strengths)

    def count_targets(self, past: PastItems) -> SparseFeatures:
        """Returns how often each history has had each item, as one feature."""
        return _keep_listed(past.history, ids.positions(self.ids, past.item), past.target_count[:, None])

    def bar_repeats(self, scores: ItemScores, past: PastItems) -> None:
        """Sets to -inf the scores of the items that each user has had, if those may not come again."""
        if not self.repeats:
            history, item, counts = self.count_targets(past)
            was_target = counts[:, 0] > 0
            scores[history[was_target], item[was_target]] = -np.inf

    @functools.cached_property
    def _number_of_neighbour(self) -> Int64[np.ndarray, " neighbours"]:
        assert self.transitions is not None
        return ids.positions(self.ids, self.transitions.items)


def pad_weights(weights: Float32[np.ndarray, " some"], features: int) -> Float32[np.ndarray, " features"]:
    """Appends zeros. A model that was fitted without the last features, as an older one was, then keeps its scores."""
    return np.concatenate([weights, np.zeros(features - len(weights), weights.dtype)])


def _keep_listed(history: np.ndarray, item: np.ndarray, features: np.ndarray) -> SparseFeatures:
    """Drops the entries whose items are not in the catalogue, and so have the number -1."""
    is_listed = item >= 0
    return SparseFeatures(history[is_listed], item[is_listed], features[is_listed])


def logsumexp(scores: ItemScores) -> Float32[np.ndarray, " histories"]:
    """Unlike SciPy's, it makes no copy of all the scores, and is finite where they are all -inf."""
    largest = scores.max(axis=1, keepdims=True, initial=np.finfo(np.float32).min)
    totals = np.zeros(len(scores), scores.dtype)
    for part in _split_items(scores):
        odds = scores[:, part] - largest
        totals += np.exp(odds, out=odds).sum(axis=1)
    return largest[:, 0] + np.log(np.maximum(totals, 1))


def _split_items(scores: ItemScores, size: int = _ITEMS_IN_A_PART) -> list[slice]:
    """Returns parts of a large catalogue, whose temporary arrays stay in the cache."""
    return [slice(start, start + size) for start in range(0, scores.shape[1], size)]


def check_k(k: object, argument: str = "k") -> None:
    if not isinstance(k, int | np.integer) or isinstance(k, bool) or k < 1:
        raise InputError(f"`{argument}` cannot be {k!r}. It takes a whole number from 1.")


def top_k(logits: ItemScores, k: int, item_filter: ItemFilter) -> TopItems:
    """Returns the best allowed items, each with its probability in the whole catalogue. It overwrites `logits`."""
    log_total = logsumexp(logits)
    top = find_best_allowed(logits, k, item_filter)
    return top._replace(score=np.exp(top.score - log_total[top.query]))


def find_best_allowed(scores: ItemScores, k: int, item_filter: ItemFilter) -> TopItems:
    """Returns each query's `k` best items that the filter allows and that score above -inf. It overwrites `scores`."""
    among, exclude = item_filter
    if isinstance(exclude, ItemPairs):
        scores[exclude.query, exclude.item] = -np.inf
    elif exclude is not None:
        scores[:, exclude] = -np.inf

    if isinstance(among, ItemPairs):
        return _find_best_pairs(scores, k, among)
    if among is not None:
        scores = scores.take(among, axis=1)
    columns = find_best(scores, k)
    best_scores = _take_in_rows(scores, columns)
    query, place = np.nonzero(best_scores > -np.inf)
    items = columns if among is None else among[columns]
    return TopItems(query, place + 1, items[query, place], best_scores[query, place])


def _find_best_pairs(scores: ItemScores, k: int, pairs: ItemPairs) -> TopItems:
    """Sorts the distinct pairs, so its cost does not grow with the catalogue."""
    query, item = np.divmod(np.unique(pairs.query * scores.shape[1] + pairs.item), scores.shape[1])
    pair_scores = scores[query, item]
    order = np.lexsort((-pair_scores, query))  # which leaves `query` as it is
    rank = np.arange(len(query)) - np.searchsorted(query, query) + 1
    is_kept = (rank <= k) & (pair_scores[order] > -np.inf)
    return TopItems(query[is_kept], rank[is_kept], item[order[is_kept]], pair_scores[order[is_kept]])


def find_best(scores: ItemScores, k: int) -> Int64[np.ndarray, "histories k"]:
    """Returns the numbers of each history's `k` best items, from the best down."""
    k = min(k, scores.shape[1])
    if scores.shape[1] > 4 * k * _ITEMS_IN_A_GROUP:
        shortlist = _list_best_groups(scores, k)
        return _take_in_rows(shortlist, find_best(_take_in_rows(scores, shortlist), k))
    items = _list_largest(scores, k)
    order = np.argsort(-_take_in_rows(scores, items), axis=1, stable=True)
    return _take_in_rows(items, order)


def _list_largest(values: Float32[np.ndarray, "rows columns"], k: int) -> Int64[np.ndarray, "rows k"]:
    """Returns the columns of each row's `k` largest values, from left to right."""
    return np.sort(values.argpartition(-k, axis=1)[:, -k:], axis=1)


def _take_in_rows(
    values: Shaped[np.ndarray, "rows columns"], columns: Int64[np.ndarray, "rows some"]
) -> Shaped[np.ndarray, "rows some"]:
    """As `np.take_along_axis`, whose checks take longer than one user's look-up."""
    return values[np.arange(len(values))[:, None], columns]


def _list_best_groups(scores: ItemScores, k: int) -> Int64[np.ndarray, "histories some"]:
    """Returns, in order, the items of the `k` groups with the highest maxima, which hold the `k` best items.

    A group's items are evenly spaced, so that all maxima take one vectorised pass. The few left over are listed too.
    """
    histories, items = scores.shape
    groups = items // _ITEMS_IN_A_GROUP
    grouped = groups * _ITEMS_IN_A_GROUP
    maxima = scores[:, :grouped].reshape(histories, _ITEMS_IN_A_GROUP, groups).max(axis=1)
    best_groups = _list_largest(maxima, k)
    members = best_groups[:, None] + np.arange(0, grouped, groups)[None, :, None]
    left_over = np.arange(grouped, items)[None].repeat(histories, axis=0)
    return np.hstack([members.reshape(histories, k * _ITEMS_IN_A_GROUP), left_over])
