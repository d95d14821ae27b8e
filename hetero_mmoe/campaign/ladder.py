"""Fits each kind of model to the first K picks, for a ladder of K."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from hetero_mmoe.campaign import fitting
from hetero_mmoe.campaign.features import Examples, Values
from hetero_mmoe.campaign.intervals import auc_spread
from hetero_mmoe.campaign.models import Model
from hetero_mmoe.tabular.sizing import fit_side_by_side

Rung = tuple[str, int]  # a kind of model, and K
_BOOSTING = "gradient_boosting"
_FOREST = "random_forest"
_SIZES_AT_A_TIME = 2  # not the number of cores, on which the result must not depend
_NOISE_OF_A_FIT = 0.002  # in AUC


class Fit(NamedTuple):
    model: Model
    logits: Values  # of the validation rows


def fit_all(kinds: Sequence[str], sizes: Sequence[int], examples: Examples, leaves: int, seed: int) -> dict[Rung, Fit]:
    return _fit_rungs([(kind, k) for k in sizes for kind in kinds], examples, leaves, seed)


def fit_contenders(
    kinds: Sequence[str], sizes: Sequence[int], examples: Examples, leaves: int, seed: int, tolerance: float
) -> dict[Rung, Fit]:
    """Leaves out the trees that could not be chosen, if there are so many rows that fits are slow and AUCs are sure.

    Boosting goes down the ladder until fewer columns cost more than the `tolerance`. The forest follows it only if
    it kept up at the top. The other models are quick, and are fitted at every K.
    """
    if _BOOSTING not in kinds or not examples.has_plenty_of_rows:
        return fit_all(kinds, sizes, examples, leaves, seed)

    def measure(rung: Rung) -> float:
        labels = examples.validation_labels
        return auc_spread(labels, fits[rung].logits, examples.validation_clusters, examples.validation_weights)[0]

    reach = tolerance + _NOISE_OF_A_FIT
    top = sizes[-1]
    tried = list(sizes[-_SIZES_AT_A_TIME:])
    first_rungs = [(_BOOSTING, k) for k in tried]
    first_rungs += [(_FOREST, top)] if _FOREST in kinds else []
    first_rungs += [(kind, k) for kind in kinds if kind not in (_BOOSTING, _FOREST) for k in sizes]
    fits = _fit_rungs(first_rungs, examples, leaves, seed)
    while len(tried) < len(sizes):
        aucs = [measure((_BOOSTING, k)) for k in tried]
        if aucs[0] < max(aucs) - reach:
            break
        smaller = list(sizes[: -len(tried)][-_SIZES_AT_A_TIME:])
        fits |= fit_all([_BOOSTING], smaller, examples, leaves, seed)
        tried = smaller + tried
    if _FOREST in kinds and measure((_FOREST, top)) >= measure((_BOOSTING, top)) - reach:
        fits |= fit_all([_FOREST], tried[:-1], examples, leaves, seed)
    return fits


def _fit_rungs(rungs: Sequence[Rung], examples: Examples, leaves: int, seed: int) -> dict[Rung, Fit]:
    def fit(rung: Rung) -> Fit:
        kind, k = rung
        narrow = examples.of(range(min(k, len(examples.features))))
        model = fitting.fit_model(kind, narrow, leaves, seed)
        without_booster = dataclasses.replace(model)  # a model keeps the booster that it loads to predict
        return Fit(without_booster, model.logits(narrow.validation))

    # The slowest go first, so that all end together.
    ordered = sorted(rungs, key=lambda rung: (rung[0] == _BOOSTING, rung[0] == _FOREST, rung[1]), reverse=True)
    return dict(zip(ordered, fit_side_by_side(fit, ordered), strict=True))
