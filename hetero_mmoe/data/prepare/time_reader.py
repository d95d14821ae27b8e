"""Reads a log's columns of times, and says when each thing became known. docs/leaks.md has the rules."""

from collections import Counter
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, UInt64

from hetero_mmoe.data import clock, ids
from hetero_mmoe.data.description import Description
from hetero_mmoe.data.prepare import rounding, zones
from hetero_mmoe.hashing import scramble
from hetero_mmoe.tables.chunk import Chunk
from hetero_mmoe.tables.reader import Reader
from hetero_mmoe.tables.times import SECOND, Microseconds, Times

_SAMPLE_ROWS = 5000
_SAMPLE_DISTINCT_TIMES = 50  # in a sorted table of dates, they may be far apart
_MOST_GROUPS = 32


class LabelTimes(NamedTuple):
    written: Times
    until: Microseconds  # the end of the span that was written, from which on the label is surely known


class _Sample(NamedTuple):
    """The first times of a table. With them, even a small part of it has enough to go by."""

    chunks: set[tuple[str, int]]  # by file and first row
    groups: list[Microseconds]
    grids: set[rounding.Grid]


class TimeReader:
    """Checks times as it reads them, and keeps what they showed.

    Attributes:
        period: The range of all times.
        grids: For each role, such as "events", the grids to which some of its times were rounded.
        spans: How many times stood for each span of over a second.
        repeated_hours: How many times a change of the clocks left open.
    """

    def __init__(self, description: Description) -> None:
        self._description = description
        trained = description.clock
        self.period = clock.Period((trained.first, trained.last) if trained else None)
        self.grids: dict[str, set[rounding.Grid]] = {}
        self.spans: Counter[int] = Counter()
        self.repeated_hours = 0
        self._table: Reader | None = None
        self._samples: dict[str, _Sample] = {}

    def start_table(self, table: Reader) -> None:
        self._table = table
        self._samples = {}

    def read(
        self, chunk: Chunk, column: str, among: Bool[np.ndarray, " rows"] | None = None, time_format: str | None = None
    ) -> Times:
        """Returns a column's times. With `among`, only those rows' times count, and they may be missing."""
        times = chunk.times(column, among is None, time_format)
        if among is not None:
            times = Times(*np.multiply(times, among[None]))
        self.period.add(chunk, column, times)
        zones.check_zone(self._description, chunk, column, times)
        self.repeated_hours += int(np.count_nonzero(times.earliest != times.latest))
        return times

    def read_labels(self, chunk: Chunk, labels: Bool[np.ndarray, "rows tasks"]) -> dict[int, LabelTimes]:
        """Returns when the positive labels became known, for each task that has a `time`."""
        found = {}
        for task, label in enumerate(self._description.labels):
            if label.time:
                written = self.read(chunk, label.time, labels[:, task], label.time_format)
                until = self.known_from(chunk, label.time, written, f"task {task}", label.time_format)
                found[task] = LabelTimes(written, until)
        return found

    def known_from(
        self, chunk: Chunk, column: str, times: Times, role: str, time_format: str | None = None
    ) -> Microseconds:
        """Returns the end of each time's span.

        A file shows how its times were rounded. A request is too short for that, and is treated as in training.
        """
        timezone = chunk.notation.timezone or "UTC"
        trained = self._description.clock
        grids = {(unit, offset) for unit, offset in trained.rounding.get(role, ())} if trained else set()
        if self._table and chunk.storage != "objects":
            if role not in self._samples:
                self._samples[role] = self._sample(self._table, column, role, time_format)
            sample = self._samples[role]
            grids |= sample.grids
            if (chunk.origin, chunk.offset) not in sample.chunks:
                groups = list(self._group(chunk, times).values())
                grids |= rounding.find_grids(groups + sample.groups if len(chunk) < _SAMPLE_ROWS else groups, timezone)
            self.grids.setdefault(role, set()).update(grids)
        spans = rounding.widen_spans(times, grids, timezone)
        if not np.count_nonzero(spans > SECOND):  # so none is a date
            return times.latest + spans
        self.spans.update(dict(np.transpose(np.unique(spans[spans > SECOND], return_counts=True)).tolist()))
        ends = rounding.end_spans(times.latest, spans, timezone)
        return ends + zones.wait_for_last_zone(self._description, chunk, times)

    def _sample(self, table: Reader, column: str, role: str, time_format: str | None) -> _Sample:
        history = self._description.history
        optional = [self._description.user, history.engagement if history else None]
        chunks = set()
        by_kind: dict[int, list[Microseconds]] = {}
        rows = 0
        distinct = set[int]()
        for chunk in table.read([column], [name for name in optional if name and name != column]):
            chunks.add((chunk.origin, chunk.offset))
            for kind, times in self._group(chunk, chunk.times(column, False, time_format)).items():
                by_kind.setdefault(kind, []).append(times)
                rows += len(times)
                distinct.update(np.unique(times)[:_SAMPLE_DISTINCT_TIMES].tolist())
            if rows >= _SAMPLE_ROWS and len(distinct) >= _SAMPLE_DISTINCT_TIMES:
                break
        groups = [np.concatenate(parts) for parts in by_kind.values()]
        timezone = table.source.notation.timezone or "UTC"
        grids = rounding.find_grids(groups, timezone)
        if role == "events":  # a side table's weekly versions, or monthly impressions, may well be of that day
            grids |= rounding.find_weeks_and_months(groups, timezone)
        return _Sample(chunks, groups, grids)

    def _group(self, chunk: Chunk, times: Times) -> dict[int, Microseconds]:
        """Returns a chunk's times by engagement. One user's rows of one instant, such as a basket, count once."""
        history = self._description.history
        users = _read_ids(chunk, self._description.user)
        kinds = _read_ids(chunk, history.engagement if history else None)
        if len(np.unique(kinds)) > _MOST_GROUPS:
            kinds %= _MOST_GROUPS
        _, rows = np.unique(scramble(users + kinds) ^ scramble(times.latest), return_index=True)
        rows = rows[times.span[rows] > 0]
        return {kind: times.latest[rows[kinds[rows] == kind]] for kind in np.unique(kinds[rows]).tolist()}


def _read_ids(chunk: Chunk, column: str | None) -> UInt64[np.ndarray, " rows"]:
    return ids.fingerprint(chunk.ids(column)) if column and column in chunk else np.zeros(len(chunk), np.uint64)
