"""Judges a next-item model by the rank of each target among all items, beside two baselines."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Float32, Int64

from hetero_mmoe.data import ids
from hetero_mmoe.data.heavy_users import capped_rows
from hetero_mmoe.data.own_items import OwnItems
from hetero_mmoe.data.store import Store
from hetero_mmoe.metrics import TOP
from hetero_mmoe.next_item.catalogue_scorer import CatalogueScorer, ItemCounts
from hetero_mmoe.next_item.log_encoder import distinct_histories
from hetero_mmoe.next_item.pretraining import as_next_item, open_next_item_run, pretraining_of
from hetero_mmoe.next_item.top_items import best
from hetero_mmoe.scoring.task_metrics import Scores, metrics_by_task
from hetero_mmoe.storage.saved_model import Params, best_model
from hetero_mmoe.storage.workdir import Workdir

RARE = 5  # an item with at most so many training events
_SUSPICIOUS_REPEATS = 0.4  # a log with every event twice has half
POPULARITY, OWN_COMMONEST = "popularity", "own commonest"


class Chunk(NamedTuple):
    """Some histories, and the rows that follow one of them."""

    users: Float32[np.ndarray, "histories D"]
    own: OwnItems
    rows: Int64[np.ndarray, " rows"]  # among those that are judged
    history: Int64[np.ndarray, " rows"]
    targets: Int64[np.ndarray, " rows"]  # the numbers of their items


class Ranks:
    """The ranks of some rows of a store. The items of a basket are a row each, and share their history."""

    def __init__(
        self,
        scorer: CatalogueScorer,
        params: Params,
        rows: Int64[np.ndarray, " rows"],
        counts: ItemCounts | None = None,
    ) -> None:
        store, self._scorer = scorer.store, scorer
        start, end = (store.impressions[name][rows] for name in ("start", "end"))
        self._start, self._end, self._history = distinct_histories(start, end)
        self.targets = ids.positions(
            store.catalogue, store.impressions[store.description.slot(str(store.description.item))][rows]
        )
        self.items = scorer.items(params, int(store.impressions["time"][rows].min()), counts)
        self._users = scorer.users(params, self._start, self._end)

    def chunks(self, shuffled: bool = False) -> Iterator[Chunk]:
        count = len(self._end)
        order = np.random.default_rng(0).permutation(count) if shuffled else np.arange(count)
        history = np.argsort(order)[self._history]
        rows, edges = np.argsort(history, stable=True), np.r_[0, np.bincount(history).cumsum()]
        for group in self._scorer.groups(self._start[order], self._end[order]):
            at, own = order[group], rows[edges[group[0]] : edges[group[-1] + 1]]
            items = self._scorer.own(self._start[at], self._end[at])
            yield Chunk(self._users[at], items, own, history[own] - group[0], self.targets[own])

    def of_model(self) -> Float[np.ndarray, " rows"]:
        ranks = np.empty(len(self.targets))
        for chunk in self.chunks():
            ranks[chunk.rows] = _ranks(self.items.scores(chunk.users, chunk.own), chunk)
        return ranks

    def of_all(self) -> tuple[dict[str, Float[np.ndarray, " rows"]], float]:
        """Returns the ranks by the model, under "", and by each baseline; and the share of items in any top 10."""
        counts = self._scorer.catalogue.targets
        # Places in the order of popularity stay exact in float32, also after a user's own count is put before them.
        popularity = np.unique(counts, return_inverse=True)[1].astype(np.float32)
        names = ["", POPULARITY, *[OWN_COMMONEST] * self.items.repeats]
        ranks, shown = {name: np.empty(len(self.targets)) for name in names}, np.zeros(len(counts), bool)
        for chunk in self.chunks():
            scores, own = self.items.scores(chunk.users, chunk.own), chunk.own
            ranks[""][chunk.rows], top = _ranks(scores, chunk), best(scores, TOP)
            shown[top[np.take_along_axis(scores, top, 1) > -np.inf]] = True
            own, at = self.items.listed(own)
            scores[:] = popularity
            ranks[POPULARITY][chunk.rows] = _ranks(self.items.without_barred(scores, own, at), chunk)
            if self.items.repeats:
                scores[own.history, at] += own.times_had * (popularity.max() + 1)
                ranks[OWN_COMMONEST][chunk.rows] = _ranks(scores, chunk)
        return ranks, float(shown.mean())


def _ranks(scores: np.ndarray, chunk: Chunk) -> list[Any]:
    """Returns each target's rank, from 1. It comes after all the items with which it ties."""
    return [np.count_nonzero(scores[i] >= scores[i, at]) for i, at in zip(chunk.history, chunk.targets, strict=True)]


