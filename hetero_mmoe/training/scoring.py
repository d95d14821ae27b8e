"""Runs a model over the rows of a log, on all devices, and judges its scores."""

import functools
import math
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from flax.traverse_util import unflatten_dict
from jaxtyping import Bool, Float, Int
from scipy.special import expit

from hetero_mmoe import metrics
from hetero_mmoe.batch import Batch
from hetero_mmoe.data.batches import PADDING, Batcher, padded, prefetched
from hetero_mmoe.data.labels import defined
from hetero_mmoe.data.plan import length_classes
from hetero_mmoe.data.store import Log
from hetero_mmoe.model.ranker import Output, Ranker
from hetero_mmoe.training.lookup import buckets_of, fetch
from hetero_mmoe.training.placement import AXIS, Placement
from hetero_mmoe.training.step import Params
from hetero_mmoe.workdir import Workdir

Scores = Float[np.ndarray, "rows tasks"]
_ROWS_IN_A_PART, _ROWS_AT_A_TIME, _EVENTS_AT_A_TIME = 2**17, 1024, 2**17


def ranker(workdir: Workdir) -> Ranker:
    return Ranker(workdir.fitted.fields, workdir.store.description.tasks, workdir.config.model)


class Scorer:
    """The workdir's architecture and featurisation, applied to `log`. It compiles once for each class of lengths."""

    def __init__(self, workdir: Workdir, log: Log) -> None:
        self._model, self._log = ranker(workdir), log
        self.batcher = Batcher(log, workdir.fitted, workdir.config)
        self.placement = Placement(workdir.config.train, self._model)
        some = log.history_lengths(slice(0, None, len(log) // _ROWS_IN_A_PART + 1))
        self._classes = length_classes(some, self.batcher.length, workdir.config.train.length_classes)
        self._compiled: dict[int, Any] = {}

    def outputs(self, params: Params, rows: slice) -> Iterator[Output]:
        """Consecutive parts of the logits and the gates, on the host of every process."""
        params = jax.device_put(params, self.placement.shardings(params))
        for start in range(rows.start, rows.stop, _ROWS_IN_A_PART):
            places, outputs = zip(
                *self._batches(params, np.arange(start, min(start + _ROWS_IN_A_PART, rows.stop))), strict=True
            )
            at = np.concatenate([place.ravel() for place in places])
            order = np.argsort(at)[(at == PADDING).sum() :]
            yield jax.tree.map(
                lambda *parts, order=order: np.concatenate([x.reshape(-1, *x.shape[3:]) for x in parts])[order],
                *outputs,
            )

    def _batches(self, params: Params, rows: Int[np.ndarray, " rows"]) -> Iterator[tuple[np.ndarray, Output]]:
        """Yields rows, in any order and with padding, and their outputs."""
        placement, class_of = self.placement, np.searchsorted(self._classes[:-1], self._log.history_lengths(rows))
        jobs = []
        for i, length in enumerate(self._classes):
            shape = placement.layout(
                min(len(self._log), _ROWS_AT_A_TIME, _EVENTS_AT_A_TIME // (length + 1) + 1), length
            )
            own, size = rows[class_of == i], math.prod(shape)
            jobs += [(padded(own[at : at + size], shape), length) for at in range(0, len(own), size)]
        batches = prefetched(lambda job: placement.put(self.batcher.batch(placement.own(job[0]), job[1])), jobs)
        for (chosen, length), batch in zip(jobs, batches, strict=True):
            if length not in self._compiled:
                self._compiled[length] = placement.forward(self._forward, params, batch)
            yield chosen, jax.device_get(self._compiled[length](params, batch))

    def attention(self, params: Params, row: int) -> tuple[Int[np.ndarray, " events"], Float[np.ndarray, "H events"]]:
        """The events that one row's candidate reads, and their weights. `params` are on the host."""
        events, batch = self.batcher.event_rows(np.array(row), self.batcher.length), self.batcher.batch(np.array([row]))
        explain = jax.jit(functools.partial(self._model.apply, explain=True))
        weights = explain({"params": unflatten_dict(params, sep="/")}, batch).attention[0]
        return events[events > 0], np.asarray(weights, float)[:, events > 0]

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
            output: Any = model.apply(variables, batch, explain=True, gathered=gathered)
            return output._replace(attention=None)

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
