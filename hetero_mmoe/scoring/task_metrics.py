"""The metrics of a model's scores on the rows of a log."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from jaxtyping import Bool, Float, UInt64

from hetero_mmoe.data import ids
from hetero_mmoe.data.labels import defined
from hetero_mmoe.data.store import Log, Store

Scores = Float[np.ndarray, "rows tasks"]


def counted_rows(log: Log, rows: slice) -> Bool[np.ndarray, "rows tasks"]:
    """Returns where each task is defined and its label is final."""
    return defined(log.description.tasks, log.impressions["labels"][rows]) & log.impressions["final"][rows]


def metrics_by_task(
    log: Log, rows: slice, scores: Scores, among: Bool[np.ndarray, " rows"] | None = None
) -> dict[str, dict[str, Any]]:
    """The metrics of each task, over all of `rows` or those that `among` marks."""
    labels, weights, users = log.outcomes(rows), log.impressions["weight"][rows], log.impressions["user"][rows]
    counted = counted_rows(log, rows) if among is None else counted_rows(log, rows) & among[:, None]
    requests, found = _requests(log, rows), {}
    for i, (task, at) in enumerate(zip(log.description.tasks, counted.T, strict=True)):
        own = None if requests is None else requests[at]
        found[task.name] = task.measure(labels[at, i], scores[at, i], weights[at], users[at], own)
    return found


def _requests(log: Log, rows: slice) -> UInt64[np.ndarray, " rows"] | None:
    """What names each row's request: its column, else its user and instant. 0 is unknown."""
    if log.description.request:
        return log.impressions["request"][rows]
    if not (log.description.user and log.description.time):
        return None
    users = log.impressions["user"][rows]
    return np.where(users == ids.MISSING, users, ids.scramble(users ^ ids.scramble(log.impressions["time"][rows])))


def constant_warnings(store: Store, validation: dict[str, dict[str, Any]], task_weights: dict[str, float]) -> list[str]:
    """A warning for each trained task whose loss is no lower than a constant's, or whose AUC could be chance."""
    rows, warnings = store.rows("valid"), []
    counted, labels = counted_rows(store, rows), store.impressions["labels"][rows]
    for i, (name, task) in enumerate(validation.items()):
        if task_weights.get(name, 1) and not store.description.tasks[i].is_binary and (task["ne"] or 0) >= 1:
            warnings.append(
                f"The model of {name} is no better than a constant. On {task['rows']:,} validation rows its deviance "
                f"is {task['ne']:.3f} times that of always predicting the mean."
            )
        if not task_weights.get(name, 1) or task.get("auc") is None:
            continue
        positives = int(labels[counted[:, i], i].sum())
        chance_error = ((task["rows"] + 1) / (12 * positives * (task["rows"] - positives))) ** 0.5
        if task["ne"] >= 1 or task["auc"] < 0.5 + 2 * chance_error:
            luck = " So small a gain could be chance." * (task["ne"] < 1)
            warnings.append(
                f"The model of {name} is no better than a constant. On {task['rows']:,} validation rows its AUC is "
                f"{task['auc']:.3f}, and its log-loss is {task['ne']:.3f} times that of always predicting the mean."
                + luck
            )
    return warnings


def combined_loss(store: Store, rows: slice, found: dict[str, Any], weights: Mapping[str, float]) -> float:
    """Returns the loss for each row, from `metrics_by_task`. A task counts by its rows and its weight."""
    own = [(weights.get(task.name, 1), found[task.name], task.loss_metric) for task in store.description.tasks]
    return sum(weight * x["rows"] * (x[metric] or 0) for weight, x, metric in own) / (rows.stop - rows.start)
