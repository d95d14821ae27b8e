"""The metrics of a model's scores on the rows of a log."""

from typing import Any

import numpy as np
from jaxtyping import Bool, Float

from hetero_mmoe import metrics
from hetero_mmoe.data.labels import defined
from hetero_mmoe.data.store import Log, Store

Scores = Float[np.ndarray, "rows tasks"]


def counted_rows(log: Log, rows: slice) -> Bool[np.ndarray, "rows tasks"]:
    """Where each task is defined and its label is final."""
    return defined(log.description.tasks, log.impressions["labels"][rows]) & log.impressions["final"][rows]


def metrics_by_task(
    log: Log, rows: slice, scores: Scores, among: Bool[np.ndarray, " rows"] | None = None
) -> dict[str, dict[str, Any]]:
    """The metrics of each task, over all of `rows` or those that `among` marks."""
    labels, weights, users = (log.impressions[name][rows] for name in ("labels", "weight", "user"))
    counted = counted_rows(log, rows) if among is None else counted_rows(log, rows) & among[:, None]
    return {
        task.name: metrics.task_metrics(labels[at, i], scores[at, i], weights[at], users[at])
        for i, (task, at) in enumerate(zip(log.description.tasks, counted.T, strict=True))
    }


def constant_warnings(store: Store, validation: dict[str, dict[str, Any]], task_weights: dict[str, float]) -> list[str]:
    """A warning for each trained task whose log-loss is no lower than a constant's, or whose AUC could be chance."""
    rows, warnings = store.rows("valid"), []
    counted, labels = counted_rows(store, rows), store.impressions["labels"][rows]
    for i, (name, task) in enumerate(validation.items()):
        if not task_weights.get(name, 1) or task["auc"] is None:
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
