"""Runs a model over the rows of a log, on all devices."""

import functools
import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import unflatten_dict
from jaxtyping import Array, Float, Int

from hetero_mmoe import plugins
from hetero_mmoe.batch import Batch
from hetero_mmoe.cores import prefetched
from hetero_mmoe.data.batching.batches import PADDING, Batcher, padded
from hetero_mmoe.data.batching.plan import length_classes
from hetero_mmoe.data.batching.stream_batches import Pieces, stream_pieces
from hetero_mmoe.data.store import Log
from hetero_mmoe.devices.packed_inputs import scan
from hetero_mmoe.devices.placement import AXIS, Placement
from hetero_mmoe.devices.sharded_tables import fetch
from hetero_mmoe.model.encoders.streaming import Memory
from hetero_mmoe.model.fields import Rows
from hetero_mmoe.model.ranker import Output, Ranker
from hetero_mmoe.scoring.task_metrics import Scores
from hetero_mmoe.storage.saved_model import Params
from hetero_mmoe.storage.workdir import Workdir
from hetero_mmoe.tasks import scores_of

_ROWS_IN_A_PART, _ROWS_AT_A_TIME, _EVENTS_AT_A_TIME = 2**17, 1024, 2**17
_LONG_HISTORY = 4096
_PIECES = {False: (128, 64, 8), True: (1, 1024, 64)}  # timelines, events and rows, by whether the history is long


def ranker(workdir: Workdir) -> Ranker:
    return Ranker(workdir.fitted.fields, workdir.tasks, workdir.config.model)


def scorer(workdir: Workdir, log: Log, rows: Int[np.ndarray, " rows"] | None = None) -> "Scorer":
    """Returns a scorer of all the log's rows, or of those `rows` alone."""
    log = plugins.add_columns(workdir, log, rows)
    return build_scorer(workdir, log, Batcher(log, workdir.fitted, workdir.config))


def build_scorer(workdir: Workdir, log: Log, batcher: Batcher) -> "Scorer":
    """Returns the scorer of a log that has all its columns."""
    return (StreamScorer if batcher.streams else Scorer)(workdir, log, batcher)


