"""Runs a model over the rows of a log, on all devices, and judges its scores."""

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
from hetero_mmoe.training.lookup import buckets_of, fetch
from hetero_mmoe.training.placement import AXIS, Placement
from hetero_mmoe.training.step import Params
from hetero_mmoe.workdir import Workdir

Scores = Float[np.ndarray, "rows tasks"]
_ROWS_AT_A_TIME = 1024


def ranker(workdir: Workdir) -> Ranker:
    return Ranker(workdir.fitted.fields, workdir.store.description.tasks, workdir.config.model)


class Scorer:
    """The workdir's architecture and featurisation, applied to `log`. With `explain`, outputs have gates and attention."""

    def __init__(self, workdir: Workdir, log: Log, explain: bool = False) -> None:
        self._model, self._explain = ranker(workdir), explain
        self.batcher = Batcher(log, workdir.fitted, workdir.config)
        self.placement = Placement(workdir.config.train, self._model)
        self._shape = self.placement.layout(min(len(log), _ROWS_AT_A_TIME), self.batcher.length)
        self._spread: Any = None

    def outputs(self, params: Params, rows: slice) -> Iterator[Output]:
        """Consecutive parts of the result, on the host of every process."""
        placement, size = self.placement, int(np.prod(self._shape))
        params = jax.device_put(params, placement.shardings(params))

        def load(start: int) -> tuple[int, Batch]:
            chosen = np.arange(start, min(start + size, rows.stop))
            return len(chosen), placement.put(self.batcher.batch(placement.own(padded(chosen, self._shape))))

        for count, batch in prefetched(load, range(rows.start, rows.stop, size)):
            self._spread = self._spread or placement.forward(self._forward, params, batch)
            parts = jax.device_get(self._spread(params, batch))
            yield jax.tree.map(lambda x, count=count: x.reshape(size, *x.shape[3:])[:count], parts)

    def _forward(self, params: Params, micro_batches: Batch) -> Output:
        model, variables = self._model, {"params": unflatten_dict(params, sep="/")}
        sharded = model.large_tables() if self.placement.shards_tables else {}

        def forward(batch: Batch) -> Any:
            gathered = {
                name: {
                    side: fetch(params[path], at)
                    for side, at in buckets_of(name, batch, model.config.embedding).items()
                }
                for name, path in sharded.items()
            }
            return model.apply(variables, batch, explain=self._explain, gathered=gathered)

        return jax.lax.all_gather(jax.lax.map(forward, micro_batches), AXIS)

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
