"""Scales the scores of the tasks that are numbers, so that they add up to the training labels.

Dropout and clipped gradients both pull an exponential link below the mean, by about a tenth on heavy tails.
The training rows set the scale, since the mean of a few validation rows is too noisy for that.
"""

import numpy as np

from hetero_mmoe.inference.scoring import Scorer
from hetero_mmoe.inference.task_metrics import counted_rows
from hetero_mmoe.saved_model import Params
from hetero_mmoe.tasks import NumberTask
from hetero_mmoe.workdir import Workdir

_ROWS = 2**15


def calibrated(params: Params, workdir: Workdir, scorer: Scorer) -> Params:
    """The parameters, with the last bias of each number's tower moved."""
    store, shifted = workdir.store, {}
    for i, task in enumerate(workdir.tasks):
        if isinstance(task, NumberTask):
            training, weights = store.rows("train"), store.impressions["weight"]
            rows = np.flatnonzero(counted_rows(store, training)[:, i] & (weights[training] > 0))
            rows = np.sort(np.random.default_rng(0).choice(rows, min(len(rows), _ROWS), replace=False))
            if len(rows) and store.outcomes(rows)[:, i].any():
                scores = task.link(np.asarray(scorer.at(params, rows).logits[:, i], float))
                shift = np.log(task.mean / np.average(scores, weights=weights[rows]))
                shifted[f"mixture/logit_{i}/bias"] = params[f"mixture/logit_{i}/bias"] + np.float32(shift)
    return params | shifted
