"""Exact, weighted metrics of a binary task. A metric that is undefined is None."""

from typing import Any

import numpy as np
from jaxtyping import Float, Shaped
from scipy.special import expit

from hetero_mmoe.errors import InputError

__all__ = ["auc", "gauc", "logloss", "task_metrics"]

Values = Float[np.ndarray, " rows"]
TITLES = {
    "rows": "rows",
    "auc": "AUC",
    "gauc": "GAUC",
    "logloss": "log-loss",
    "ne": "NE",
    "calibration": "calibration",
    "ece": "ECE",
}
_EPSILON = 1e-12


def probabilities(logits: Float[np.ndarray, "rows tasks"]) -> Float[np.ndarray, "rows tasks"]:
    """Every score that leaves the package comes through here, so none is NaN."""
    if np.isnan(logits).any():
        raise InputError(
            "The model gives a score that is not a number. Its files are damaged, or its training diverged: "
            "restore it from a copy, or train it again with a lower train.learning_rate."
        )
    return expit(np.asarray(logits, np.float64))


def auc(labels: Values, scores: Values, weights: Values) -> float | None:
    """The chance that a positive row outscores a negative one, a tie counting as half."""
    return gauc(labels, scores, weights, np.zeros(len(labels), np.int8))[0]


def gauc(
    labels: Values, scores: Values, weights: Values, users: Shaped[np.ndarray, " rows"]
) -> tuple[float | None, int]:
    """The mean of each user's AUC, weighted by impressions, and how many users had one class only."""
    if not len(labels):
        return None, 0
    order = np.lexsort((scores, users))
    labels, scores, weights, users = labels[order], scores[order], weights[order].astype(float), users[order]
    new_user = np.r_[True, users[1:] != users[:-1]]
    ties = np.flatnonzero(new_user | np.r_[True, scores[1:] != scores[:-1]])
    positive = np.add.reduceat(weights * labels, ties)
    negative = np.add.reduceat(weights * (1 - labels), ties)

    first = np.flatnonzero(new_user[ties])
    below = np.cumsum(negative) - negative
    below -= np.repeat(below[first], np.diff(np.r_[first, len(ties)]))
    wins = np.add.reduceat(positive * (below + negative / 2), first)
    positives, negatives = np.add.reduceat(positive, first), np.add.reduceat(negative, first)

    both = (positives > 0) & (negatives > 0)
    if not both.any():
        return None, len(first)
    each = wins[both] / (positives * negatives)[both]
    return float(np.average(each, weights=(positives + negatives)[both])), int((~both).sum())


def logloss(labels: Values, scores: Values, weights: Values) -> float | None:
    if not weights.sum():
        return None
    return float(np.average(losses(labels, scores), weights=weights))


def losses(labels: Values, scores: Values) -> Values:
    return -np.log(np.maximum(np.where(labels > 0, scores, 1 - scores.astype(float)), _EPSILON))


def reliability(
    labels: Values, scores: Values, weights: Values, bins: int = 10
) -> tuple[Float[np.ndarray, " bins"], Float[np.ndarray, " bins"], Float[np.ndarray, " bins"]]:
    """The mean score, the observed rate and the weight in score bins of about equal weight."""
    edges = np.quantile(scores, np.arange(1, bins) / bins, weights=weights, method="inverted_cdf")
    index = np.searchsorted(edges, scores)
    mass = np.bincount(index, weights)
    used = mass > 0
    predicted, observed = (np.bincount(index, weights * x)[used] / mass[used] for x in (scores, labels))
    return predicted, observed, mass[used]


def task_metrics(
    labels: Values, scores: Values, weights: Values, users: Shaped[np.ndarray, " rows"]
) -> dict[str, float | None]:
    """One task's entry of metrics.json. Rows whose user is 0, unknown, are left out of GAUC."""
    known = users != 0
    by_user, skipped = gauc(labels[known], scores[known], weights[known], users[known])
    loss = logloss(labels, scores, weights)
    ne = calibration = ece = None
    if loss is not None:
        rate = float(np.average(labels.astype(float), weights=weights))
        if 0 < rate < 1:
            ne = loss / float(-rate * np.log(rate) - (1 - rate) * np.log(1 - rate))
        if rate > 0:
            calibration = float(np.average(scores.astype(float), weights=weights)) / rate
        predicted, observed, mass = reliability(labels, scores, weights)
        ece = float(np.average(np.abs(predicted - observed), weights=mass))
    return {
        "rows": len(labels),
        "auc": auc(labels, scores, weights),
        "gauc": by_user,
        "logloss": loss,
        "ne": ne,
        "calibration": calibration,
        "ece": ece,
        "gauc_skipped_users": skipped,
    }


def shown(value: float | None) -> str:
    """A metric as people read it."""
    return "-" if value is None else f"{value:,}" if isinstance(value, int) else f"{value:.4f}"


def metric_rows(results: dict[str, Any]) -> list[list[str]]:
    """A table of the split, the task and the metrics of `TITLES`, from metrics.json or evaluation.json."""
    rows = []
    for split in ("valid", "test"):
        for task, values in results[split].items():
            rows.append([split, task, *(shown(values[name]) for name in TITLES)])
            if best := results.get("best_attainable", {}).get(split, {}).get(task):
                rows.append(["", "best attainable", "", *(shown(best[name]) for name in list(TITLES)[1:])])
    return rows
