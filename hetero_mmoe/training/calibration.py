"""Moves a task's logits so that its scores add up to the training labels, where the loss does not see to that.

Dropout and clipped gradients pull an amount's exponential link below the mean, by about a tenth on heavy tails. And
scores go without the offsets of `training_only` features. The training rows set the level, since the mean of a few
validation rows is too noisy for that.
"""

import numpy as np
from scipy.optimize import brentq

from hetero_mmoe.metrics import Values
from hetero_mmoe.scoring.scorer import Scorer
from hetero_mmoe.scoring.task_metrics import counted_rows
from hetero_mmoe.storage.saved_model import Params
from hetero_mmoe.storage.workdir import Workdir
from hetero_mmoe.tasks import Task

_ROWS, _LARGEST_SHIFT = 2**15, 5.0


def calibrate(params: Params, workdir: Workdir, scorer: Scorer) -> Params:
    """The parameters, with the last bias of those tasks' towers moved."""
    store, shifted = workdir.store, {}
    training, weights = store.rows("train"), store.impressions["weight"]
    for i, task in enumerate(workdir.tasks):
        mean = store.manifest["summary"]["splits"]["train"]["tasks"][task.name]["rate"]
        if mean and (workdir.fitted.training_only or not task.is_binary):
            rows = np.flatnonzero(counted_rows(store, training)[:, i] & (weights[training] > 0))
            rows = np.sort(np.random.default_rng(0).choice(rows, min(len(rows), _ROWS), replace=False))
            shift = _shift(task, np.asarray(scorer.at(params, rows).logits[:, i], float), weights[rows], mean)
            shifted[f"mixture/logit_{i}/bias"] = params[f"mixture/logit_{i}/bias"] + np.float32(shift)
    return params | shifted


def _shift(task: Task, logits: Values, weights: Values, mean: float) -> float:
    """What gives the scores that mean when it is added to the logits, or 0 if nothing within reason does."""

    def excess(shift: float) -> float:
        return float(np.average(task.link(logits + shift), weights=weights)) - mean

    is_reachable = excess(-_LARGEST_SHIFT) < 0 < excess(_LARGEST_SHIFT)
    return brentq(excess, -_LARGEST_SHIFT, _LARGEST_SHIFT, xtol=1e-6) if is_reachable else 0.0
