"""One target: choose its columns and its model, calibrate that, and judge it on the test rows."""

import dataclasses
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from hetero_mmoe.campaign import elimination, insights, intervals, resampling
from hetero_mmoe.campaign.calibration import Predictions, calibrate
from hetero_mmoe.campaign.candidates import Candidates, candidates, examples_of
from hetero_mmoe.campaign.categories import record_categories
from hetero_mmoe.campaign.choice import Choice, choose
from hetero_mmoe.campaign.features import Feature, Values
from hetero_mmoe.campaign.fitting import refitted
from hetero_mmoe.campaign.identities import find_identities
from hetero_mmoe.campaign.models import Model
from hetero_mmoe.campaign.outcome import Outcome
from hetero_mmoe.campaign.pipeline import Campaign
from hetero_mmoe.campaign.records import Records, read_records
from hetero_mmoe.campaign.rows import LEFT_OUT, PARTS, Rows, split_rows
from hetero_mmoe.campaign.table import Chosen, Table, Texts
from hetero_mmoe.campaign.uplift.model import UpliftModel
from hetero_mmoe.leaks.results import Suspect, doubt_result
from hetero_mmoe.metrics import task_metrics
from hetero_mmoe.selection.arms import MOST_ARMS
from hetero_mmoe.selection.mrmr import Selection
from hetero_mmoe.tables.column_names import name_in_words

_QUANTILES = 200
_CONTROL = r"(control|hold ?out)( group)?|untreated|(no|not) (e ?mail|mail|contact|call|offer|coupon|treat)\w*"


class Study(NamedTuple):
    selection: Selection  # cut to the chosen K
    model: Model | UpliftModel
    results: dict[str, Any]


def read_and_split(campaign: Campaign, spark: Any = None) -> tuple[Table, Rows]:
    return split_records(campaign, read_records(campaign), spark)


def split_records(campaign: Campaign, records: Records, spark: Any) -> tuple[Table, Rows]:
    table = Table(campaign, records, spark)
    identities = find_identities(campaign, records, table)
    rows = split_rows(campaign, records, identities)
    table.choose_training(rows.fitted, identities.person_columns)
    return table, rows


def study(campaign: Campaign, spark: Any, say: Callable[[str], object]) -> Study:
    table, rows = read_and_split(campaign, spark)
    say(f"{campaign.name}: selecting from {len(table.names):,} columns on {rows.fitted.sum():,} training rows")
    found = candidates(campaign, rows, table)
    choice = choose(campaign, table, rows, found, say)
    selection = choice.selection
    count = len(choice.model.features)
    columns = [table.names.index(name) for name in selection.features[:count]]

    say(f"{campaign.name}: judging the model with K = {count}, and one on all usable columns")

    def calibrate_on(model: Model, chosen: Chosen) -> Model:
        logits = model.logits(table.values(columns, chosen))
        level = Predictions(logits, rows.labels[chosen], rows.clusters[chosen], rows.weigh(chosen))
        return calibrate(model, choice.held_out, level, rows.label_range)

    # The rate may have changed since the training rows, if those are from an earlier time.
    model = calibrate_on(choice.model, (rows.part == 1) | (rows.fitted & (not campaign.split.time)))
    judged = _judged(model.probabilities(table.values(columns, rows.part == 2)), rows, campaign)
    doubts = _doubts(judged["test"], columns, table, rows, found.most_rows)
    learned = np.isin(rows.part, (0, 1))
    if campaign.events:  # the test rows are the snapshot that is most like today, so the list should learn from it
        learned = rows.part != LEFT_OUT
        examples = examples_of(table, rows, columns, learned, rows.part == 1)
        model = calibrate_on(refitted(choice.model, examples, choice.leaves, campaign.selection.seed), rows.part > 0)
    texts = table.spellings([feature.name for feature in model.features if feature.is_category])
    features = with_categories(model.features, table, learned, texts)
    model = dataclasses.replace(
        model, features=features, id=campaign.id, as_of=found.as_of, date_order=table.date_order
    )

    results = {
        "label": campaign.label,
        "is_amount": rows.is_amount,
        "weight": rows.weight_column,
        "decimal_commas": table.reading.decimal_commas,
        "mean": _describe_rows(rows, rows.part != LEFT_OUT)["mean"],
        "parts": {name: _describe_rows(rows, rows.part == i) for i, name in enumerate(PARTS)},
        "fitted": _describe_rows(rows, rows.fitted),
        "as_of": found.as_of_in_words,
        "model": model.kind,
        "k": count,
        "cross_validated": choice.is_cross_validated,
        "validation_auc": {"k": choice.sizes, "models": choice.curves},
        **judged,
        "all_columns": _all_columns(choice, columns, found, table, rows),
        "relevance": list(selection.relevance.items()),
        **_picks(campaign, choice, found, table, rows, texts),
        "leaks": {table.names[column]: why for column, why in found.leaks.items()},
        "skipped": selection.skipped,
        "notices": [*rows.notices, *selection.notices, *found.notices, *doubts, *_suggest_treatment(texts)],
    }
    return Study(dataclasses.replace(selection, selected=selection.selected[:count]), model, results)


