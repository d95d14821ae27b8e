"""Which of a log's events a `next_item` task predicts."""

import numpy as np
from jaxtyping import Bool, UInt64

from hetero_mmoe.data import ids
from hetero_mmoe.tasks import NextItemTask


def is_target(task: NextItemTask, engagements: UInt64[np.ndarray, " events"]) -> Bool[np.ndarray, " events"]:
    """Returns which events are of a kind that the task predicts."""
    if not task.engagement:
        return np.ones(len(engagements), bool)
    return np.isin(engagements, ids.of_texts(task.engagement + task.joined))


def is_predictable(
    task: NextItemTask, engagements: UInt64[np.ndarray, " events"], items: UInt64[np.ndarray, " events"]
) -> Bool[np.ndarray, " events"]:
    """Returns which events are of such a kind, and have an item."""
    return is_target(task, engagements) & (items != ids.MISSING)
