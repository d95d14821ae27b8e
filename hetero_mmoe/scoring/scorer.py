"""Scores the rows of a log with a ranker."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from flax.traverse_util import unflatten_dict
from jaxtyping import Float, Int

from hetero_mmoe import plugins
from hetero_mmoe.batch import Batch, Timelines
from hetero_mmoe.config import UNLIMITED
from hetero_mmoe.cores import prefetched
from hetero_mmoe.data.batching.batches import PADDING, Batcher, pad_rows
from hetero_mmoe.data.batching.log_counts import LogCounts
from hetero_mmoe.data.batching.plan import choose_length_classes
from hetero_mmoe.data.batching.requests import Requests
from hetero_mmoe.data.batching.segments import count_tokens, cut_segments
from hetero_mmoe.data.store import Log
from hetero_mmoe.devices.placement import Placement
from hetero_mmoe.devices.sharded_tables import fetch
from hetero_mmoe.model.encoders.base import EncoderState
from hetero_mmoe.model.encoders.inputs import Cuts
from hetero_mmoe.model.ranker import Output, Ranker
from hetero_mmoe.scoring.parallel_forward import ParallelForward, Programs, collect_in_order
from hetero_mmoe.scoring.state_scan import SHAPE_FOR_LONG_HISTORIES, EventRanges, StateScan
from hetero_mmoe.scoring.task_metrics import Scores
from hetero_mmoe.storage.saved_model import Params
from hetero_mmoe.storage.workdir import Workdir
from hetero_mmoe.tasks import compute_scores

_ROWS_IN_A_PART = 2**17  # whose outputs are in memory together
_ROWS_IN_A_BATCH = 1024
_EVENTS_IN_A_BATCH = 2**17
_TIMELINES_IN_A_BATCH = 256  # where rows share them
_SHARED_EVENTS_IN_A_BATCH = 2**15
_PASS_SIZES = (64, 32, 16)  # in rows
_LONGEST_PASS = 8192  # in events


class _Planned(NamedTuple):
    rows: Int[np.ndarray, "devices micro B"]
    length: int  # of its timelines
    gather: Callable[[], Batch]  # this process's part of the batch


def build_ranker(workdir: Workdir) -> Ranker:
    return Ranker(workdir.fitted.fields, workdir.tasks, workdir.config.model)


def open_scorer(
    workdir: Workdir, log: Log, rows: Int[np.ndarray, " rows"] | None = None, programs: Programs | None = None
) -> "Scorer":
    """Returns a scorer of all the log's rows, or of those `rows` alone."""
    log = plugins.add_columns(workdir, log, rows)
    counts = LogCounts(log, workdir.fitted, workdir.config.data.max_ids, rows) if workdir.fitted.has_counts else None
    scorer = build_scorer(workdir, log, Batcher(log, workdir.fitted, workdir.config, counts=counts), programs)
    if rows is not None:
        scorer.expected_rows = len(rows)
    return scorer


def build_scorer(workdir: Workdir, log: Log, batcher: Batcher, programs: Programs | None = None) -> "Scorer":
    """Returns the scorer of a log that has all its columns."""
    scorer_class = StatefulScorer if batcher.keeps_state else Scorer
    return scorer_class(workdir, log, batcher, programs)