def with_categories(features: Sequence[Feature], table: Table, learned: Chosen, texts: Texts) -> list[Feature]:
    """Returns the features with all the categories of the `learned` rows."""
    recorded = []
    for feature in features:
        if feature.is_category:
            (values,) = table.cells([table.names.index(feature.name)], learned)
            feature = record_categories(feature, values, list(texts[feature.name].values()))
        recorded.append(feature)
    return recorded


def _judged(scores: Values, rows: Rows, campaign: Campaign) -> dict[str, Any]:
    is_test = rows.part == 2
    labels = rows.labels[is_test]
    clusters = rows.clusters[is_test]
    weights = rows.weigh(is_test)
    test_share = 1 if campaign.split.time else float(campaign.split.test)
    test: dict[str, Any] = {"rows": len(labels), "auc": intervals.auc_spread(labels, scores, clusters, weights)[0]}
    if rows.is_amount:
        test["rmse"] = float(np.sqrt(np.average((labels - scores) ** 2, weights=weights)))
        has_total = intervals.is_mean_above_zero(labels, clusters, weights)
        test["calibration"] = float(weights @ scores / (weights @ labels)) if has_total else None
    else:
        metrics = task_metrics(labels, scores, weights, np.zeros(len(labels)))
        test |= {name: metrics[name] for name in ("logloss", "calibration", "ece")}
    levels = 1 - (np.arange(_QUANTILES) + 0.5) / _QUANTILES
    return {
        "test": test,
        "auc_interval": intervals.auc_interval(labels, scores, clusters, test_share, weights),
        "lift": intervals.lift(labels, scores, clusters, test_share, weights),
        "score_quantiles": np.quantile(scores, levels, weights=weights, method="inverted_cdf").tolist(),
    }


def _all_columns(choice: Choice, columns: list[int], found: Candidates, table: Table, rows: Rows) -> dict[str, Any]:
    """Returns how boosted trees on all usable columns do, and the model's AUC less theirs."""
    test = rows.sampled(rows.part == 2, found.most_rows)
    labels = rows.labels[test]
    clusters = rows.clusters[test]
    weights = rows.weigh(test)
    by_trees = choice.predict_from_all_columns(table.values(found.columns, test))
    by_model = choice.model.logits(table.values(columns, test))
    return {
        "columns": len(found.columns),
        "training_rows": len(found.examples.labels),
        "auc": intervals.auc_spread(labels, by_trees, clusters, weights)[0],
        "difference": intervals.auc_difference(labels, by_model, by_trees, clusters, weights),
    }


