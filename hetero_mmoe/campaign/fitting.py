"""Fits a model of each kind."""

import dataclasses
from collections.abc import Callable, Sequence

from hetero_mmoe.campaign.features import ColumnValues, Examples, Values, design
from hetero_mmoe.campaign.models import Model, level_codes
from hetero_mmoe.campaign.trees import SHAPES, CampaignTrees
from hetero_mmoe.tabular import linear
from hetero_mmoe.tabular.sizing import fit_side_by_side
from hetero_mmoe.tabular.trees import Trees

_RATE = 0.06


def fit_model(
    kind: str, examples: Examples, leaves: int = SHAPES[1], seed: int = 0, rounds: int | None = None
) -> Model:
    """Boosting stops after so many `rounds`, or else by the validation rows. With no `leaves`, it needs neither."""
    features = examples.features
    if kind == "average":
        members = (fit_model(x, examples, leaves, seed, rounds) for x in ("logistic_regression", "gradient_boosting"))
        regression, boosted = members
        return dataclasses.replace(regression, kind=kind, trees=boosted.trees)
    if kind == "naive_bayes":  # on levels, as few marketing columns are bell-shaped
        codes = level_codes(features, examples.training).T
        seen_levels = [feature.seen for feature in features]
        sizes = [feature.levels.size for feature in features]
        arrays = linear.fit_naive_bayes(codes, examples.labels, examples.weights, seen_levels, sizes)._asdict()
        return Model(kind, features, arrays).centred(examples.training)
    if kind in ("logistic_regression", "linear_regression"):
        inputs = design(features, examples.training, False, examples.out_of_fold).inputs
        fit = linear.fit_logistic_regression if kind == "logistic_regression" else linear.fit_linear_regression
        arrays = fit(inputs, examples.labels, examples.weights)._asdict()
        return Model(kind, features, arrays).centred(examples.training)
    return fit_trees(kind, CampaignTrees(examples, seed), leaves, rounds)


def fit_trees(kind: str, binned: CampaignTrees, leaves: int, rounds: int | None = None) -> Model:
    if kind == "random_forest":
        trees = binned.fit_forest()
    elif leaves:
        trees = binned.fit_boosted(leaves, _RATE, rounds)
    else:
        trees = binned.fit_without_validation()
    return Model(kind, binned.examples.features, {}, trees.to_text())


def boost_on_all_columns(
    binned: CampaignTrees, picks: Sequence[int], on_picks: Model | None, leaves: int
) -> Callable[[ColumnValues], Values]:
    """Returns the logits of boosted trees that see the `picks` first, and then all columns for as long as that gains.

    A round on all columns is slow, and this way takes few of them if the picks hold most of the signal.
    `on_picks` is that first part, if it has been fitted to these rows already.
    """
    narrow = binned.examples.of(picks)
    first = on_picks or fit_model("gradient_boosting", narrow, leaves, binned.seed)
    training_inputs = design(narrow.features, narrow.training, True, narrow.out_of_fold).inputs
    start = Trees.load_without_link(first.trees).predict(training_inputs), first.logits(narrow.validation)
    trees = binned.fit_boosted(leaves, _RATE, start=start)
    rest = Model("gradient_boosting", binned.examples.features, {}, trees.to_text())
    return lambda values: first.logits(values[list(picks)]) + rest.logits(values)


def best_leaves(examples: Examples, seed: int) -> int:
    """Returns the size of tree that suits the validation rows. Small ones do where columns merely add up."""

    def measure(leaves: int) -> float:
        return CampaignTrees(examples, seed).fit_boosted(leaves, 2 * _RATE).validation_loss

    losses = fit_side_by_side(measure, SHAPES[:2])
    if losses[1] < losses[0] or not examples.has_plenty_of_rows:  # on few rows, the order may be chance
        losses += map(measure, SHAPES[2:])
    return SHAPES[losses.index(min(losses))]


def refitted(model: Model, examples: Examples, leaves: int, seed: int) -> Model:
    """Returns a model of the same kind and size, fitted to more rows."""
    return fit_model(model.kind, examples, leaves, seed, model.trees.count("\nTree="))
