"""Scores the rows of a log with a ranker."""

import functools
import math
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from flax.traverse_util import unflatten_dict
from jaxtyping import Array, Float, Int

from hetero_mmoe import plugins
from hetero_mmoe.batch import Batch, Timelines
from hetero_mmoe.cores import prefetched
from hetero_mmoe.data.batching.batches import Batcher, pad_rows
from hetero_mmoe.data.batching.plan import choose_length_classes
from hetero_mmoe.data.batching.stream_batches import ChunkShape
from hetero_mmoe.data.store import Log
from hetero_mmoe.devices.placement import Placement
from hetero_mmoe.devices.sharded_tables import fetch
from hetero_mmoe.model.encoders.base import EncoderState
from hetero_mmoe.model.ranker import Output, Ranker
from hetero_mmoe.scoring.parallel_forward import ParallelForward, Programs, collect_in_order
from hetero_mmoe.scoring.state_scan import EventRanges, StateScan
from hetero_mmoe.scoring.task_metrics import Scores
from hetero_mmoe.storage.saved_model import Params
from hetero_mmoe.storage.workdir import Workdir
from hetero_mmoe.tasks import compute_scores

_ROWS_IN_A_PART = 2**17  # whose outputs are in memory together
_ROWS_IN_A_BATCH = 1024
_EVENTS_IN_A_BATCH = 2**17
_CHUNK_SHAPE = ChunkShape(streams=128, events=64, histories=8)


def build_ranker(workdir: Workdir) -> Ranker:
    return Ranker(workdir.fitted.fields, workdir.tasks, workdir.config.model)


def open_scorer(
    workdir: Workdir, log: Log, rows: Int[np.ndarray, " rows"] | None = None, programs: Programs | None = None
) -> "Scorer":
    """Returns a scorer of all the log's rows, or of those `rows` alone."""
    log = plugins.add_columns(workdir, log, rows)
    return build_scorer(workdir, log, Batcher(log, workdir.fitted, workdir.config), programs)


def build_scorer(workdir: Workdir, log: Log, batcher: Batcher, programs: Programs | None = None) -> "Scorer":
    """Returns the scorer of a log that has all its columns."""
    scorer_class = StatefulScorer if batcher.keeps_state else Scorer
    return scorer_class(workdir, log, batcher, programs)


