"""Batches, gathered from a log by vectorised indexing."""

import collections
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import numpy as np
from jaxtyping import Int, Int32, Int64

from hetero_mmoe.batch import TIME_SHIFT, Batch, Field, Impressions, Targets, Timelines
from hetero_mmoe.config import Config
from hetero_mmoe.data import ids
from hetero_mmoe.data.arrays import Columns
from hetero_mmoe.data.fitted import Fitted, slot
from hetero_mmoe.data.store import Log

PADDING = -1
_AHEAD = 3
Item = TypeVar("Item")
Result = TypeVar("Result")


class Batcher:
    """Gathers rows of a log, one timeline for each. The rows' leading axes lead every array of the batch.

    With `training`, the range of the training rows, array sizes depend on those rows alone.
    """

    def __init__(self, log: Log, fitted: Fitted, config: Config, training: slice | None = None) -> None:
        self._log, self._fitted = log, fitted
        longest = int(log.history_lengths(training or slice(None)).max(initial=0))
        limit = 0 if config.model.encoder == "none" else config.data.history_length
        self.length = min(limit, -(-max(longest, 1) // 8) * 8) if log.events else 0
        self._widths = {}
        for field in fitted.fields:
            if field.kind == "ids":
                most = fitted.widths[field.name] if training else log.pools[slot(log, field)].longest
                self._widths[field.name] = min(max(most, 1), config.data.max_ids)

    def event_rows(self, rows: Int[np.ndarray, "*rows"], length: int) -> Int64[np.ndarray, "*rows N"]:
        """The latest events of each history, oldest first, then the blank event 0."""
        end = self._log.impressions["end"][rows]
        start = np.maximum(self._log.impressions["start"][rows], end - length)
        events = start[..., None] + np.arange(length)
        return np.where(events < end[..., None], events, 0)

    def batch(self, rows: Int[np.ndarray, "... B"], length: int | None = None) -> Batch:
        """Histories are cut or padded to `length`, by default the longest that the model reads."""
        log, fields = self._log, self._fitted.fields
        rows = np.maximum(rows, 0)  # padding repeats row 0
        events = self.event_rows(rows, length or self.length)
        return Batch(
            Timelines(
                {f.name: self._cells(log.events, f, events) for f in fields if f.on_event and self.length},
                _split_time(log.events["time"][events] if self.length else events),
            ),
            Impressions(
                {f.name: self._cells(log.impressions, f, rows) for f in fields if f.on_candidate},
                _split_time(log.impressions["time"][rows]),
                timeline=np.broadcast_to(np.arange(rows.shape[-1], dtype=np.int32), rows.shape),
                cutoff=(events > 0).sum(axis=-1, dtype=np.int32),
            ),
        )

    def targets(self, rows: Int[np.ndarray, "... B"], weight_scale: float = 1.0) -> Targets:
        columns, real = self._log.impressions, rows != PADDING
        rows = np.maximum(rows, 0)
        weight = np.where(real, columns["weight"][rows].astype(float) * weight_scale, 0).astype(np.float32)
        return Targets(columns["labels"][rows].astype(np.float32), columns["final"][rows], weight)

    def _cells(self, table: Columns, field: Field, rows: np.ndarray) -> np.ndarray:
        name = slot(self._log, field)
        values = table[name][rows]
        if name in self._log.pools:
            values = self._log.pools[name].take(values, self._widths.get(field.name, field.size))
        if field.kind in ("id", "ids"):
            return ids.halves(values)
        return values.astype(np.int32) if field.kind == "index" else self._fitted.scale(field, values)


def _split_time(times: Int64[np.ndarray, "*shape"]) -> Int32[np.ndarray, "*shape 2"]:
    return np.stack([times >> TIME_SHIFT, times & ((1 << TIME_SHIFT) - 1)], axis=-1).astype(np.int32)


def padded(rows: Int[np.ndarray, " rows"], shape: tuple[int, ...]) -> Int64[np.ndarray, "..."]:
    return np.pad(rows, (0, int(np.prod(shape)) - len(rows)), constant_values=PADDING).reshape(shape)


def prefetched(load: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """`map(load, items)`, with a thread that works a few items ahead."""
    with ThreadPoolExecutor(1) as thread:
        pending: collections.deque[Future[Result]] = collections.deque()
        for item in items:
            pending.append(thread.submit(load, item))
            if len(pending) > _AHEAD:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
