"""Chooses a campaign's columns and kind of model on the validation rows, or with few positives by cross-validation."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from hetero_mmoe.campaign import fitting, ladder, picking
from hetero_mmoe.campaign.calibration import Predictions
from hetero_mmoe.campaign.candidates import Candidates, examples_of
from hetero_mmoe.campaign.features import ColumnValues, Examples, Values
from hetero_mmoe.campaign.intervals import Z, auc_difference, auc_spread
from hetero_mmoe.campaign.models import Model
from hetero_mmoe.campaign.pipeline import Campaign
from hetero_mmoe.campaign.rows import Rows
from hetero_mmoe.campaign.shares import count_rarer_clusters
from hetero_mmoe.campaign.table import Chosen, Table
from hetero_mmoe.campaign.trees import CampaignTrees
from hetero_mmoe.clusters import deal_clusters
from hetero_mmoe.selection.mrmr import Selection

_SIZES = (1, 2, 3, 5, 7, 10, 15, 20, 30, 50, 75, 100, 150, 200, 300, 500)
_FEW_POSITIVES = range(20, 1000)  # people of the rarer class. Fewer do not fill the folds
_FOLDS = 5
_SIMPLEST_FIRST = ("logistic_regression", "average", "gradient_boosting")
_LEAD = 1.5  # in standard errors: what a model needs over a simpler one in cross-validation

Logits = Mapping[ladder.Rung, Values]  # of the held-out rows
Curves = dict[str, list[float | None]]


class Choice(NamedTuple):
    selection: Selection  # with all the picks that were tried
    model: Model  # on the first of them, and not yet calibrated
    held_out: Predictions
    sizes: list[int]
    curves: Curves  # each kind's AUC at those sizes, where it was fitted
    predict_from_all_columns: Callable[[ColumnValues], Values]  # by boosted trees, to compare with
    binned: CampaignTrees  # all the candidates, on the training rows
    leaves: int  # of a boosted tree, or 0 after cross-validation

    @property
    def is_cross_validated(self) -> bool:
        return not self.leaves


def choose(campaign: Campaign, table: Table, rows: Rows, found: Candidates, say: Callable[[str], object]) -> Choice:
    if count_rarer_clusters(rows.clusters[rows.refitted], rows.is_positive[rows.refitted]) in _FEW_POSITIVES:
        say(f"{campaign.name}: fitting each model at each K in {_FOLDS} folds, since there are few positives")
        return _choose_by_cross_validation(campaign, table, rows, found)
    say(f"{campaign.name}: fitting each model at each K")
    return _choose_on_validation_rows(campaign, table, rows, found)


def _choose_on_validation_rows(campaign: Campaign, table: Table, rows: Rows, found: Candidates) -> Choice:
    seed = campaign.selection.seed
    is_validation = rows.part == 1
    binned = CampaignTrees(found.examples, seed)
    selection = _select(campaign, table, found, rows.fitted, binned, has_few_positives=False)
    columns = [table.names.index(name) for name in selection.features]
    sizes = _list_sizes(table, len(columns))
    examples = examples_of(table, rows, columns, rows.fitted, is_validation)
    leaves = fitting.best_leaves(examples, seed)
    fits = ladder.fit_contenders(campaign.models, sizes, examples, leaves, seed, campaign.tolerance)
    sizes = sorted({k for _, k in fits})
    logits = {rung: fit.logits for rung, fit in fits.items()}
    kind, k, held_out, curves = _compare(logits, campaign.models, rows, is_validation, campaign.tolerance, lead=0)

    def refit(model: Model, columns: list[int], most_rows: int) -> Model:
        """Adds the validation rows, if the training rows are few enough for that to pay."""
        if examples.has_plenty_of_rows or rows.refitted.sum() > most_rows:
            return model
        return fitting.refitted(model, examples_of(table, rows, columns, rows.refitted, is_validation), leaves, seed)

    model = refit(fits[kind, k].model, columns[:k], len(rows.part))
    if examples.has_plenty_of_rows:
        picks = [found.columns.index(column) for column in columns]
        longest = fits.get(("gradient_boosting", len(picks)))
        has_same_rows = len(found.examples.labels) == len(examples.labels)
        on_picks = longest.model if longest and has_same_rows else None
        predict = fitting.boost_on_all_columns(binned, picks, on_picks, leaves)
    else:
        predict = refit(fitting.fit_trees("gradient_boosting", binned, leaves), found.columns, found.most_rows).logits
    return Choice(selection, model, held_out, sizes, curves, predict, binned, leaves)


def _choose_by_cross_validation(campaign: Campaign, table: Table, rows: Rows, found: Candidates) -> Choice:
    """Each fold picks its own columns, since noise that was picked on all rows would look useful in every fold."""
    seed = campaign.selection.seed
    pooled = rows.sampled(rows.refitted, found.most_rows)
    everything = examples_of(table, rows, found.columns, pooled, np.zeros_like(pooled))
    binned = CampaignTrees(everything, seed)
    selection = _select(campaign, table, found, pooled, binned, has_few_positives=True)
    sizes = _list_sizes(table, len(selection.features))
    has_both = {"logistic_regression", "gradient_boosting"} <= {*campaign.models}
    kinds = _SIMPLEST_FIRST if has_both else campaign.models

    folds = np.full(len(pooled), -1)
    random = np.random.default_rng(seed)
    folds[pooled] = deal_clusters(rows.clusters[pooled], rows.is_positive[pooled], [1 / _FOLDS] * _FOLDS, random)
    logits = {(kind, k): np.zeros(pooled.sum()) for kind in kinds for k in sizes}
    for fold in np.unique(folds[pooled]):
        is_held_out = folds == fold
        examples = examples_of(table, rows, found.columns, pooled & ~is_held_out, is_held_out)
        if campaign.selects_by_trees:
            of_fold = CampaignTrees(examples, seed)
            picks = list(picking.rank_by_trees(campaign, table, found, of_fold, has_few_positives=True))
        else:
            picks = picking.select_by_mrmr(campaign, table, found, pooled & ~is_held_out).features
        fitted_kinds = [kind for kind in kinds if kind != "average"]
        for rung, fit in ladder.fit_all(fitted_kinds, sizes, _take_picks(examples, picks), 0, seed).items():
            logits[rung][is_held_out[pooled]] = fit.logits
    if has_both:
        for k in sizes:
            logits["average", k] = (logits["logistic_regression", k] + logits["gradient_boosting", k]) / 2

    kind, k, held_out, curves = _compare(logits, kinds, rows, pooled, campaign.tolerance, _LEAD)
    model = fitting.fit_model(kind, _take_picks(everything, selection.features[:k]), leaves=0, seed=seed)
    predict = fitting.fit_trees("gradient_boosting", binned, leaves=0).logits
    return Choice(selection, model, held_out, sizes, curves, predict, CampaignTrees(found.examples, seed), leaves=0)


def _select(
    campaign: Campaign, table: Table, found: Candidates, chosen: Chosen, binned: CampaignTrees, has_few_positives: bool
) -> Selection:
    if not campaign.selects_by_trees:
        return picking.select_by_mrmr(campaign, table, found, chosen)
    gains = picking.rank_by_trees(campaign, table, found, binned, has_few_positives)
    return picking.describe_picks_of_trees(campaign, table, found, binned.examples, gains)


def _take_picks(examples: Examples, picks: Sequence[str]) -> Examples:
    names = [feature.name for feature in examples.features]
    return examples.of([names.index(name) for name in picks])


def _list_sizes(table: Table, picks: int) -> list[int]:
    kept = len(table.training.kept)
    return [k for k in sorted({*_SIZES, kept, picks}) if max(kept, 1) <= k <= picks]


def _compare(
    logits: Logits, kinds: Sequence[str], rows: Rows, chosen: Chosen, tolerance: float, lead: float
) -> tuple[str, int, Predictions, Curves]:
    """Returns the kind of model, its K, its predictions, and all AUCs.

    At each K, the first kind wins that is within `lead` standard errors of the best. Of those winners, the one with
    the fewest columns is taken that is within `tolerance` of the best. On few rows, a short list is often level by
    luck, so it must also be within `tolerance` of the longest one after 1 + `lead` standard errors are taken off.
    """
    labels = rows.labels[chosen]
    clusters = rows.clusters[chosen]
    weights = rows.weigh(chosen)

    def subtract(first: Values, second: Values) -> tuple[float, float]:
        """Returns the difference of two AUCs, and its standard error."""
        gain, low, _ = auc_difference(labels, first, second, clusters, weights)
        return gain, (gain - low) / Z

    aucs = {rung: auc_spread(labels, x, clusters, weights)[0] for rung, x in logits.items()}
    sizes = sorted({k for _, k in logits})
    winners = []
    for k in sizes:
        rungs = [(kind, k) for kind in kinds if (kind, k) in logits]
        best = max(rungs, key=aucs.__getitem__)
        rivals = {rung: subtract(logits[rung], logits[best]) for rung in (rungs if lead else [best])}
        winners.append(next(rung for rung, (gain, error) in rivals.items() if gain + lead * error >= 0))
    gains, errors = np.transpose([subtract(logits[rung], logits[winners[-1]]) for rung in winners])
    gains[gains - (1 + lead) * errors < -tolerance] = -1
    winner = winners[int(np.argmax(gains >= gains.max() - tolerance))]
    curves = {kind: [aucs.get((kind, k)) for k in sizes] for kind in kinds}
    return *winner, Predictions(logits[winner], labels, clusters, weights), curves