class Scorer:
    """The workdir's architecture and featurisation, applied to `log`. It compiles once for each class of lengths."""

    def __init__(self, workdir: Workdir, log: Log, batcher: Batcher) -> None:
        self._model, self._config, self.log, self.batcher = ranker(workdir), workdir.config.train, log, batcher
        self.placement = Placement(self._config, self._model)
        self._compiled: dict[Any, Any] = {}

    def scores(self, params: Params, rows: slice) -> Scores:
        return scores_of(self._model.tasks, self.logits(params, rows))

    def logits(self, params: Params, rows: slice) -> Float[np.ndarray, "rows tasks"]:
        return np.concatenate([output.logits for output in self.outputs(params, rows)])

    def outputs(self, params: Params, rows: slice) -> Iterator[Output]:
        """Consecutive parts of the logits and the gates, on the host of every process."""
        params = jax.device_put(params, self.placement.shardings(params))
        for start in range(rows.start, rows.stop, _ROWS_IN_A_PART):
            yield self.at(params, np.arange(start, min(start + _ROWS_IN_A_PART, rows.stop)))

    def at(self, params: Params, rows: Int[np.ndarray, " rows"]) -> Output:
        """The logits and the gates of some rows, which are in ascending order."""
        done = list(self._batches(jax.device_put(params, self.placement.shardings(params)), rows))
        places, output = jax.tree.map(lambda *parts: np.concatenate(parts), *done)
        order = places.argsort()
        return jax.tree.map(lambda x: x[order], output)

    def attention(
        self, params: Params, row: int
    ) -> tuple[Int[np.ndarray, " events"], Float[np.ndarray, "H events"]] | None:
        """The events that one row attends to and their weights, or None if the encoder gives none."""
        length = int(self.log.history_lengths(slice(row, row + 1))[0])
        length = min(length, self._longest_explained)
        explain = jax.jit(functools.partial(self._model.apply, explain=True))
        output = explain({"params": unflatten_dict(params, sep="/")}, self.batcher.batch(np.array([row]), length))
        if output.attention is None:
            return None
        weights = np.asarray(output.attention[0], float)[:, -length:]
        return self.batcher.event_rows(np.array(row), weights.shape[1]), weights

    @property
    def _longest_explained(self) -> int:
        return self.batcher.length

    @functools.cached_property
    def _classes(self) -> tuple[int, ...]:
        some = self.log.history_lengths(slice(0, None, len(self.log) // _ROWS_IN_A_PART + 1))
        return length_classes(some, self.batcher.length, self._config.length_classes)

    def _batches(self, params: Params, rows: Int[np.ndarray, " rows"]) -> Iterator[tuple[np.ndarray, Output]]:
        """Yields rows, in any order, and their outputs."""
        placement, class_of = self.placement, np.searchsorted(self._classes[:-1], self.log.history_lengths(rows))
        jobs = []
        for i, length in enumerate(self._classes):
            most = min(len(self.log), _ROWS_AT_A_TIME, _EVENTS_AT_A_TIME // (length + 1) + 1)
            own, size = rows[class_of == i], math.prod(shape := placement.layout(most, length))
            jobs += [(padded(own[at : at + size], shape), length) for at in range(0, len(own), size)]
        batches = prefetched(lambda job: self.batcher.batch(placement.own(job[0]), job[1]), jobs)
        for (chosen, length), batch in zip(jobs, batches, strict=True):
            yield _real(chosen, self._run(length, params, batch))

    def _run(self, shape: Any, params: Params, inputs: Any) -> Any:
        """Returns `_forward` of every micro-batch of `inputs`. It compiles when it first meets a `shape`."""

        def forward(params: Params, micro_batches: Any) -> Any:
            return jax.lax.all_gather(
                scan(lambda _, own: (None, self._forward(params, own)), None, micro_batches)[1], AXIS
            )

        packed = self.placement.put(inputs)
        if shape not in self._compiled:
            self._compiled[shape] = self.placement.forward(forward, params, packed)
        return jax.device_get(self._compiled[shape](params, packed))

    def _forward(self, params: Params, batch: Any) -> Any:
        model = self._bound(params)
        embedded = model.embed(batch, self._sharded_rows(params, batch))
        return model.predict(model.encode(batch, embedded))._replace(attention=None)

    def _bound(self, params: Params) -> Any:
        return self._model.bind({"params": unflatten_dict(params, sep="/")})

    def _sharded_rows(self, params: Params, batch: Batch) -> Rows:
        sharded = self._model.large_tables() if self.placement.shards_tables else {}
        return {
            name: {side: fetch(params[path], at[0]) for side, at in self._model.look_ups([name], batch).items()}
            for name, path in sharded.items()
            if path in params
        }


class StreamScorer(Scorer):
    """Scores rows from their users' whole histories, as a kept state would. Each is encoded once for a part."""

    _longest_explained = _EVENTS_AT_A_TIME

    def _batches(self, params: Params, rows: Int[np.ndarray, " rows"]) -> Iterator[tuple[np.ndarray, Output]]:
        is_long = self.log.history_lengths(rows) > _LONG_HISTORY
        for long in np.unique(is_long).tolist():
            count, length, capacity = _PIECES[long]
            shape = self.placement.layout(min(count, len(self.log)), length)
            plan = stream_pieces(self.log, rows[is_long == long], math.prod(shape), length, capacity)
            steps = [Pieces(*(x[i].reshape(*shape, *x.shape[2:]) for x in plan)) for i in range(len(plan.begin))]
            memory = None
            for pieces, inputs in zip(steps, prefetched(functools.partial(self._load, length), steps), strict=True):
                memory = self._unset(inputs[0]) if memory is None else jax.tree.map(self.placement.own, memory)
                output, memory = self._run(long, params, (*inputs, memory))
                yield _real(pieces.rows.reshape(*shape[:2], -1), output)

    def _load(self, length: int, pieces: Pieces) -> tuple[Batch, np.ndarray, np.ndarray]:
        begin, fresh, advance, rows = map(self.placement.own, pieces)
        timeline = np.broadcast_to(np.arange(rows.shape[2])[:, None], rows.shape).reshape(*rows.shape[:2], -1)
        end = np.minimum(begin + length, len(self.log.events["time"]))
        return self.batcher.shared(begin, end, length, rows.reshape(timeline.shape), timeline), fresh, advance

    def _unset(self, batch: Batch) -> Memory:
        shapes = jax.eval_shape(jax.vmap(jax.vmap(self._model.blank_memory)), batch.timelines)
        return jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes)

    def _forward(self, params: Params, inputs: Any) -> tuple[Output, Memory]:
        batch, fresh, advance, memory = inputs
        model, impressions, count = self._bound(params), batch.impressions, len(fresh)
        embedded = model.embed(batch, self._sharded_rows(params, batch))

        def reset(blank: Array, kept: Array) -> Array:
            return jnp.where(fresh.reshape(-1, *(1,) * (kept.ndim - 1)), blank, kept)

        earlier = jax.tree.map(reset, self._model.blank_memory(batch.timelines), memory)
        cuts = (
            jnp.concatenate([jnp.arange(count), impressions.timeline]),
            jnp.concatenate([advance, impressions.cutoff]),
        )
        memories = model.remember(batch.timelines, *cuts, earlier, embedded.events)
        memory, own = (jax.tree.map(lambda x, at=at: x[at], memories) for at in (slice(count), slice(count, None)))
        return model.predict(model.encode(batch, embedded, own))._replace(attention=None), memory


def _real(rows: Int[np.ndarray, "devices micro B"], output: Output) -> tuple[np.ndarray, Output]:
    return jax.tree.map(lambda x: x[rows != PADDING], (rows, output))
