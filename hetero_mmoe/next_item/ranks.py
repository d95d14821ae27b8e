"""Ranks each row's item among the whole catalogue."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Float32, Int64

from hetero_mmoe.data import ids
from hetero_mmoe.data.catalogue import item_slot
from hetero_mmoe.next_item.catalogue_scorer import CatalogueScorer, TrainingCounts
from hetero_mmoe.next_item.log_encoder import Histories
from hetero_mmoe.next_item.past_items import PastItems
from hetero_mmoe.next_item.top_items import Items, ItemScores, SparseFeatures, Trend
from hetero_mmoe.storage.saved_model import Params

_VISITS_IN_A_RUN = 128
_MOST_KEPT_ENTRIES = 2**22  # of up to 80 bytes

KeptTrends = dict[int, tuple[SparseFeatures, SparseFeatures]]
"""The successors and the leaders of some chunks, by each chunk's first visit. They do not depend on the parameters."""

Ranks = Float[np.ndarray, " rows"]
"""From 1. A target comes after all the items with which it ties."""


class Chunk(NamedTuple):
    """Some histories, each at one time, and the rows that follow one of them."""

    histories: Histories
    before: Int64[np.ndarray, " histories"]  # it may see the events before this time
    users: Float32[np.ndarray, "histories D"]
    past: PastItems
    trend: Trend | None
    rows: Int64[np.ndarray, " rows"]  # positions among those that are ranked
    history: Int64[np.ndarray, " rows"]
    targets: Int64[np.ndarray, " rows"]  # the numbers of their items

    def score(self, items: Items) -> ItemScores:
        return items.scores(self.users, self.past, self.trend)

    def rank_targets(self, scores: ItemScores) -> Ranks:
        pairs = zip(self.history, self.targets, strict=True)
        return np.array([np.count_nonzero(scores[history] >= scores[history, item]) for history, item in pairs], float)


class RankedRows:
    """Some rows of the scorer's store, with their user vectors. The rows of a basket share one history.

    To rank the same rows many times, pass the same `kept_trends`, which it fills.

    Attributes:
        items: The catalogue. To rank with other corrections, replace it.
        earliest: The first time at which a row sees the log.
        trends: Those of the model's item counts, if it has any.
    """

    def __init__(
        self,
        scorer: CatalogueScorer,
        params: Params,
        rows: Int64[np.ndarray, " rows"],
        counts: TrainingCounts | None = None,
        kept_trends: KeptTrends | None = None,
    ) -> None:
        store = scorer.store
        assert store.description.history is not None
        self._scorer = scorer
        self._kept_trends = kept_trends
        times = store.impressions["time"][rows]
        histories, history_of_row = Histories.of_rows(store, rows).deduplicate()
        self._users = scorer.encode_users(params, histories)
        self._targets = ids.positions(store.catalogue, store.impressions[item_slot(store.description)][rows])
        self.items = scorer.embed_catalogue(params, int(times.min()), counts)

        # A *visit* is a history at one time. They are in time order.
        visits, self._visit_of_row = np.unique(np.column_stack([times, history_of_row]), axis=0, return_inverse=True)
        self._before = visits[:, 0] - store.description.history.delay
        self._history_of_visit = visits[:, 1]
        self._histories = histories.take(self._history_of_visit)
        self.earliest = int(self._before[0])
        settings = scorer.item_count_settings
        self.trends = scorer.open_trends(settings, self.earliest) if settings else None

    def __len__(self) -> int:
        return len(self._targets)

    def iterate_chunks(self) -> Iterator[Chunk]:
        """Yields every visit once. They are shuffled, always alike, so that the first chunks are a fair sample."""
        order = self._shuffle_visits()
        place_of_row = np.argsort(order)[self._visit_of_row]
        rows_by_place = np.argsort(place_of_row, stable=True)
        first_row_of_place = np.r_[0, np.bincount(place_of_row).cumsum()]
        for places in self._scorer.group_histories(self._histories.take(order)):
            visits = order[places]
            rows = rows_by_place[first_row_of_place[places[0]] : first_row_of_place[places[-1] + 1]]
            histories = self._histories.take(visits)
            past = self._scorer.count_past_items(histories)
            yield Chunk(
                histories=histories,
                before=self._before[visits],
                users=self._users[self._history_of_visit[visits]],
                past=past,
                trend=self._find_trend(past, visits),
                rows=rows,
                history=place_of_row[rows] - places[0],
                targets=self._targets[rows],
            )

    def rank_by_model(self) -> Ranks:
        ranks = np.empty(len(self))
        for chunk in self.iterate_chunks():
            ranks[chunk.rows] = chunk.rank_targets(chunk.score(self.items))
            del chunk  # or its trend would be held beside the next one
        return ranks

    def _find_trend(self, past: PastItems, visits: Int64[np.ndarray, " histories"]) -> Trend | None:
        """The log shares are too many to keep."""
        if not self.trends:
            return None
        kept = self._kept_trends
        if kept and visits[0] in kept:
            return Trend(self.trends.compute_log_shares(self._before[visits]), *kept[visits[0]])
        trend = self.trends.find(past, self._before[visits])
        if kept is not None and sum(len(group.item) for pair in kept.values() for group in pair) < _MOST_KEPT_ENTRIES:
            kept[visits[0]] = trend.successors, trend.leaders
        return trend

    def _shuffle_visits(self) -> Int64[np.ndarray, " visits"]:
        """Trends are quick to find for consecutive visits, so with those, short runs of them stay together."""
        random = np.random.default_rng(0)
        count = len(self._before)
        if not self.trends:
            return np.argsort(self._history_of_visit, stable=True)[random.permutation(count)]
        run = np.arange(count) // _VISITS_IN_A_RUN
        return np.argsort(random.permutation(run[-1] + 1)[run], stable=True)
