"""Batches, gathered from a log by vectorised indexing."""

from types import EllipsisType

import numpy as np
from jaxtyping import Int, Int32, Int64

from hetero_mmoe.batch import TIME_SHIFT, Batch, Field, Impressions, Targets, Timelines
from hetero_mmoe.config import UNLIMITED, Config
from hetero_mmoe.data.arrays import Columns
from hetero_mmoe.data.batching.cells import device_cells
from hetero_mmoe.data.batching.log_counts import LogCounts
from hetero_mmoe.data.fitted import Fitted, slot
from hetero_mmoe.data.store import Log
from hetero_mmoe.data.training_only import level

PADDING = -1


class Batcher:
    """Gathers rows of a log. The rows' leading axes lead every array of the batch.

    With `training`, the range of the training rows, array sizes depend on those rows alone.
    `counts` are another batcher's for the same log, which saves working them out again.
    """

    def __init__(
        self, log: Log, fitted: Fitted, config: Config, training: slice | None = None, counts: LogCounts | None = None
    ) -> None:
        self._log, self._fitted = log, fitted
        self.counts = counts or (LogCounts(log, fitted, config.data.max_ids) if fitted.has_counts else None)
        longest = int(log.history_lengths(training or slice(None)).max(initial=0))
        limit = config.data.history_length if config.model.reads_history else 0
        needed = -(-max(longest, 1) // 8) * 8 if log.events else 0
        self.length = needed if limit == UNLIMITED else min(limit, needed)
        self.streams = config.model.keeps_state and self.length > 0
        self._widths = {}
        for field in fitted.fields:
            if field.kind == "ids":
                most = fitted.widths[field.name] if training else log.pools[slot(log, field)].longest
                self._widths[field.name] = min(max(most, 1), config.data.max_ids)

    def event_rows(self, rows: Int[np.ndarray, "*rows"], length: int) -> Int64[np.ndarray, "*rows N"]:
        """The latest events of each history, oldest first, then the blank event 0."""
        return _between(*self._latest(rows, length), length)

    def batch(self, rows: Int[np.ndarray, "... B"], length: int | None = None) -> Batch:
        """A timeline for each row, cut or padded to `length`, by default the longest that the model reads."""
        length, timeline = length or self.length, np.broadcast_to(np.arange(rows.shape[-1]), rows.shape)
        rows = np.maximum(rows, 0)  # padding repeats row 0
        return self.shared(*self._latest(rows, length), length, rows, timeline)

    def shared(
        self,
        begin: Int[np.ndarray, "... T"],
        end: Int[np.ndarray, "... T"],
        length: int,
        rows: Int[np.ndarray, "... B"],
        timeline: Int[np.ndarray, "... B"],
    ) -> Batch:
        """Timelines of the events from `begin` to `end`, padded to `length`, and rows that each read one of them."""
        log, fields, events = self._log, self._fitted.fields, _between(begin, end, length)
        cutoff = np.where(rows == PADDING, 0, log.impressions["end"][rows] - np.take_along_axis(begin, timeline, -1))
        rows = np.maximum(rows, 0)
        return Batch(
            Timelines(
                {f.name: self._cells(log.events, f, events) for f in fields if f.on_event and self.length},
                split_time(log.events["time"][events] if self.length else events),
            ),
            Impressions(
                {f.name: self._cells(log.impressions, f, rows) for f in fields if f.on_candidate},
                split_time(log.impressions["time"][rows]),
                timeline.astype(np.int32),
                cutoff.astype(np.int32),
                self.counts[rows] if self.counts else None,
            ),
        )

    def packed(
        self, events: Int64[np.ndarray, "... N"], hidden: np.ndarray | None = None, shifts: np.ndarray | None = None
    ) -> Timelines:
        """Returns timelines that each hold several users' events. The `hidden` ones go without their item's id."""
        log = self._log
        cells = {f.name: self._cells(log.events, f, events) for f in self._fitted.fields if f.on_event}
        if hidden is not None:
            cells[str(log.description.item)][hidden] = 0
        time = split_time(log.events["time"][events])
        time[..., 0] += self.shifts(events) if shifts is None else shifts
        return Timelines(cells, time)

    def shifts(self, events: Int64[np.ndarray, "... N"]) -> Int32[np.ndarray, "... N"]:
        """Returns what moves each user of a timeline 2,000 years on from the last. Only differences count: it wraps."""
        users = self._log.events["user"][events]
        is_new = (users[..., 1:] != users[..., :-1]) | (events[..., 1:] < events[..., :-1])
        return (np.insert(is_new.cumsum(axis=-1), 0, 0, axis=-1) << 26).astype(np.int32)

    def item_cells(self, stored: Columns) -> dict[str, np.ndarray]:
        """Returns the items' stored columns as the model takes them."""
        return {f.name: self._cells(stored, f, ...) for f in self._fitted.fields if f.on_candidate}

    def targets(self, rows: Int[np.ndarray, "... B"], weight_scale: float = 1.0) -> Targets:
        columns, real = self._log.impressions, rows != PADDING
        rows = np.maximum(rows, 0)
        weight = np.where(real, columns["weight"][rows].astype(float) * weight_scale, 0).astype(np.float32)
        return Targets(self._log.outcomes(rows).astype(np.float32), columns["final"][rows], weight)

    def levels(self, rows: Int[np.ndarray, "... B"]) -> Int32[np.ndarray, "... B features"] | None:
        """The level of each `training_only` feature, or None if there is none."""
        columns = [
            level(self._log.impressions[self._log.description.slot(name)][np.maximum(rows, 0)], own["marks"])
            for name, own in self._fitted.training_only.items()
        ]
        return np.stack(columns, axis=-1) if columns else None

    def _latest(self, rows: Int[np.ndarray, "*rows"], length: int) -> tuple[np.ndarray, np.ndarray]:
        end = self._log.impressions["end"][rows]
        return np.maximum(self._log.impressions["start"][rows], end - length), end

    def _cells(self, table: Columns, field: Field, rows: np.ndarray | EllipsisType) -> np.ndarray:
        stored = table[slot(self._log, field)][rows]
        return device_cells(self._log, self._fitted, field, stored, self._widths.get(field.name, 0))


def _between(begin: Int[np.ndarray, "*shape"], end: Int[np.ndarray, "*shape"], length: int) -> np.ndarray:
    events = begin[..., None] + np.arange(length)
    return np.where(events < end[..., None], events, 0)


def split_time(times: Int64[np.ndarray, "*shape"]) -> Int32[np.ndarray, "*shape 2"]:
    return np.stack([times >> TIME_SHIFT, times & ((1 << TIME_SHIFT) - 1)], axis=-1).astype(np.int32)


def padded(rows: Int[np.ndarray, " rows"], shape: tuple[int, ...]) -> Int64[np.ndarray, "..."]:
    return np.pad(rows, (0, int(np.prod(shape)) - len(rows)), constant_values=PADDING).reshape(shape)
