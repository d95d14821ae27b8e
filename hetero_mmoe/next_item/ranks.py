"""Ranks each row's item among the whole catalogue: by the model, and by two baselines."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Float32, Int64

from hetero_mmoe.data import ids
from hetero_mmoe.data.catalogue import item_slot
from hetero_mmoe.metrics import TOP
from hetero_mmoe.next_item.catalogue_scorer import CatalogueScorer, ItemCounts
from hetero_mmoe.next_item.log_encoder import Histories
from hetero_mmoe.next_item.past_items import PastItems
from hetero_mmoe.next_item.top_items import ItemScores, find_best
from hetero_mmoe.storage.saved_model import Params

# The baselines' names in metrics.json.
POPULARITY = "popularity"
OWN_COMMONEST = "own commonest"

Ranks = Float[np.ndarray, " rows"]
"""From 1. A target comes after all the items with which it ties."""


class Chunk(NamedTuple):
    """Some histories, and the rows that follow one of them."""

    users: Float32[np.ndarray, "histories D"]
    past: PastItems
    rows: Int64[np.ndarray, " rows"]  # positions among those that are ranked
    history: Int64[np.ndarray, " rows"]
    targets: Int64[np.ndarray, " rows"]  # the numbers of their items


class Comparison(NamedTuple):
    model: Ranks
    baselines: dict[str, Ranks]
    coverage: float  # the share of the items that are in some top 10 of the model


class RankedRows:
    """Some rows of the scorer's store, with their user vectors. The rows of a basket share one history.

    Attributes:
        items: The catalogue. To rank with other corrections, replace it.
    """

    def __init__(
        self,
        scorer: CatalogueScorer,
        params: Params,
        rows: Int64[np.ndarray, " rows"],
        counts: ItemCounts | None = None,
    ) -> None:
        store = scorer.store
        self._scorer = scorer
        self._histories, self._history_of_row = Histories.of_rows(store, rows).deduplicate()
        self._targets = ids.positions(store.catalogue, store.impressions[item_slot(store.description)][rows])
        self._users = scorer.encode_users(params, self._histories)
        self.items = scorer.embed_catalogue(params, int(store.impressions["time"][rows].min()), counts)

    def iterate_chunks(self, shuffled: bool = False) -> Iterator[Chunk]:
        """Yields every history once. If they are `shuffled`, the first chunks are a fair sample."""
        count = len(self._users)
        order = np.random.default_rng(0).permutation(count) if shuffled else np.arange(count)
        place_of_row = np.argsort(order)[self._history_of_row]
        rows_by_place = np.argsort(place_of_row, stable=True)
        first_row_of_place = np.r_[0, np.bincount(place_of_row).cumsum()]
        for places in self._scorer.group_histories(self._histories.take(order)):
            histories = order[places]
            rows = rows_by_place[first_row_of_place[places[0]] : first_row_of_place[places[-1] + 1]]
            past = self._scorer.count_past_items(self._histories.take(histories))
            yield Chunk(self._users[histories], past, rows, place_of_row[rows] - places[0], self._targets[rows])

    def rank_by_model(self) -> Ranks:
        ranks = np.empty(len(self._targets))
        for chunk in self.iterate_chunks():
            ranks[chunk.rows] = _rank_targets(self.items.scores(chunk.users, chunk.past), chunk)
        return ranks

    def compare_with_baselines(self) -> Comparison:
        # Places in the order of popularity stay exact in float32, also after a user's own count is put before them.
        _, popularity = np.unique(self._scorer.catalogue.targets, return_inverse=True)
        popularity = popularity.astype(np.float32)
        model = np.empty(len(self._targets))
        baselines = {POPULARITY: np.empty_like(model)}
        if self.items.repeats:
            baselines[OWN_COMMONEST] = np.empty_like(model)
        is_recommended = np.zeros(len(popularity), bool)

        for chunk in self.iterate_chunks():
            scores = self.items.scores(chunk.users, chunk.past)
            model[chunk.rows] = _rank_targets(scores, chunk)
            top = find_best(scores, TOP)
            may_come = np.take_along_axis(scores, top, axis=1) > -np.inf
            is_recommended[top[may_come]] = True

            scores[:] = popularity
            self.items.bar_repeats(scores, chunk.past)
            baselines[POPULARITY][chunk.rows] = _rank_targets(scores, chunk)
            if self.items.repeats:
                self.items.count_targets(chunk.past).add_to(scores, popularity.max(keepdims=True) + 1)
                baselines[OWN_COMMONEST][chunk.rows] = _rank_targets(scores, chunk)
        return Comparison(model, baselines, float(is_recommended.mean()))


def _rank_targets(scores: ItemScores, chunk: Chunk) -> Ranks:
    pairs = zip(chunk.history, chunk.targets, strict=True)
    return np.array([np.count_nonzero(scores[history] >= scores[history, item]) for history, item in pairs], float)