def _picks(
    campaign: Campaign, choice: Choice, found: Candidates, table: Table, rows: Rows, texts: Texts
) -> dict[str, Any]:
    """Returns how the outcome differs along each pick, how firm the pick is, and how far the picks repeat each other.

    That is measured on rows that had no say in the picks. After cross-validation those are too few, so all rows are
    used, and each p is multiplied for all the columns that could have been picked.
    """
    features = choice.model.features
    picks = [feature.name for feature in features]
    stability = _measure_stability(campaign, choice, found, table, rows)
    outcome = Outcome(campaign.name, rows.is_amount, campaign.goal)
    used = rows.part > (LEFT_OUT if choice.is_cross_validated else 0)
    tried = len(found.columns) / len(picks) if choice.is_cross_validated else 1
    described = []
    for feature, values in zip(features, table.values([*map(table.names.index, picks)], used), strict=True):
        observed = insights.Observed(values, rows.labels[used], rows.clusters[used], rows.weights[used])
        if choice.is_cross_validated and feature.values:  # its groups are cut by the labels of the other rows
            observed = insights.Observed(*(column[rows.part[used] == 2] for column in observed))
        pick = insights.difference(feature, observed, texts.get(feature.name, {}), outcome)
        pick["p"] = pick["p"] and min(pick["p"] * tried, 1)
        described.append({"feature": feature.name, "stability": stability.get(feature.name)} | pick)
    top = list(choice.selection.relevance)[: len(picks)]
    pool = resampling.pool(table.training, picks + top, campaign.selection)
    return {"picks": described, "correlation": resampling.correlations(pool, {"picks": picks, "top": top})}


def _measure_stability(
    campaign: Campaign, choice: Choice, found: Candidates, table: Table, rows: Rows
) -> dict[str, float]:
    loaded = table.training
    settings = dataclasses.replace(campaign.selection, k=len(choice.model.features))
    if not campaign.selects_by_trees:
        pool = resampling.pool(loaded, choice.selection.relevance, settings)
        return resampling.stability(
            pool, lambda block: rows.clusters[table.row_numbers(block)], settings, campaign.resamples
        )
    stability = elimination.stability(choice.binned, settings.k, campaign.resamples, settings.max_rows)
    return stability | {loaded.names[column]: 1.0 for column in loaded.kept if stability}


def _describe_rows(rows: Rows, chosen: Chosen) -> dict[str, float]:
    described = {
        "rows": int(chosen.sum()),
        "mean": float(np.average(rows.labels[chosen], weights=rows.weights[chosen])),
    }
    if not rows.is_amount:
        described["responders"] = int(rows.is_positive[chosen].sum())
    return described


def _suggest_treatment(texts: Texts) -> Iterator[str]:
    for name, spellings in texts.items():
        controls = [text for text in spellings.values() if re.fullmatch(_CONTROL, name_in_words(text))]
        if controls and len(spellings) <= MOST_ARMS:
            yield (
                f"Warning: {name!r} looks like the groups of an experiment. If it is, add `treatment: {name}` and "
                f"`control: {controls[0]}` to the pipeline, and the list will say whom a contact sways."
            )


def _doubts(judged: dict[str, Any], picks: list[int], table: Table, rows: Rows, most_rows: int) -> list[str]:
    training = rows.sampled(rows.fitted, most_rows)
    test = rows.part == 2

    def list_suspects() -> Iterator[Suspect]:
        advice = "Unless it is known before the outcome, name it under `exclude`."
        for column, seen, unseen in zip(picks, table.values(picks, training), table.values(picks, test), strict=True):
            yield Suspect(repr(table.names[column]), advice, seen, unseen, table.kind(column) == "categories")
        advice = "Split at random and with an `id`, so that no person is in two parts."
        yield Suspect("who the person is", advice, rows.clusters[training], rows.clusters[test], True)

    doubts = []
    if not table.known_before.issuperset(picks):
        too_good = doubt_result(judged["auc"], rows.is_positive[training], rows.is_positive[test], list_suspects)
        doubts += [f"Warning: {too_good}"] if too_good else []
    if judged["calibration"] is not None and not 0.8 < judged["calibration"] < 1.25:
        doubts.append(
            f"Warning: the scores add up to {judged['calibration']:.2f} times what the test rows had. "
            "Trust the order of the list more than its numbers."
        )
    return doubts