class Scorer:
    """Applies the workdir's architecture to `log`, with whatever parameters it is given.

    Each row gets a timeline of its latest events. Rows are put in length classes, and each of those compiles once.
    `programs` are those of another scorer of the same model.
    """

    def __init__(self, workdir: Workdir, log: Log, batcher: Batcher, programs: Programs | None = None) -> None:
        self.log = log
        self.batcher = batcher
        self.programs = {} if programs is None else programs
        self._model = build_ranker(workdir)
        self._config = workdir.config.train
        self.placement = Placement(self._config, self._model)

    def score(self, params: Params, rows: slice) -> Scores:
        return compute_scores(self._model.tasks, self.compute_logits(params, rows))

    def compute_logits(self, params: Params, rows: slice) -> Float[np.ndarray, "rows tasks"]:
        return np.concatenate([output.logits for output in self.iterate_outputs(params, rows)])

    def iterate_outputs(self, params: Params, rows: slice) -> Iterator[Output]:
        """Yields the logits and the gates of consecutive parts of the rows, on the host of every process."""
        params = self._put_on_devices(params)
        for start in range(rows.start, rows.stop, _ROWS_IN_A_PART):
            stop = min(start + _ROWS_IN_A_PART, rows.stop)
            yield self._score(params, np.arange(start, stop))

    def compute_outputs(self, params: Params, rows: Int[np.ndarray, " rows"]) -> Output:
        """Returns the logits and the gates of some rows, which are in ascending order."""
        return self._score(self._put_on_devices(params), rows)

    def _put_on_devices(self, params: Params) -> Params:
        return jax.device_put(params, self.placement.shardings(params))

    def _score(self, params: Params, rows: Int[np.ndarray, " rows"]) -> Output:
        def load(planned: tuple[np.ndarray, int]) -> tuple[np.ndarray, Batch]:
            batch_rows, length = planned
            return batch_rows, self.batcher.gather_batch(self.placement.select_local(batch_rows), length)

        def predict(params: Params, batch: Batch, _: None) -> tuple[Output, None]:
            return self._predict(params, batch), None

        forward = ParallelForward(predict, self.placement, self.programs)
        parts = []
        for batch_rows, batch in prefetched(load, self._plan_batches(rows)):
            output, _ = forward(params, batch)
            parts.append((batch_rows, output))
        return collect_in_order(parts)

    def _plan_batches(self, rows: Int[np.ndarray, " rows"]) -> Iterator[tuple[Int[np.ndarray, "devices micro B"], int]]:
        """Yields each batch's rows, and the length of its timelines."""
        length_class_of_row = np.searchsorted(self._length_classes[:-1], self.log.history_lengths(rows))
        for length_class, length in enumerate(self._length_classes):
            most_rows = min(len(self.log), _ROWS_IN_A_BATCH, _EVENTS_IN_A_BATCH // (length + 1) + 1)
            layout = self.placement.layout(most_rows, length)
            size = math.prod(layout)
            chosen_rows = rows[length_class_of_row == length_class]
            for start in range(0, len(chosen_rows), size):
                yield pad_rows(chosen_rows[start : start + size], layout), length

    @functools.cached_property
    def _length_classes(self) -> tuple[int, ...]:
        stride = len(self.log) // _ROWS_IN_A_PART + 1
        sampled_lengths = self.log.history_lengths(slice(0, None, stride))
        return choose_length_classes(sampled_lengths, self.batcher.length, self._config.length_classes)

    def _predict(self, params: Params, batch: Batch, states: EncoderState = None) -> Output:
        model = self._bind(params)
        encoded = model.encode(batch, self._embed(params, batch), states)
        return model.predict(encoded)._replace(attention=None)

    def _embed(self, params: Params, batch: Batch) -> Any:
        """Embeds a batch. The model cannot read a sharded table, so those rows are fetched from their devices first."""
        sharded_tables = self._model.get_table_paths() if self.placement.shards_tables else {}
        table_rows = {}
        for field, path in sharded_tables.items():
            if path in params:
                indices = self._model.find_table_rows([field], batch)
                table_rows[field] = {side: fetch(params[path], row_numbers[0]) for side, row_numbers in indices.items()}
        return self._bind(params).embed(batch, table_rows)

    def _bind(self, params: Params) -> Any:
        return self._model.bind({"params": unflatten_dict(params, sep="/")})


class StatefulScorer(Scorer):
    """For an encoder that keeps a state: scores each row from its user's whole history, as serving does.

    `StateScan` runs the loop over the events. It calls back the methods of `StateReader`, which this class implements.
    """

    def _score(self, params: Params, rows: Int[np.ndarray, " rows"]) -> Output:
        start = self.log.impressions["start"][rows]
        end = self.log.impressions["end"][rows]
        shape = _CHUNK_SHAPE._replace(streams=min(_CHUNK_SHAPE.streams, len(self.log)))
        return StateScan(self, self.placement, self.programs).run(params, rows, start, end, shape)

    def gather_batch(self, ranges: EventRanges) -> Batch:
        return self.batcher.gather_on_timelines(ranges.start, ranges.end, ranges.length, ranges.rows, ranges.timeline)

    def make_initial_states(self, params: Params, timelines: Timelines) -> EncoderState:
        return self._bind(params).initial_state(timelines)

    def update_states(
        self,
        params: Params,
        batch: Batch,
        timeline: Int[Array, " cuts"],
        cutoff: Int[Array, " cuts"],
        earlier: EncoderState,
    ) -> EncoderState:
        events = self._embed(params, batch).events
        return self._bind(params).update_state(batch.timelines, timeline, cutoff, earlier, events)

    def read_states(self, params: Params, batch: Batch, states: EncoderState) -> Output:
        return self._predict(params, batch, states)
