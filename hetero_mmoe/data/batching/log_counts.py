"""The lifelong counts of every row of a log, worked out once, some users at a time."""

import functools
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from jaxtyping import Int, Int64, UInt64

from hetero_mmoe.activity import doing
from hetero_mmoe.batch import Field
from hetero_mmoe.data.arrays import ArrayFolder, Columns
from hetero_mmoe.data.batching.cells import to_device_cells
from hetero_mmoe.data.batching.counts import Counts, compute_channels, compute_keys, decay_to
from hetero_mmoe.data.batching.totals import NO_KEY, Totals, sum_events_before
from hetero_mmoe.data.fitted import Fitted, find_column
from hetero_mmoe.data.store import Log, Store
from hetero_mmoe.hashing import scramble
from hetero_mmoe.storage import files

_PART = 2**16  # events and rows. A user is never cut, so a part can be larger
_CELLS_AT_A_TIME = 2**14


class LogCounts:
    """A row's counts are of the events from its `start` to its `end`, which are those of its history.

    Given `rows`, it counts for those alone, and any other row gets meaningless counts.
    """

    def __init__(self, log: Log, fitted: Fitted, max_ids: int, rows: Int[np.ndarray, " rows"] | None = None) -> None:
        self._rows = rows
        self._log = log
        self._fitted = fitted
        self._max_ids = max_ids

    def __getitem__(self, rows: Int[np.ndarray, "*rows"]) -> np.ndarray:
        if self._stored is not None:
            return self._stored[rows]
        counts, places = self._computed
        return counts[places[rows]]

    @functools.cached_property
    def _stored(self) -> Counts | None:
        log = self._log
        return log.counts.get(compute_signature(self._fitted, self._max_ids)) if isinstance(log, Store) else None

    def save(self, path: Path) -> dict[str, Any]:
        """Writes all rows' counts into a folder, for other processes to map, and returns its index."""
        counts, places = self._computed
        folder = ArrayFolder(path)
        for start in range(0, len(places), _PART):
            folder.append("counts", {"values": counts[places[start : start + _PART]]})
        return folder.index

    @functools.cached_property
    @doing("Counting what each user has met")
    def _computed(self) -> tuple[Counts, Int64[np.ndarray, " rows"]]:
        """The counts, in a file that has no name and so cannot be left behind, and each row's place in it."""
        places = np.zeros(len(self._log), np.int64)
        written = 0
        with tempfile.TemporaryFile(dir=files.find_cache_root()) as file:
            for rows in self._split_into_parts():
                counts = self._count(rows)
                file.write(counts.data)
                places[rows] = written + np.arange(len(rows))
                written += len(rows)
            file.flush()
            mapped = np.memmap(file, np.float32, "r", shape=(written, *counts.shape[1:]))
        return np.asarray(mapped), places

    def _split_into_parts(self) -> Iterator[Int64[np.ndarray, " rows"]]:
        """Yields the rows of some users at a time, whose events are consecutive."""
        rows = np.arange(len(self._log)) if self._rows is None else self._rows
        start = self._log.impressions["start"][rows]
        has_history = self._log.impressions["end"][rows] > start
        start = np.where(has_history, start, -1 - np.arange(len(start)))  # a row with no history may go anywhere
        order = np.argsort(start, kind="stable")
        start = start[order]
        earlier_events = start.clip(min=0)
        earlier_rows = np.searchsorted(start, start)
        part = (earlier_events + earlier_rows) // _PART
        yield from np.split(rows[order], np.flatnonzero(np.diff(part)) + 1)

    def _count(self, rows: Int64[np.ndarray, " rows"]) -> Counts:
        log = self._log
        fitted = self._fitted
        start = log.impressions["start"][rows]
        end = log.impressions["end"][rows]
        has_history = end > start
        first_event = start[has_history].min() if has_history.any() else 0
        ends = np.where(has_history, end - first_event, 0)
        events = first_event + np.arange(ends.max(initial=0))

        outcomes = {
            field.name: self._gather_cells(log.events, field, events) for field in filter(_is_outcome, fitted.counted)
        }
        channels = compute_channels(fitted.counted, outcomes, len(events))
        event_totals = Totals.of_events(log.events["time"][events], channels)

        event_starts = _find_timeline_starts(events, start[has_history], end[has_history])
        longest_history = (end - start).max(initial=0)

        def count_group(event_keys: np.ndarray, row_keys: np.ndarray, capacity: int) -> np.ndarray:
            if longest_history * event_keys.shape[1] <= capacity:
                capacity = 0  # no history can fill it, and finding the evicted keys would take most of the time
            event_keys = _mix_in_timelines(event_keys, event_starts)
            query_keys = _mix_in_timelines(row_keys, start)
            totals = sum_events_before(event_totals, event_keys, query_keys, ends, capacity)
            return decay_to(totals, row_keys, log.timeline_times(rows))

        groups = [count_group(np.ones((len(events), 1), np.uint64), np.ones((len(rows), 1), np.uint64), capacity=0)]
        for field in fitted.shared:
            event_keys = self._compute_keys(field, log.events, events)
            row_keys = self._compute_keys(field, log.impressions, rows)
            groups.append(count_group(event_keys, row_keys, fitted.capacities.get(field.name, 0)))
        return np.stack(groups, axis=1)

    def _compute_keys(
        self, field: Field, table: Columns, rows: Int64[np.ndarray, " rows"]
    ) -> UInt64[np.ndarray, "rows K"]:
        chunks = np.array_split(rows, len(rows) // _CELLS_AT_A_TIME + 1)  # a vector's cells are wide
        return np.concatenate([compute_keys(field, self._gather_cells(table, field, chunk)) for chunk in chunks])

    def _gather_cells(self, table: Columns, field: Field, rows: Int64[np.ndarray, " rows"]) -> np.ndarray:
        column = find_column(self._log, field)
        width = min(max(self._log.pools[column].longest, 1), self._max_ids) if field.kind == "ids" else 0
        return to_device_cells(self._log, self._fitted, field, table[column][rows], width)


def compute_signature(fitted: Fitted, max_ids: int) -> str:
    """Returns a hash of all that the counts depend on, besides the log."""
    learned = fitted.knots, fitted.centres, fitted.scales, fitted.vocabularies, fitted.capacities
    fields = []
    for field in fitted.counted:
        if field.on_event:
            learned_values = [by_field.get(field.name) for by_field in learned]
            fields.append((field.name, field.kind, field.on_candidate, field.on_event, field.common, *learned_values))
    return xxhash.xxh3_128_hexdigest(json.dumps([max_ids, fields]).encode())


def _is_outcome(field: Field) -> bool:
    return not field.on_candidate and field.kind in ("id", "number")


def _find_timeline_starts(
    events: Int64[np.ndarray, " events"], start: Int64[np.ndarray, " rows"], end: Int64[np.ndarray, " rows"]
) -> Int64[np.ndarray, " events"]:
    """Returns where each event's timeline starts. One that is in none of these histories is a timeline by itself."""
    starts, timeline_of_row = np.unique(start, return_inverse=True)
    ends = starts.copy()
    np.maximum.at(ends, timeline_of_row, end)
    timeline = np.searchsorted(starts, events, side="right") - 1
    return np.where(events < ends[timeline], starts[timeline], events)


def _mix_in_timelines(keys: UInt64[np.ndarray, "rows K"], starts: Int64[np.ndarray, " rows"]) -> np.ndarray:
    """Returns keys that no two timelines share, so that many can be counted as one sequence."""
    return np.where(keys == NO_KEY, keys, scramble(scramble(keys) ^ scramble(starts)[:, None]))
