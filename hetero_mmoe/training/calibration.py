"""Shifts a task's logits so that its mean score equals its mean training label, where the loss does not see to that.

Dropout and clipped gradients pull an amount's exponential link below the mean, by about a tenth on heavy tails. And
scores go without the offsets of `training_only` features. The training rows set the level, since the mean of a few
validation rows is too noisy for that.
"""

import numpy as np
from scipy.optimize import brentq

from hetero_mmoe.metrics import Values
from hetero_mmoe.scoring.scorer import Scorer, build_ranker
from hetero_mmoe.scoring.task_metrics import find_counted_rows
from hetero_mmoe.storage.saved_model import Params
from hetero_mmoe.storage.workdir import Workdir
from hetero_mmoe.tasks import Task

_SAMPLE_ROWS = 2**15
_LARGEST_SHIFT = 5.0


def calibrate(params: Params, workdir: Workdir, scorer: Scorer) -> Params:
    """Returns the parameters, with the output bias of those tasks shifted."""
    store = workdir.store
    training = store.rows("train")
    weights = store.impressions["weight"]
    shifts = np.zeros(len(workdir.tasks), np.float32)
    for i, task in enumerate(workdir.tasks):
        mean_label = store.manifest["summary"]["splits"]["train"]["tasks"][task.name]["rate"]
        needs_shift = workdir.fitted.training_only or not task.is_binary
        if needs_shift and mean_label:
            rows = np.flatnonzero(find_counted_rows(store, training)[:, i] & (weights[training] > 0))
            sample = np.sort(np.random.default_rng(0).choice(rows, min(len(rows), _SAMPLE_ROWS), replace=False))
            logits = np.asarray(scorer.compute_outputs(params, sample).logits[:, i], float)
            shifts[i] = _find_shift(task, logits, weights[sample], mean_label)
    if not shifts.any():
        return params
    return build_ranker(workdir).shift_logits(params, shifts)


def _find_shift(task: Task, logits: Values, weights: Values, mean_label: float) -> float:
    """Returns what to add to the logits for the scores to have that mean, or 0 if nothing within reason does it."""

    def compute_excess(shift: float) -> float:
        return float(np.average(task.link(logits + shift), weights=weights)) - mean_label

    is_reachable = compute_excess(-_LARGEST_SHIFT) < 0 < compute_excess(_LARGEST_SHIFT)
    return brentq(compute_excess, -_LARGEST_SHIFT, _LARGEST_SHIFT, xtol=1e-6) if is_reachable else 0.0
