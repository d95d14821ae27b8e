"""The simple rules that a recommender must beat. Each scores all items for a chunk of histories."""

from collections.abc import Iterator

import numpy as np
from jaxtyping import Int64

from hetero_mmoe.data import ids
from hetero_mmoe.data.catalogue import item_slot
from hetero_mmoe.data.item_counts.settings import choose_item_count_settings, has_real_times
from hetero_mmoe.data.ranges import expand_ranges
from hetero_mmoe.next_item.catalogue_scorer import CatalogueScorer
from hetero_mmoe.next_item.ranks import Chunk, RankedRows
from hetero_mmoe.next_item.top_items import ItemScores
from hetero_mmoe.next_item.trends import fit_trend

# Their names in metrics.json.
POPULARITY = "popularity"
TRENDING = "trending"
OWN_COMMONEST = "own commonest"
OWN_RECENT = "own recent"


class Baselines:
    """They are the same whether or not the model has item counts."""

    def __init__(self, scorer: CatalogueScorer, rows: RankedRows) -> None:
        self._scorer = scorer
        self._items = rows.items
        # Places in the order of popularity stay exact in float32, also after a user's own count is put before them.
        _, popularity = np.unique(scorer.catalogue.targets, return_inverse=True)
        self._popularity = popularity.astype(np.float32)

        self._trends = rows.trends
        trained = scorer.trained_store
        if self._trends is None and has_real_times(trained.description) and has_real_times(scorer.store.description):
            settings = choose_item_count_settings(trained, [str(trained.description.item)])
            self._trends = scorer.open_trends(fit_trend(settings, trained), rows.earliest)

    def score(self, chunk: Chunk) -> Iterator[tuple[str, ItemScores]]:
        """Yields each rule's name and scores, which the next one may overwrite."""
        items = self._items
        scores = np.tile(self._popularity, (len(chunk.users), 1))
        items.bar_repeats(scores, chunk.past)
        yield POPULARITY, scores
        if items.repeats:
            items.count_targets(chunk.past).add_to(scores, self._popularity.max(keepdims=True) + 1)
            yield OWN_COMMONEST, scores

        if self._trends:
            scores[:] = chunk.trend.log_shares if chunk.trend else self._trends.compute_log_shares(chunk.before)
            items.bar_repeats(scores, chunk.past)
            yield TRENDING, scores
        else:
            scores[:] = self._popularity - self._popularity.max()
        if self._scorer.task.may_recommend_past_items:  # those come first, as all scores so far are at most 0
            cells, recency = self._sum_inverse_ages(chunk)
            scores.flat[cells] = recency
            items.bar_repeats(scores, chunk.past)
            yield OWN_RECENT, scores

    def _sum_inverse_ages(self, chunk: Chunk) -> tuple[Int64[np.ndarray, " cells"], np.ndarray]:
        """Returns where the users' own items are in the scores, and for each the sum of 1 / age over all its events."""
        log = self._scorer.log
        history, events = expand_ranges(*chunk.histories)
        item = ids.positions(self._items.ids, log.events[item_slot(log.description)][events])
        ages = chunk.before[history] - log.events["time"][events]
        is_listed = item >= 0
        cells, cell_of_event = np.unique((history * len(self._items.ids) + item)[is_listed], return_inverse=True)
        return cells, np.bincount(cell_of_event, 1 / np.maximum(ages[is_listed], 1), len(cells))
