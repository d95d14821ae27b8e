"""Posted rows as the entries of users' journals, and those entries as a model's events.

An entry is the row's own cells, so that any later model can read it. A row that is posted again makes the same entry.
"""

import collections
import json
import math
import re
import time
from collections.abc import Sequence
from typing import Any

from hetero_mmoe.data import ids
from hetero_mmoe.data.description import Description
from hetero_mmoe.errors import InputError
from hetero_mmoe.inference.requests import Featurised, Featuriser, in_time_order
from hetero_mmoe.tables.chunk import Chunk
from hetero_mmoe.tables.header import folded
from hetero_mmoe.tables.objects import ObjectTable
from hetero_mmoe.tables.reader import column_of
from hetero_mmoe.tables.survey import NUMBERED_DATE
from hetero_mmoe.tables.times import DAY, is_pattern

Row = dict[str, Any]
_TABLES = "events", "impressions"


class MisfitError(InputError):
    """A model cannot read a row that an earlier model took."""


def as_entries(featuriser: Featuriser, events: list[Row], impressions: list[Row]) -> dict[int, list[str]]:
    """Returns the entries by user, if the model can read all the rows."""
    description, found = featuriser.description, collections.defaultdict(list)
    if not description.history:
        raise InputError("The model was trained without `history`, so it has no use for events.")
    if not description.history.events:  # then events are impressions, whatever the request calls them
        events, impressions = [], events + impressions
    latest = time.time_ns() // 1000 + DAY
    tables = {
        name: _Posted(description, name, rows)
        for name, rows in zip(_TABLES, (events, impressions), strict=True)
        if rows
    }
    users = {name: posted.users(latest) for name, posted in tables.items()}
    featuriser.events(events, impressions, latest)
    for table, posted in tables.items():
        seen = collections.Counter[tuple[int, str]]()
        for user, row in zip(users[table], posted.rows(), strict=True):
            seen[key := (user, _identity(description, table, row))] += 1  # a request's equal rows are several events
            found[user].append(json.dumps([table, seen[key], row], sort_keys=True, separators=(",", ":")))
    return found


class _Posted:
    """One list of a request."""

    def __init__(self, description: Description, name: str, rows: list[Row]) -> None:
        source = (name == "events" and description.history and description.history.events) or description.impressions
        self._description, self._notation, self._table = description, source.notation, ObjectTable(rows, name)

    def users(self, latest: int) -> list[int]:
        """Refuses a row that has no user, or is dated after `latest`."""
        user, time = str(self._description.user), str(self._description.time)
        if not (users := ids.fingerprint((chunk := self._column(user)).ids(user, is_user=True))).all():
            raise chunk.refuse(user, int(users.argmin()), "is no user. Fill it, or leave the event out.")
        if (is_ahead := (chunk := self._column(time)).times(time).earliest > latest).any():
            raise chunk.refuse(time, int(is_ahead.argmax()), "is over a day from now. Mend it.")
        return users.tolist()

    def rows(self) -> list[Row]:
        """Returns the rows, flat and without gaps. Each must mean the same when it is read without the others."""
        description, columns = self._description, self._table.cells()
        columns = own if len(own := {folded(x): cells for x, cells in columns.items()}) == len(columns) else columns
        numbers = [name for name, kind in description.kinds.items() if kind == "number" and not self._notation.decimal]
        numbers += [
            x.column for x, task in zip(description.labels, description.tasks, strict=True) if not task.is_binary
        ]
        for name in numbers:
            if any(isinstance(cell, str) and "," in cell for cell in columns.get(folded(name), ())):
                values = self._column(name).numbers(name).tolist()
                columns[folded(name)] = [x if math.isfinite(x) else None for x in values]
        formats = {x.time: x.time_format for x in description.labels if x.time} | {str(description.time): None}
        for name in (x for x, own in formats.items() if not is_pattern(own or self._notation.time_format)):
            if any(isinstance(x, str) and re.match(NUMBERED_DATE, x.strip()) for x in columns.get(folded(name), ())):
                columns[folded(name)] = self._column(name).iso_dates(name).to_pylist()
        rows = zip(*columns.values(), strict=True)
        return [{name: cell for name, cell in zip(columns, row, strict=True) if cell is not None} for row in rows]

    def _column(self, name: str) -> Chunk:
        return column_of(self._table, name, self._notation)


def events_of(featuriser: Featuriser, entries: Sequence[str]) -> Featurised | None:
    """Returns one user's events. Of an impression that was posted again with other outcomes, the last entry counts."""
    description, history = featuriser.description, featuriser.description.history
    if not (entries and history):
        return None
    is_read = {"events": history.events, "impressions": history.from_impressions}
    # An entry lacks its empty cells, and any column that is newer than it.
    keys = [name for table in description.tables for name in table.key]
    columns = [*history.features, *_outcome_columns(description), *keys, *filter(None, [history.engagement])]
    absent = dict.fromkeys(map(folded, columns))
    absent |= {folded(label.column): 0 for label in description.labels if label.column}
    latest = {
        (table, count, _identity(description, table, row)): (table, absent | row)
        for table, count, row in json.loads(f"[{','.join(entries)}]")
        if is_read[table]
    }
    return _featurised(featuriser, list(latest.values()))


def _featurised(featuriser: Featuriser, rows: list[tuple[str, Row]]) -> Featurised | None:
    """Rows of several requests may spell cells in ways that cannot share a column. Those are read apart."""
    try:
        events, impressions = ([row for own, row in rows if own == table] for table in _TABLES)
        return featuriser.events(events, impressions)
    except InputError as error:
        if len(rows) == 1:
            raise MisfitError(
                f"The model cannot read an event that was posted for this user ({error}) "
                "A model with other columns needs --states of its own."
            ) from None
    return in_time_order([_featurised(featuriser, part) for part in (rows[: len(rows) // 2], rows[len(rows) // 2 :])])


def _identity(description: Description, table: str, row: Row) -> str:
    later = set(map(folded, _outcome_columns(description))) if table == "impressions" else ()
    return json.dumps({name: cell for name, cell in row.items() if name not in later}, sort_keys=True)


def _outcome_columns(description: Description) -> list[str]:
    labels = [column for label in description.labels for column in (label.column, label.time) if column]
    return labels + list(description.history.outcomes if description.history else ())