def judged(scorer: CatalogueScorer, params: Params) -> tuple[dict[str, Any], dict[str, Scores]]:
    """Returns the metrics of the validation and test rows, with baselines and by kind of item; and the rows' ranks.

    The rows beyond a heavy user's cap are not judged, and their rank is NaN.
    """
    store, name = scorer.store, scorer.task.name
    results: dict[str, Any] = {"baselines": {}, "items": {}}
    scores = {}
    for split in store.judged:
        rows = store.rows(split)
        ranked = capped_rows(store, split)
        found, coverage = Ranks(scorer, params, ranked).of_all()
        ranks = {key: np.full((rows.stop - rows.start, 1), np.nan) for key in found}
        for key, values in found.items():
            ranks[key][ranked - rows.start, 0] = values
        targets = store.impressions[store.description.slot(str(store.description.item))][rows]
        kinds = _kinds(scorer.catalogue.events[ids.positions(store.catalogue, targets)])
        scores[split] = ranks.pop("")
        results[split] = metrics_by_task(store, rows, scores[split])
        results[split][name]["coverage@10"] = coverage
        results["baselines"][split] = {key: metrics_by_task(store, rows, x) for key, x in ranks.items()}
        results["items"][split] = {key: metrics_by_task(store, rows, scores[split], x) for key, x in kinds.items()}
    warnings = [*_warn_of_repeats(store, ranked), *_warnings(name, found.pop(""), found)]
    return results | {"warnings": warnings}, scores


def with_next_item_task(results: dict[str, Any], workdir: Workdir, store: Store) -> dict[str, Any]:
    """Returns a ranker's results, with those of the `next_item` task if its description has one too."""
    if not (store.description.next_item_beside and (pretraining := pretraining_of(workdir.fitted))):
        return results
    run = open_next_item_run(workdir)
    own, _ = judged(CatalogueScorer(run, as_next_item(store, pretraining.until)), best_model(run.path))
    both = {split: results[split] | own[split] for split in store.judged}
    return results | own | both | {"warnings": results["warnings"] + own["warnings"]}


def _kinds(events: Int64[np.ndarray, " rows"]) -> dict[str, Bool[np.ndarray, " rows"]]:
    return {"new": events == 0, "rare": (events > 0) & (events <= RARE), "common": events > RARE}


def _warn_of_repeats(store: Store, rows: Int64[np.ndarray, " rows"]) -> Iterator[str]:
    """Takes the test rows. It notices the copies of events that come too late for `prepare` to be sure of them."""
    slot = store.description.slot(str(store.description.item))
    end = store.impressions["end"][rows]
    has_history = end > store.impressions["start"][rows]
    share = np.mean(has_history & (store.events[slot][end - 1] == store.impressions[slot][rows]))
    if share >= _SUSPICIOUS_REPEATS:
        yield (
            f"{share:.0%} of the test rows repeat the item of their user's previous event, so the metrics may be too "
            "good. The likeliest cause is that events are logged more than once. Remove such copies from the log, or "
            "write `repeats: false` in the task to predict only items that are new to the user."
        )


def _warnings(task: str, ranks: np.ndarray, baselines: dict[str, np.ndarray]) -> Iterator[str]:
    """Takes the ranks of the test rows. The validation rows have fitted some weights, and would flatter the model."""
    for name, other in baselines.items():
        ours, theirs = ((own <= TOP) / np.log2(own + 1) for own in (ranks, other))
        if (gain := ours - theirs).mean() <= 2 * gain.std() / len(gain) ** 0.5:
            yield (
                f"The model of {task} is no better than the baseline {name!r}. On {len(gain):,} test rows its NDCG@10 "
                f"is {ours.mean():.4f}, and the baseline's is {theirs.mean():.4f}."
                + " So small a gain could be chance."
                * bool(gain.mean() > 0)
            )
