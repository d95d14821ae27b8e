"""The lifelong counts of every row of a log, worked out once, some users at a time."""

import functools
import json
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from jaxtyping import Int, Int64, UInt64

from hetero_mmoe.activity import doing
from hetero_mmoe.batch import Field
from hetero_mmoe.data import ids
from hetero_mmoe.data.arrays import ArrayFolder, Columns
from hetero_mmoe.data.batching.cells import device_cells
from hetero_mmoe.data.batching.counts import Counts, as_of, keys_of, outcomes_of
from hetero_mmoe.data.batching.totals import NO_KEY, Totals, totals_before
from hetero_mmoe.data.fitted import Fitted, slot
from hetero_mmoe.data.store import Log, Store
from hetero_mmoe.storage import files

_PART = 2**16  # events and rows. A user is never cut, so a part can be larger
_CELLS_AT_A_TIME = 2**14


class LogCounts:
    """A row's counts are of the events from its `start` to its `end`, which are those of its history."""

    def __init__(self, log: Log, fitted: Fitted, max_ids: int) -> None:
        self._log, self._fitted, self._max_ids = log, fitted, max_ids

    def __getitem__(self, rows: Int[np.ndarray, "*rows"]) -> np.ndarray:
        if self._stored is not None:
            return self._stored[rows]
        counts, places = self._computed
        return counts[places[rows]]

    @functools.cached_property
    def _stored(self) -> Counts | None:
        log = self._log
        return log.counts.get(signature(self._fitted, self._max_ids)) if isinstance(log, Store) else None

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
        places, done = np.empty(len(self._log), np.int64), 0
        with tempfile.TemporaryFile(dir=files.cache_root()) as file:
            for rows in self._parts():
                file.write((counts := self._counted(rows)).data)
                places[rows], done = done + np.arange(len(rows)), done + len(rows)
            file.flush()
            return np.asarray(np.memmap(file, np.float32, "r", shape=(done, *counts.shape[1:]))), places

    def _parts(self) -> Iterator[Int64[np.ndarray, " rows"]]:
        start, end = self._log.impressions["start"], self._log.impressions["end"]
        start = np.where(end > start, start, -1 - np.arange(len(start)))  # a row with no history may go anywhere
        order = np.argsort(start, kind="stable")
        start = start[order]
        part = (start.clip(min=0) + np.searchsorted(start, start)) // _PART
        yield from np.split(order, np.flatnonzero(np.diff(part)) + 1)

    def _counted(self, rows: Int64[np.ndarray, " rows"]) -> Counts:
        log, fitted = self._log, self._fitted
        user, time, start, end = (log.impressions[name][rows] for name in ("user", "time", "start", "end"))
        seen = end > start
        events = np.arange(start[seen].min(), end[seen].max()) if seen.any() else np.arange(0)
        ends = np.where(seen, end - (events[0] if seen.any() else 0), 0)
        outcomes = {f.name: self._cells(log.events, f, events) for f in fitted.counted if _is_outcome(f)}
        totals = Totals.of_events(log.events["time"][events], outcomes_of(fitted.counted, outcomes, len(events)))

        def group(keys: Callable[[Columns, np.ndarray], np.ndarray], capacity: int) -> np.ndarray:
            met, asked = _owned(keys(log.events, events), log.events["user"][events]), keys(log.impressions, rows)
            return as_of(totals_before(totals, met, _owned(asked, user), ends, capacity), asked, time)

        groups = [group(lambda _, at: np.ones((len(at), 1), np.uint64), 0)]
        groups += [group(functools.partial(self._keys, f), fitted.capacities.get(f.name, 0)) for f in fitted.shared]
        return np.stack(groups, axis=1)

    def _keys(self, field: Field, table: Columns, rows: Int64[np.ndarray, " rows"]) -> UInt64[np.ndarray, "rows K"]:
        pieces = np.array_split(rows, len(rows) // _CELLS_AT_A_TIME + 1)  # a vector's cells are wide
        return np.concatenate([keys_of(field, self._cells(table, field, piece)) for piece in pieces])

    def _cells(self, table: Columns, field: Field, rows: Int64[np.ndarray, " rows"]) -> np.ndarray:
        column = slot(self._log, field)
        width = min(max(self._log.pools[column].longest, 1), self._max_ids) if field.kind == "ids" else 0
        return device_cells(self._log, self._fitted, field, table[column][rows], width)


def signature(fitted: Fitted, max_ids: int) -> str:
    """Returns a hash of all that the counts depend on, besides the log."""
    learned = fitted.knots, fitted.centres, fitted.scales, fitted.vocabularies, fitted.capacities
    fields = [
        (f.name, f.kind, f.on_candidate, f.on_event, f.common, *(own.get(f.name) for own in learned))
        for f in fitted.counted
        if f.on_event
    ]
    return xxhash.xxh3_128_hexdigest(json.dumps([max_ids, fields]).encode())


def _is_outcome(field: Field) -> bool:
    return not field.on_candidate and field.kind in ("id", "number")


def _owned(keys: UInt64[np.ndarray, "rows K"], users: UInt64[np.ndarray, " rows"]) -> UInt64[np.ndarray, "rows K"]:
    """Keys that no two users share, so that many users can be counted as one sequence."""
    return np.where(keys == NO_KEY, keys, ids.scramble(ids.scramble(keys) ^ users[:, None]))
