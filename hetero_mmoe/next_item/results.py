"""The metrics of a next-item model on the validation and test rows, beside its baselines', and the warnings."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Int64

from hetero_mmoe.data import ids
from hetero_mmoe.data.catalogue import item_slot
from hetero_mmoe.data.heavy_users import find_capped_rows
from hetero_mmoe.data.store import Store
from hetero_mmoe.metrics import TOP, rank_gains
from hetero_mmoe.next_item.baselines import Baselines
from hetero_mmoe.next_item.catalogue_scorer import CatalogueScorer
from hetero_mmoe.next_item.event_store import as_next_item
from hetero_mmoe.next_item.pretraining import open_next_item_workdir, read_pretraining
from hetero_mmoe.next_item.ranks import RankedRows, Ranks
from hetero_mmoe.next_item.top_items import find_best
from hetero_mmoe.scoring.task_metrics import Scores, compute_task_metrics
from hetero_mmoe.storage.saved_model import Params, load_best_model
from hetero_mmoe.storage.workdir import Workdir

RARE = 5  # an item with at most so many training events
_SUSPICIOUS_REPEATS = 0.4  # as a share of the rows. A log with every event twice has half


class Comparison(NamedTuple):
    model: Ranks
    baselines: dict[str, Ranks]
    coverage: float  # the share of the items that are in some top 10 of the model


def evaluate_recommender(scorer: CatalogueScorer, params: Params) -> tuple[dict[str, Any], dict[str, Scores]]:
    """Returns the metrics of each split, with baselines and by kind of item; and the ranks of each split's rows.

    The rows beyond a heavy user's cap are not evaluated, and their rank is NaN.
    """
    store = scorer.store
    results: dict[str, Any] = {"baselines": {}, "items": {}}
    scores = {}
    for split in store.evaluated_splits:
        rows = store.rows(split)
        ranked_rows = find_capped_rows(store, split)
        comparison = _compare_with_baselines(scorer, RankedRows(scorer, params, ranked_rows))

        scores[split] = _spread(comparison.model, ranked_rows, rows)
        results[split] = compute_task_metrics(store, rows, scores[split])
        results[split][scorer.task.name]["coverage@10"] = comparison.coverage
        results["baselines"][split] = {
            name: compute_task_metrics(store, rows, _spread(ranks, ranked_rows, rows))
            for name, ranks in comparison.baselines.items()
        }
        results["items"][split] = {
            kind: compute_task_metrics(store, rows, scores[split], is_of_kind)
            for kind, is_of_kind in _classify_items(scorer, rows).items()
        }

    # These are of the last split, the test rows. The validation rows have fitted weights, and would flatter the model.
    warnings = [*_warn_of_baselines(scorer.task.name, comparison), *_warn_of_repeats(store, ranked_rows)]
    return results | {"warnings": warnings}, scores


def add_next_item_results(results: dict[str, Any], workdir: Workdir, store: Store) -> dict[str, Any]:
    """Returns a ranker's results, with those of the `next_item` task if its description has one too."""
    pretraining = read_pretraining(workdir.fitted)
    if not (pretraining and store.description.next_item_beside):
        return results
    run = open_next_item_workdir(workdir)
    scorer = CatalogueScorer(run, as_next_item(store, pretraining.until))
    added, _ = evaluate_recommender(scorer, load_best_model(run.path))
    splits = {split: results[split] | added[split] for split in store.evaluated_splits}
    return results | added | splits | {"warnings": added["warnings"] + results["warnings"]}


def _compare_with_baselines(scorer: CatalogueScorer, rows: RankedRows) -> Comparison:
    rules = Baselines(scorer, rows)
    model = np.empty(len(rows))
    baselines: dict[str, Ranks] = {}
    is_recommended = np.zeros(len(rows.items.ids), bool)
    for chunk in rows.iterate_chunks():
        scores = chunk.score(rows.items)
        model[chunk.rows] = chunk.rank_targets(scores)
        top = find_best(scores, TOP)
        may_come = np.take_along_axis(scores, top, axis=1) > -np.inf
        is_recommended[top[may_come]] = True
        del scores
        for name, rule_scores in rules.score(chunk):
            baselines.setdefault(name, np.empty_like(model))[chunk.rows] = chunk.rank_targets(rule_scores)
            del rule_scores
        del chunk  # each of these has a number for every item, and would be held beside the next one
    return Comparison(model, baselines, float(is_recommended.mean()))


def _spread(ranks: Ranks, ranked_rows: Int64[np.ndarray, " rows"], rows: slice) -> Scores:
    """Returns a column for all `rows`, with NaN for those that are not ranked."""
    column = np.full((rows.stop - rows.start, 1), np.nan)
    column[ranked_rows - rows.start, 0] = ranks
    return column


def _classify_items(scorer: CatalogueScorer, rows: slice) -> dict[str, Bool[np.ndarray, " rows"]]:
    """Returns the rows whose item is new, rare and common, by its events in training."""
    store = scorer.store
    items = store.impressions[item_slot(store.description)][rows]
    events = scorer.catalogue.events[ids.positions(store.catalogue, items)]
    return {"new": events == 0, "rare": (events > 0) & (events <= RARE), "common": events > RARE}


def _warn_of_repeats(store: Store, test_rows: Int64[np.ndarray, " rows"]) -> Iterator[str]:
    """Notices the copies of events that come too late for `prepare` to be sure of them."""
    slot = item_slot(store.description)
    end = store.impressions["end"][test_rows]
    has_history = end > store.impressions["start"][test_rows]
    repeats_previous = store.events[slot][end - 1] == store.impressions[slot][test_rows]
    share = np.mean(has_history & repeats_previous)
    if share >= _SUSPICIOUS_REPEATS:
        yield (
            f"{share:.0%} of the test rows repeat the item of their user's previous event, so the metrics may be too "
            "good. The likeliest cause is that events are logged more than once. Remove such copies from the log, or "
            "write `repeats: false` in the task to predict only items that are new to the user."
        )


def _warn_of_baselines(task: str, comparison: Comparison) -> Iterator[str]:
    """Warns of each baseline that the model does not beat by two standard errors, the strongest first."""
    model_ndcg = rank_gains(comparison.model)["ndcg@10"]
    ndcgs = {name: rank_gains(ranks)["ndcg@10"] for name, ranks in comparison.baselines.items()}
    for name, baseline_ndcg in sorted(ndcgs.items(), key=lambda entry: -entry[1].mean()):
        gain = model_ndcg - baseline_ndcg
        if gain.mean() > 2 * gain.std() / len(gain) ** 0.5:
            continue
        warning = (
            f"The model of {task} is no better than the baseline {name!r}. On {len(gain):,} test rows its NDCG@10 "
            f"is {model_ndcg.mean():.4f}, and the baseline's is {baseline_ndcg.mean():.4f}."
        )
        if gain.mean() > 0:
            warning += " So small a gain could be chance."
        yield warning
