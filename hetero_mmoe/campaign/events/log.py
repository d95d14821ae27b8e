"""A table of events in a scratch DuckDB database, each with its person and its day.

The table `events` has `person`, a hash, and `day`, in days since 1970. A category is there twice: as a number under
its column's `sql`, and as it is written under that with `_text`.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hetero_mmoe.activity import doing
from hetero_mmoe.campaign.as_of import day_in_words, edge, read_times
from hetero_mmoe.campaign.events.columns import Column
from hetero_mmoe.campaign.records import person_keys
from hetero_mmoe.clusters import NO_KEY
from hetero_mmoe.data.clock import Period, wall_clock
from hetero_mmoe.data.prepare.staging import Staging, staging
from hetero_mmoe.errors import InputError
from hetero_mmoe.selection.cells import as_category
from hetero_mmoe.storage import files
from hetero_mmoe.tables import amounts, cells, times
from hetero_mmoe.tables.chunk import Chunk
from hetero_mmoe.tables.reader import Reader

_SAMPLED_DAYS = 100_000
_TRICKLE = 0.1  # of the usual number of events
_FEWEST_RESPELLED = 5  # ids


class Log(NamedTuple):
    database: Staging
    path: str
    rows: int
    start: int  # the first day
    end: int  # the day after the last
    notices: list[str]
    refusals: dict[str, InputError]  # of the first word in each column of numbers, by its `sql`

    def check_numbers(self, name: str | None) -> None:
        """A stray word is a gap in a feature, but in a target's sum it would be money lost."""
        if name and Column(name, False).sql in self.refusals:
            raise self.refusals[Column(name, False).sql]

    def query(self, sql: str) -> pa.Table:
        return self.database.batches(sql).read_all()


@contextlib.contextmanager
def open_log(reader: Reader, id_column: str, time: str, columns: Sequence[Column]) -> Iterator[Log]:
    with files.scratch() as folder, staging(folder) as database:
        notices, refusals = _stage(reader, id_column, time, columns, database)
        if not reader.source.notation.has_exact_ids(id_column):
            _check_zeros(database, id_column, reader.source.path)
        yield _find_span(Log(database, reader.source.path, 0, 0, 0, notices, refusals))


def to_categories(texts: pa.Array) -> np.ndarray:
    """Returns the numbers that stand for categories, in any spelling, or NaN."""
    return as_category(cells.folded_categories(texts))


@doing("Reading the events")
def _stage(
    reader: Reader, id_column: str, time: str, columns: Sequence[Column], database: Staging
) -> tuple[list[str], dict[str, InputError]]:
    names = list(dict.fromkeys([id_column, time, *(column.name for column in columns)]))
    numbers = [column.name for column in columns if not column.is_category]
    number_readers = {column: _NumberReader(column.name) for column in columns if not column.is_category}
    period = Period()
    left_out = 0
    for chunk in reader.read(names, numbers=numbers):
        people = person_keys(chunk, id_column)
        is_event = (people != NO_KEY) & chunk.texts(time).is_valid().to_numpy(zero_copy_only=False)
        left_out += int((~is_event).sum())
        chunk = chunk.where(is_event)
        if not len(chunk):
            continue
        found = read_times(chunk, time, True, chunk.notation.time_format)
        period.add(chunk, time, found)
        if (found.earliest < times.EARLIEST).mean() > 0.5:
            raise chunk.refuse(time, 0, "is not a date. Write it like 2024-03-10, or set `time_format`.")
        days = wall_clock(found.earliest, chunk.notation.timezone or "UTC") // times.DAY
        staged: dict[str, Any] = {"person": people[is_event], "day": days.astype(np.int32)}
        staged["id"] = chunk.as_written(id_column)
        for column in columns:
            if column.is_category:
                texts = chunk.ids(column.name)
                staged[column.sql] = pa.array(to_categories(texts), pa.float64(), from_pandas=True)
                staged[f"{column.sql}_text"] = texts
            else:
                staged[column.sql] = number_readers[column].read(chunk)
        database.insert("events", staged)
    if "events" not in database:
        raise InputError(f"No row of {reader.source.path} has both a {id_column!r} and a {time!r}.")
    notices = [f"Rows with no {id_column!r} or no {time!r} are left out: {left_out:,}."] if left_out else []
    refusals = {}
    for column, numbers_read in number_readers.items():
        if numbers_read.refusal:
            refusals[column.sql] = numbers_read.refusal
            notices.append(
                f"Cells of {column.name!r} that are no number are read as gaps: {numbers_read.strays:,}, such as "
                f"{numbers_read.example[:40]!r}."
            )
    return notices, refusals


