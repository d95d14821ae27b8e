"""Batches, gathered from a log by vectorised indexing."""

from types import EllipsisType

import numpy as np
from jaxtyping import Int, Int32, Int64

from hetero_mmoe.batch import TIME_SHIFT, Batch, Field, Impressions, Targets, Timelines
from hetero_mmoe.config import UNLIMITED, Config
from hetero_mmoe.data.arrays import Columns
from hetero_mmoe.data.batching.cells import to_device_cells
from hetero_mmoe.data.batching.log_counts import LogCounts
from hetero_mmoe.data.fitted import Fitted, find_column
from hetero_mmoe.data.store import Log, Store
from hetero_mmoe.data.training_only import categorise

PADDING = -1
"""In place of a row's number. Such a row gets the cells of row 0, and weight 0."""


class Batcher:
    """Gathers rows of a log. The rows' leading axes lead every array of the batch.

    Args:
        log: The impressions and their events.
        fitted: The fields, and how their cells are scaled.
        config: It limits the histories, and the ids in a cell.
        training: The range of the training rows, if array sizes are to depend on those alone.
        counts: Another batcher's for the same log, which saves working them out again.

    Attributes:
        length: The most events that a row's history is given.
        keeps_state: Whether the model reads those events through a state.
    """

    def __init__(
        self, log: Log, fitted: Fitted, config: Config, training: slice | None = None, counts: LogCounts | None = None
    ) -> None:
        self._log = log
        self._fitted = fitted
        if counts is None and fitted.has_counts:
            counts = LogCounts(log, fitted, config.data.max_ids)
        self.counts = counts
        has_event_fields = any(field.on_event for field in fitted.fields)
        self.length = _find_history_length(log, config, training or slice(None)) if has_event_fields else 0
        self.keeps_state = config.model.keeps_state and self.length > 0
        self._ids_per_cell = {}
        for field in fitted.fields:
            if field.kind == "ids":
                longest = fitted.widths[field.name] if training else log.pools[find_column(log, field)].longest
                self._ids_per_cell[field.name] = min(max(longest, 1), config.data.max_ids)

    def gather_batch(self, rows: Int[np.ndarray, "... B"], length: int | None = None) -> Batch:
        """Returns a timeline for each row, cut or padded to `length`, by default the longest that the model reads."""
        length = length or self.length
        timeline = np.broadcast_to(np.arange(rows.shape[-1]), rows.shape)
        rows = np.maximum(rows, 0)
        start, end = self._find_latest_events(rows, length)
        return self.gather_on_timelines(start, end, length, rows, timeline)

    def gather_on_timelines(
        self,
        start: Int[np.ndarray, "... T"],
        end: Int[np.ndarray, "... T"],
        length: int,
        rows: Int[np.ndarray, "... B"],
        timeline: Int[np.ndarray, "... B"],
    ) -> Batch:
        """Returns timelines of the events from `start` to `end`, padded to `length`, and rows that each read one.

        A model without a state gets each row's latest events, however many more its timeline has.
        """
        log = self._log
        fields = self._fitted.fields
        events = list_events(start, end, length)
        if self.length:
            event_cells = {
                field.name: self.gather_cells(log.events, field, events) for field in fields if field.on_event
            }
            timelines = Timelines(event_cells, split_time(log.events["time"][events]))
        else:
            timelines = Timelines({}, split_time(events))

        events_seen = log.impressions["end"][rows] - np.take_along_axis(start, timeline, axis=-1)
        cutoff = np.where(rows == PADDING, 0, events_seen)
        positions = None
        if length > self.length and not self.keeps_state:
            first = np.maximum(cutoff - self.length, 0)
            positions = (first[..., None] + np.arange(self.length)).astype(np.int32)
            cutoff -= first
        rows = np.maximum(rows, 0)
        impressions = Impressions(
            {field.name: self.gather_cells(log.impressions, field, rows) for field in fields if field.on_candidate},
            split_time(log.timeline_times(rows)),
            timeline.astype(np.int32),
            cutoff.astype(np.int32),
            self.counts[rows] if self.counts else None,
            positions,
        )
        return Batch(timelines, impressions)

    def gather_targets(
        self, rows: Int[np.ndarray, "... B"], weight_scale: float = 1.0, request: np.ndarray | None = None
    ) -> Targets:
        columns = self._log.impressions
        is_padding = rows == PADDING
        rows = np.maximum(rows, 0)
        weight = np.where(is_padding, 0, columns["weight"][rows].astype(float) * weight_scale)
        labels = self._log.outcomes(rows)
        return Targets(labels.astype(np.float32), columns["final"][rows], weight.astype(np.float32), request)

    def gather_categories(self, rows: Int[np.ndarray, "... B"]) -> Int32[np.ndarray, "... B features"] | None:
        """Returns the category of each `training_only` feature, or None if there is none."""
        categories = []
        for name, feature in self._fitted.training_only.items():
            column = self._log.impressions[self._log.description.slot(name)]
            categories.append(categorise(column[np.maximum(rows, 0)], feature["marks"]))
        return np.stack(categories, axis=-1) if categories else None

    def gather_cells(self, table: Columns, field: Field, rows: np.ndarray | EllipsisType) -> np.ndarray:
        """Returns a field's cells in some rows of a stored table, as the model takes them."""
        stored = table[find_column(self._log, field)][rows]
        return to_device_cells(self._log, self._fitted, field, stored, self._ids_per_cell.get(field.name, 0))

    def _find_latest_events(self, rows: Int[np.ndarray, "*rows"], length: int) -> tuple[np.ndarray, np.ndarray]:
        """Returns where the last `length` events of each row's history start and end."""
        end = self._log.impressions["end"][rows]
        return np.maximum(self._log.impressions["start"][rows], end - length), end


def find_weight_scale(store: Store) -> float:
    """Returns the factor that gives the training rows a mean weight of 1, so that the weights' unit does not matter."""
    return 1 / store.impressions["weight"][store.rows("train")].mean(dtype=float)


def split_time(times: Int64[np.ndarray, "*shape"]) -> Int32[np.ndarray, "*shape 2"]:
    halves = np.empty((*times.shape, 2), np.int32)
    halves[..., 0] = times >> TIME_SHIFT
    halves[..., 1] = times & ((1 << TIME_SHIFT) - 1)
    return halves


def pad_rows(rows: Int[np.ndarray, " rows"], shape: tuple[int, ...]) -> Int64[np.ndarray, "..."]:
    """Returns the rows in this shape, filled up with `PADDING`."""
    missing = int(np.prod(shape)) - len(rows)
    return np.pad(rows, (0, missing), constant_values=PADDING).reshape(shape)


def _find_history_length(log: Log, config: Config, rows: slice) -> int:
    """Returns the config's limit or, if that is less, the longest history of these rows, rounded up."""
    if not (log.events and config.model.reads_history):
        return 0
    longest = int(log.history_lengths(rows).max(initial=1))
    rounded = -(-longest // 8) * 8
    if config.data.history_length == UNLIMITED:
        return rounded
    return min(config.data.history_length, rounded)


def list_events(start: Int[np.ndarray, "*shape"], end: Int[np.ndarray, "*shape"], length: int) -> np.ndarray:
    events = start[..., None] + np.arange(length)
    return np.where(events < end[..., None], events, 0)
