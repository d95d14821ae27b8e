"""Corrects a ranker's logits outside the training steps: their level on training rows, their spread on validation rows.

The corrections go into the last layers' weights, so a saved model needs nothing besides its parameters.
"""

import numpy as np
from jaxtyping import Float
from scipy.optimize import brentq, minimize_scalar

from hetero_mmoe.metrics import Values
from hetero_mmoe.scoring.scorer import Scorer, build_ranker
from hetero_mmoe.scoring.task_metrics import find_counted_rows
from hetero_mmoe.storage.saved_model import Params
from hetero_mmoe.storage.workdir import Workdir
from hetero_mmoe.tasks import Task

_SAMPLE_ROWS = 2**15
_MOST_FITTED_ROWS = 2**18
_LARGEST_SHIFT = 5.0  # of the level. A model that needs more is broken, which should show
_ANY_SHIFT = 100.0
_SMALLEST_SCALE = 0.5  # a model that needs less has overfitted too far to be worth keeping
_LEAST_EVIDENCE = 4.5  # in nats of log-likelihood: a scale that is three standard errors from 1


def match_training_means(params: Params, workdir: Workdir, scorer: Scorer) -> Params:
    """Shifts a task's logits so that its mean score is its mean training label, where the loss does not see to that.

    Dropout and clipped gradients pull an amount's exponential link below the mean, by about a tenth on heavy tails. And
    scores go without the offsets of `training_only` features. The training rows set the level, since the mean of a few
    validation rows is too noisy for that.
    """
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
            shifts[i] = _find_shift(task, logits, weights[sample], mean_label, _LARGEST_SHIFT)
    if not shifts.any():
        return params
    return build_ranker(workdir).shift_logits(params, shifts)


def scale_temperature(params: Params, workdir: Workdir, logits: Float[np.ndarray, "rows tasks"]) -> Params | None:
    """Returns the parameters with the overconfident tasks' logits scaled down, or None if there is nothing to scale.

    `logits` are those of the validation rows. Late in training, a model often still learns to rank while it grows too
    sure of itself. Its log-loss then turns early, and without this a worse ranker would be kept.
    """
    config = workdir.config
    mixture = config.model.find_kind("mixture", config.model.mixture).cls
    if not (config.train.temperature_scaling and mixture.ends_in_towers):
        return None
    store = workdir.store
    rows = store.rows("valid")
    labels = store.impressions["labels"][rows]
    weights = store.impressions["weight"][rows]
    is_counted = find_counted_rows(store, rows) & (weights > 0)[:, None]
    scales = np.ones(len(workdir.tasks))
    shifts = np.zeros(len(workdir.tasks))
    for i, task in enumerate(workdir.tasks):
        if task.is_binary:
            counted = is_counted[:, i]
            scales[i], shifts[i] = fit_temperature(task, logits[counted, i], labels[counted, i], weights[counted])
    if (scales == 1).all():
        return None
    ranker = build_ranker(workdir)
    return ranker.shift_logits(ranker.scale_logits(params, scales), shifts)


def fit_temperature(task: Task, logits: Values, labels: Values, weights: Values) -> tuple[float, float]:
    """Returns the scale and the shift of a binary task's logits. They are 1 and 0 unless it is clearly overconfident.

    The scale is the slope of a logistic regression, whose free intercept absorbs a rate that is unusual in these rows.
    The shift keeps the mean score as it was, so that such a rate does not get into the model.
    """
    sample = slice(None, None, len(labels) // _MOST_FITTED_ROWS + 1)
    logits = np.asarray(logits[sample], float)
    labels = np.asarray(labels[sample], float)
    weights = np.asarray(weights[sample], float)
    if labels.all() or not labels.any():
        return 1.0, 0.0
    rate = float(np.average(labels, weights=weights))

    def compute_log_loss(scale: float) -> float:
        fitted = scale * logits + _find_shift(task, scale * logits, weights, rate)
        return float(np.average(np.logaddexp(0, fitted) - labels * fitted, weights=weights))

    best = minimize_scalar(compute_log_loss, bounds=(_SMALLEST_SCALE, 1), options={"xatol": 1e-3})
    effective_rows = weights.sum() ** 2 / (weights**2).sum()
    if effective_rows * (compute_log_loss(1) - best.fun) < _LEAST_EVIDENCE:
        return 1.0, 0.0
    mean_score = float(np.average(task.link(logits), weights=weights))
    return float(best.x), _find_shift(task, best.x * logits, weights, mean_score)


def _find_shift(task: Task, logits: Values, weights: Values, mean: float, limit: float = _ANY_SHIFT) -> float:
    """Returns what to add to the logits for the scores to have that mean, or 0 if nothing within `limit` does it."""

    def compute_excess(shift: float) -> float:
        return float(np.average(task.link(logits + shift), weights=weights)) - mean

    is_reachable = compute_excess(-limit) < 0 < compute_excess(limit)
    return brentq(compute_excess, -limit, limit, xtol=1e-6) if is_reachable else 0.0
