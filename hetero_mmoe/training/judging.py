"""The metrics of a model's scores on the rows of a log."""

from typing import Any

import numpy as np
from jaxtyping import Bool, Float

from hetero_mmoe import metrics
from hetero_mmoe.data.labels import defined
from hetero_mmoe.data.store import Log

Scores = Float[np.ndarray, "rows tasks"]


def judged(log: Log, rows: slice) -> Bool[np.ndarray, "rows tasks"]:
    """Where each task is defined and its label is final."""
    return defined(log.description.tasks, log.impressions["labels"][rows]) & log.impressions["final"][rows]


def judge(
    log: Log, rows: slice, scores: Scores, among: Bool[np.ndarray, " rows"] | None = None
) -> dict[str, dict[str, Any]]:
    """The metrics of each task, over all of `rows` or those that `among` marks."""
    labels, weights, users = (log.impressions[name][rows] for name in ("labels", "weight", "user"))
    counted = judged(log, rows) if among is None else judged(log, rows) & among[:, None]
    return {
        task.name: metrics.task_metrics(labels[at, i], scores[at, i], weights[at], users[at])
        for i, (task, at) in enumerate(zip(log.description.tasks, counted.T, strict=True))
    }