class _NumberReader:
    """Reads a column chunk by chunk. A few stray words are gaps, as in any table of a campaign."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._units: set[str] = set()
        self.strays = 0
        self.example = ""
        self.refusal: InputError | None = None

    def read(self, chunk: Chunk) -> pa.Array:
        name = self._name
        column = chunk.inferred(name, False)
        if column.kind not in ("numbers", "empty", "blank"):
            column = chunk.tolerantly(name, False)
        strays = sum(count for _, count in column.strays.words)
        if strays:
            self.strays += strays
            self.example = column.strays.words[0][0]
            row = pc.index(chunk.texts(name), self.example).as_py()
            refusal = chunk.refuse(name, row, "is not a number, and the column is read as numbers. Mend the cell.")
            if column.strays.are_too_many(len(chunk)):
                raise refusal
            self.refusal = self.refusal or refusal
        self._units.update(filter(None, column.units))
        distinct = amounts.distinct_units(self._units)
        if len(distinct) > 1:
            raise InputError(f"{name!r} in {chunk.origin} mixes {' and '.join(distinct)}. Write it in one unit.")
        values = np.asarray(column.values, float)
        return pa.array(values, mask=~(np.abs(values) < 1e18))


def _check_zeros(database: Staging, id_column: str, path: str) -> None:
    """A part of the log that a spreadsheet has saved may have lost its ids' zeros, which would split each person."""
    padded = "(SELECT DISTINCT trim(id) AS padded FROM events WHERE regexp_full_match(trim(id), '0[0-9]+'))"
    twins = f"{padded} SEMI JOIN events ON ltrim(padded, '0') = trim(id)"
    count, example = database.row(f"SELECT count(*), min(padded) FROM {twins}")
    if count >= _FEWEST_RESPELLED:
        raise InputError(
            f"{path} has {count:,} ids both with and without leading zeros, such as {example!r} and "
            f"{example.lstrip('0')!r}. Write them in one way. If they are different people, name {id_column!r} under "
            "`exact_ids`, or with --score in --exact_ids."
        )


def _find_span(log: Log) -> Log:
    """A few events with a wrong year must not make everybody look lapsed, or the log look longer than it is."""
    counts = log.query("SELECT day, count(*) AS events FROM events GROUP BY day ORDER BY day")
    days = counts["day"].to_numpy()
    events = counts["events"].to_numpy()
    sample = np.repeat(days, -(-events * _SAMPLED_DAYS // max(events.sum(), _SAMPLED_DAYS))).astype(float)
    first = edge(sample, earliest=True)
    last = edge(sample, earliest=False)
    if np.isnan(last):
        raise InputError(f"The times in {log.path} are no days of this century. Check `time` and `time_format`.")
    is_inside = (days >= first) & (days <= last)
    last -= _count_trickling_days(np.bincount(days[is_inside] - int(first), events[is_inside]))
    strays = events[(days < first) | (days > last)].sum()
    if strays:
        log.notices.append(
            f"The events run from {day_in_words(first)} to {day_in_words(last)}. "
            f"A few lie far apart from those, and are left out: {strays:,}."
        )
    return log._replace(rows=int(events.sum()), start=int(first), end=int(last) + 1)


def _count_trickling_days(daily: np.ndarray) -> int:
    """Returns how many days at the end have only a trickle of events, as post-dated invoices make.

    The year before them must have had no stretch of that length which was nearly as quiet.
    """
    backwards = daily[::-1][: len(daily) // 4]
    shortfalls = np.cumsum(_TRICKLE * daily[-365:].mean() - backwards)
    if shortfalls.max(initial=0) <= 0:
        return 0
    count = int(shortfalls.argmax()) + 1
    earlier = daily[len(daily) // 4 : -count][-max(365, 2 * count) :]
    quietest = np.convolve(earlier, np.ones(count), "valid").min()
    return count if count > 1 and backwards[:count].sum() < 2 * _TRICKLE * quietest else 0
