"""The metrics of a model's scores on the rows of a log."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from jaxtyping import Bool, Float

from hetero_mmoe.data.batching.requests import find_request_keys
from hetero_mmoe.data.labels import defined
from hetero_mmoe.data.store import Log, Store

Scores = Float[np.ndarray, "rows tasks"]
TaskMetrics = dict[str, dict[str, Any]]
"""By task, and then by metric."""


def find_counted_rows(log: Log, rows: slice) -> Bool[np.ndarray, "rows tasks"]:
    """Returns where each task is defined and its label is final. Only those rows count for its loss and metrics."""
    return defined(log.description.tasks, log.impressions["labels"][rows]) & log.impressions["final"][rows]


def compute_task_metrics(
    log: Log, rows: slice, scores: Scores, among: Bool[np.ndarray, " rows"] | None = None
) -> TaskMetrics:
    """Returns the metrics of each task, over all of `rows` or over those that `among` marks."""
    labels = log.outcomes(rows)
    weights = log.impressions["weight"][rows]
    users = log.impressions["user"][rows]
    requests = find_request_keys(log, rows)
    is_counted = find_counted_rows(log, rows)
    if among is not None:
        is_counted = is_counted & among[:, None]

    metrics = {}
    for i, task in enumerate(log.description.tasks):
        mask = is_counted[:, i]
        task_requests = None if requests is None else requests[mask]
        metrics[task.name] = task.measure(labels[mask, i], scores[mask, i], weights[mask], users[mask], task_requests)
    return metrics


def warn_of_constant_models(store: Store, validation: TaskMetrics, task_weights: Mapping[str, float]) -> list[str]:
    """Returns a warning for each trained task whose model is no better than always predicting the mean."""
    rows = store.rows("valid")
    positives = (find_counted_rows(store, rows) & store.impressions["labels"][rows]).sum(axis=0)
    warnings = []
    for task, task_positives in zip(store.description.tasks, positives.tolist(), strict=True):
        if not task_weights.get(task.name, 1):
            continue
        metrics = validation[task.name]
        evidence = _find_weak_ranking(metrics, task_positives) if task.is_binary else _find_weak_regression(metrics)
        if evidence:
            warnings.append(
                f"The model of {task.name} is no better than a constant. On {metrics['rows']:,} validation rows "
                + evidence
            )
    return warnings


def _find_weak_ranking(metrics: dict[str, Any], positives: int) -> str | None:
    """Says so if the loss is no lower than a constant's, or the AUC is within two standard errors of chance."""
    if metrics.get("auc") is None:
        return None
    evidence = (
        f"its AUC is {metrics['auc']:.3f}, and its log-loss is {metrics['ne']:.3f} times that of always predicting "
        "the mean."
    )
    if metrics["ne"] >= 1:
        return evidence
    negatives = metrics["rows"] - positives
    standard_error = math.sqrt((metrics["rows"] + 1) / (12 * positives * negatives))  # of the AUC of random scores
    if metrics["auc"] < 0.5 + 2 * standard_error:
        return f"{evidence} So small a gain could be chance."
    return None


def _find_weak_regression(metrics: dict[str, Any]) -> str | None:
    if metrics["ne"] is None or metrics["ne"] < 1:
        return None
    return f"its deviance is {metrics['ne']:.3f} times that of always predicting the mean."


def combine_losses(store: Store, rows: slice, metrics: TaskMetrics, task_weights: Mapping[str, float]) -> float:
    """Returns the mean loss of a row. Each task counts by its weight, and by the share of the rows that it has."""
    total = 0.0
    for task in store.description.tasks:
        mean_loss = metrics[task.name][task.loss_metric] or 0
        total += task_weights.get(task.name, 1) * metrics[task.name]["rows"] * mean_loss
    return total / (rows.stop - rows.start)