class Scorer:
    """Applies the workdir's architecture to `log`, with whatever parameters it is given.

    Each row gets a timeline of its latest events. Rows are put in length classes, and each of those compiles once.
    `programs` are those of another scorer of the same model.

    Attributes:
        expected_rows: How many rows it will score in all, by default the log's. The fewer, the fewer length classes
            repay their compilation. It counts only until the first are scored.
    """

    _cost_of_a_row = 0.4  # in rows of training

    def __init__(self, workdir: Workdir, log: Log, batcher: Batcher, programs: Programs | None = None) -> None:
        self.log = log
        self.batcher = batcher
        self.expected_rows = len(log)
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
        params = self.placement.share(params)
        for start in range(rows.start, rows.stop, _ROWS_IN_A_PART):
            stop = min(start + _ROWS_IN_A_PART, rows.stop)
            yield self._score(params, np.arange(start, stop))

    def compute_outputs(self, params: Params, rows: Int[np.ndarray, " rows"]) -> Output:
        """Returns the logits and the gates of some rows, which are in ascending order."""
        return self._score(self.placement.share(params), rows)

    def compile(self, params: Params, rows: slice) -> None:
        """Compiles what those rows will need, by scoring one batch of each shape."""
        first_rows = np.arange(rows.start, min(rows.start + _ROWS_IN_A_PART, rows.stop))
        by_shape = {(planned.length, planned.rows.shape): planned for planned in self._plan_batches(first_rows)}
        self._run_batches(self.placement.share(params), iter(by_shape.values()))

    def _score(self, params: Params, rows: Int[np.ndarray, " rows"]) -> Output:
        return collect_in_order(self._run_batches(params, self._plan_batches(rows)))

    def _run_batches(self, params: Params, plan: Iterator[_Planned]) -> list[tuple[np.ndarray, Output]]:
        """Returns each batch's rows and their outputs."""
        forward = ParallelForward(self._predict, self.placement, self.programs)
        parts = []
        for batch_rows, batch in prefetched(lambda planned: (planned.rows, planned.gather()), plan):
            output, _ = forward(params, batch)
            parts.append((batch_rows, output))
        return parts

    def _plan_batches(self, rows: Int[np.ndarray, " rows"]) -> Iterator[_Planned]:
        length_class_of_row = np.searchsorted(self._length_classes[:-1], self.log.history_lengths(rows))
        for length_class, length in enumerate(self._length_classes):
            most_rows = min(len(self.log), _ROWS_IN_A_BATCH, _EVENTS_IN_A_BATCH // (length + 1) + 1)
            layout = self.placement.layout(most_rows, length)
            size = math.prod(layout)
            chosen_rows = rows[length_class_of_row == length_class]
            for start in range(0, len(chosen_rows), size):
                batch_rows = pad_rows(chosen_rows[start : start + size], layout)
                local_rows = self.placement.select_local(batch_rows)
                gather = functools.partial(self.batcher.gather_batch, local_rows, length)
                yield _Planned(batch_rows, length, gather)

    @functools.cached_property
    def _length_classes(self) -> tuple[int, ...]:
        stride = len(self.log) // _ROWS_IN_A_PART + 1
        sampled_lengths = self.log.history_lengths(slice(0, None, stride))
        epochs = self._cost_of_a_row * max(self.expected_rows, 1) / len(sampled_lengths)
        return choose_length_classes(sampled_lengths, self._longest_timeline, self._config.length_classes, 1, epochs)

    @property
    def _longest_timeline(self) -> int:
        return self.batcher.length

    def _predict(self, params: Params, batch: Batch, _: None) -> tuple[Output, None]:
        """A forward pass that carries no state from batch to batch."""
        model = self._bind(params)
        encoded = model.encode(batch, self._embed(params, batch))
        return model.predict(encoded)._replace(attention=None), None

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

    A user's rows share one pass over that history. A very long one would not fit into a batch, so `StateScan` takes a
    state through it chunk by chunk. It calls back the methods of `StateReader`, which this class implements.
    """

    _cost_of_a_row = 0.1
    _rows_in_a_pass = 0  # the first rows to be scored decide it, so that later ones compile nothing new

    def _score(self, params: Params, rows: Int[np.ndarray, " rows"]) -> Output:
        is_long = self.log.history_lengths(rows) > _LONGEST_PASS
        parts = self._run_batches(params, self._plan_batches(rows))
        if is_long.any():
            long_rows = rows[is_long]
            start = self.log.impressions["start"][long_rows]
            end = self.log.impressions["end"][long_rows]
            scan = StateScan(self, self.placement, self.programs, _LONGEST_PASS)
            parts.append((long_rows, scan.run(params, long_rows, start, end, SHAPE_FOR_LONG_HISTORIES)))
        return collect_in_order(parts)

    def _plan_batches(self, rows: Int[np.ndarray, " rows"]) -> Iterator[_Planned]:
        """Leaves out the rows whose histories are too long for a batch."""
        rows = rows[self.log.history_lengths(rows) <= _LONGEST_PASS]
        if not len(rows):
            return
        by_user = rows[np.lexsort((self.log.impressions["end"][rows], self.log.impressions["user"][rows]))]
        cut = functools.partial(cut_segments, self.log, Requests(by_user, np.ones(len(rows), bool)), reach=UNLIMITED)
        if not self._rows_in_a_pass:
            self._rows_in_a_pass = min(_PASS_SIZES, key=lambda size: count_tokens(cut(size).lengths.sum(), size))
        segments = cut(self._rows_in_a_pass)
        length_class_of_segment = np.searchsorted(self._length_classes[:-1], segments.lengths)
        for length_class, length in enumerate(self._length_classes):
            chosen = np.flatnonzero(length_class_of_segment == length_class)
            if not len(chosen):
                continue
            most_timelines = min(len(self.log), _TIMELINES_IN_A_BATCH, _SHARED_EVENTS_IN_A_BATCH // length)
            batches, rows_in_a_micro_batch = segments.deal(chosen, self.placement.layout(most_timelines, length))
            for batch in batches:
                positions, timeline = segments.list_rows(batch, rows_in_a_micro_batch)
                batch_rows = np.where(positions == PADDING, PADDING, by_user[positions])
                start, end, local_rows, timeline = map(
                    self.placement.select_local, (*segments.find_events(batch), batch_rows, timeline)
                )
                gather = functools.partial(self.batcher.gather_on_timelines, start, end, length, local_rows, timeline)
                yield _Planned(batch_rows, length, gather)

    @property
    def _longest_timeline(self) -> int:
        lengths = self.log.history_lengths(slice(None))
        longest = int(lengths.max(initial=1, where=lengths <= _LONGEST_PASS))  # longer ones are in no batch
        return -(-longest // 16) * 16

    def gather_batch(self, ranges: EventRanges) -> Batch:
        return self.batcher.gather_on_timelines(ranges.start, ranges.end, ranges.length, ranges.rows, ranges.timeline)

    def make_initial_states(self, params: Params, timelines: Timelines) -> EncoderState:
        return self._bind(params).initial_state(timelines)

    def read_and_advance(
        self, params: Params, batch: Batch, earlier: EncoderState, histories: Cuts, carried: Cuts
    ) -> tuple[Output, EncoderState]:
        """The batch's impressions already have the cuts of the `histories`."""
        model = self._bind(params)
        embedded = self._embed(params, batch)
        output = model.predict(model.encode(batch, embedded, earlier=earlier))
        states = model.update_state(batch.timelines, *carried, earlier, embedded.events)
        return output._replace(attention=None), states
