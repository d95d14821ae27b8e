"""Whether a result is too good to be true, and its likeliest cause: the one thing that alone comes closest to it."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Shaped

from hetero_mmoe.metrics import auc

_TOO_GOOD = 0.98
_TOO_GOOD_FOR_ONE_CAUSE = 0.93
_FEWEST_OF_A_CLASS = 5
_BINS = 64
_TIE = 0.005
_FAR_BELOW = 0.1  # a suspect that falls short of the model's AUC by more explains too little


class Suspect(NamedTuple):
    """Something that a model could have taken the label from, such as a column or the person's id."""

    name: str
    advice: str
    training: Shaped[np.ndarray, " training_rows"]
    evaluated: Shaped[np.ndarray, " evaluated_rows"]
    is_category: bool
    is_item: bool = False  # some items are far more popular than others, with no leak


def doubt_result(
    model_auc: float,
    training_labels: Bool[np.ndarray, " training_rows"],
    evaluated_labels: Bool[np.ndarray, " evaluated_rows"],
    list_suspects: Callable[[], Iterable[Suspect]],
) -> str | None:
    """Returns a warning if the AUC is near perfect, or if it is very high and one suspect alone reaches that too.

    `list_suspects` is called only for a high AUC. Of suspects that do equally well, the first is named.
    """
    if (
        model_auc < _TOO_GOOD_FOR_ONE_CAUSE
        or min(evaluated_labels.sum(), (~evaluated_labels).sum()) < _FEWEST_OF_A_CLASS
    ):
        return None
    likeliest = None
    best = 0.5
    for suspect in list_suspects():
        alone = auc(evaluated_labels, _predict_alone(suspect, training_labels), np.ones(len(evaluated_labels))) or 0.5
        if alone > best + _TIE:
            likeliest = suspect
            best = alone
    if best < model_auc - _FAR_BELOW:
        likeliest = None
    # Where popularity does most of the work, the model is judged by the share of the remaining errors that it removes.
    head_start = best if likeliest and likeliest.is_item else 0.5
    too_good = 1 - (1 - _TOO_GOOD) * (1 - head_start) / 0.5
    if model_auc < too_good and best < _TOO_GOOD_FOR_ONE_CAUSE:
        return None
    doubt = f"An AUC of {model_auc:.3f} may be too good to be true."
    if likeliest is None:
        return (
            f"{doubt} No input explains it alone. Check that each is known before the outcome, "
            "and that the test rows are no altered copies of training rows."
        )
    return f"{doubt} The likeliest cause is {likeliest.name}, which alone gives {best:.3f}. {likeliest.advice}"


def _predict_alone(
    suspect: Suspect, labels: Bool[np.ndarray, " training_rows"]
) -> Float[np.ndarray, " evaluated_rows"]:
    """Returns, for each evaluated row, the smoothed rate of the training rows with its category or in its range."""
    values = np.concatenate([suspect.training, suspect.evaluated])
    if not suspect.is_category and np.isfinite(suspect.training).any():
        edges = np.quantile(suspect.training[np.isfinite(suspect.training)], np.linspace(0, 1, _BINS), method="lower")
        ranges = np.searchsorted(edges, values, "left") + np.searchsorted(edges, values, "right")
        values = np.where(np.isnan(values), -1, ranges)
    distinct, levels = np.unique(values, return_inverse=True)
    training, evaluated = np.split(levels, [len(labels)])
    positives = np.bincount(training, labels, len(distinct))
    rows = np.bincount(training, minlength=len(distinct))
    return ((positives + labels.mean()) / (rows + 1))[evaluated]
