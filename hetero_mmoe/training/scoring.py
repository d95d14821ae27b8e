"""Runs a model over the rows of a log, on all local devices, and judges its scores."""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from flax.traverse_util import unflatten_dict
from jaxtyping import Bool, Float
from scipy.special import expit

from hetero_mmoe import metrics
from hetero_mmoe.batch import Batch
from hetero_mmoe.data.batches import Batcher, padded, prefetched
from hetero_mmoe.data.labels import defined
from hetero_mmoe.data.store import Log
from hetero_mmoe.model.ranker import Output, Ranker
from hetero_mmoe.training import devices
from hetero_mmoe.training.step import Params
from hetero_mmoe.workdir import Workdir

Scores = Float[np.ndarray, "rows tasks"]
_ROWS_AT_A_TIME = 1024


def ranker(workdir: Workdir) -> Ranker:
    return Ranker(workdir.fitted.fields, workdir.store.description.tasks, workdir.config.model)


class Scorer:
    """The workdir's architecture and featurisation, applied to `log`. It compiles once."""

    def __init__(self, workdir: Workdir, log: Log) -> None:
        model, config = ranker(workdir), workdir.config
        self.batcher = Batcher(log, workdir.fitted, config)
        self._shape = devices.layout(
            min(len(log), _ROWS_AT_A_TIME), self.batcher.length, config.train.micro_batch_tokens
        )

        def forward(params: Params, batch: Batch) -> Any:
            variables = {"params": unflatten_dict(params, sep="/")}
            return jax.lax.map(lambda micro_batch: model.apply(variables, micro_batch, explain=True), batch)

        self._forward = jax.pmap(forward, in_axes=(None, 0), axis_name=devices.AXIS)

    def outputs(self, params: Params, rows: slice) -> Iterator[Output]:
        """Consecutive parts of the result, on the host."""
        params, size = devices.replicated(params), int(np.prod(self._shape))

        def load(start: int) -> tuple[int, Batch]:
            chosen = np.arange(start, min(start + size, rows.stop))
            return len(chosen), self.batcher.batch(padded(chosen, self._shape))

        for count, batch in prefetched(load, range(rows.start, rows.stop, size)):
            parts = jax.device_get(self._forward(params, batch))
            yield jax.tree.map(lambda x, count=count: x.reshape(size, *x.shape[3:])[:count], parts)

    def scores(self, params: Params, rows: slice) -> Scores:
        return np.concatenate([probabilities(output) for output in self.outputs(params, rows)])


def probabilities(output: Output) -> Scores:
    return expit(np.asarray(output.logits, np.float64))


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
