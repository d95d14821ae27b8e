"""How much a ranker leans on each input: the mean size of its effect, over a sample of the test rows."""

from typing import Any

import numpy as np
from jaxtyping import Float

from hetero_mmoe.activity import doing
from hetero_mmoe.data.store import Store
from hetero_mmoe.scoring.effects import Replacer, list_inputs, sample_rows
from hetero_mmoe.scoring.parallel_forward import Programs
from hetero_mmoe.storage.saved_model import Params
from hetero_mmoe.storage.workdir import Workdir

LEADING_INPUTS = 20
_SMALLEST_BUDGET = 2**11  # the rows that one round scores
_LARGEST_BUDGET = 2**16
_FEWEST_SAMPLES = 16  # of one input, in one round
_MOST_SAMPLES = 1024


@doing("Measuring the importance of each field")
def measure_importance(workdir: Workdir, params: Params, store: Store, programs: Programs) -> dict[str, Any]:
    """Returns, by task and input, how far the logit moves on average when the input takes a training row's value.

    A sample is a test row with one random background row. For a mean over rows, that is far more exact than fewer
    rows with many each. Together the samples take about half as long as scoring the evaluated rows does. With
    hundreds of inputs that leaves few for each, so a second round spends half of them on the leading inputs.
    """
    replacer = Replacer(workdir, params, store, store, programs)
    evaluated_rows = len(store) - store.rows("train").stop
    budget = int(np.clip(evaluated_rows // 4, _SMALLEST_BUDGET, _LARGEST_BUDGET))
    rng = np.random.default_rng(0)
    inputs = list_inputs(workdir)
    sums = np.zeros((len(inputs), len(workdir.tasks)))
    sums_of_squares = np.zeros_like(sums)
    samples = np.zeros(len(inputs), int)

    def take_samples(chosen: list[int]) -> None:
        affordable = int(np.clip(budget // (len(chosen) + 1), _FEWEST_SAMPLES, _MOST_SAMPLES))
        rows = sample_rows(store.rows("test"), affordable, rng)
        background = {
            inputs[i]: rng.permutation(replacer.choose_background(inputs[i], len(rows)))[:, None] for i in chosen
        }
        sizes = np.abs(replacer.measure(rows, background).effects)
        sums[chosen] += sizes.sum(axis=0)
        sums_of_squares[chosen] += np.square(sizes).sum(axis=0)
        samples[chosen] += len(rows)

    take_samples(list(range(len(inputs))))
    take_samples(find_leading_inputs(sums))

    means = sums / samples[:, None]
    variances = np.maximum(sums_of_squares / samples[:, None] - means**2, 0)
    errors = np.sqrt(variances / np.maximum(samples[:, None] - 1, 1))
    by_task = {}
    errors_by_task = {}
    for column, task in enumerate(workdir.tasks):
        order = np.argsort(-means[:, column], stable=True)
        by_task[task.name] = {inputs[i]: float(means[i, column]) for i in order}
        errors_by_task[task.name] = {inputs[i]: float(errors[i, column]) for i in order}
    return {
        "tasks": by_task,
        "standard_errors": errors_by_task,
        "samples": dict(zip(inputs, samples.tolist(), strict=True)),
    }


def find_leading_inputs(importances: Float[np.ndarray, "inputs tasks"]) -> list[int]:
    """Returns the inputs with the largest shares of some task's total. Shares, since tasks' logits differ in scale."""
    totals = importances.sum(axis=0, keepdims=True)
    shares = importances / np.where(totals > 0, totals, 1)
    return np.argsort(-shares.max(axis=1), stable=True)[:LEADING_INPUTS].tolist()
