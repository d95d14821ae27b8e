"""Posted rows as the entries of users' journals, and those entries as a model's events.

An entry is the row as it came, so that any later model can read it. A row that is posted again makes the same entry.
"""

import collections
import json
import time
from collections.abc import Sequence
from typing import Any

from hetero_mmoe.data import ids
from hetero_mmoe.data.description import Description
from hetero_mmoe.errors import InputError
from hetero_mmoe.inference.requests import Featurised, Featuriser, in_time_order
from hetero_mmoe.tables.header import folded
from hetero_mmoe.tables.objects import ObjectTable
from hetero_mmoe.tables.reader import column_of
from hetero_mmoe.tables.times import DAY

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
    for table, rows in zip(_TABLES, (events, impressions), strict=True):
        seen = collections.Counter[tuple[int, str]]()
        for user, row in zip(_users(description, table, rows), map(_folded, rows), strict=True):
            seen[key := (user, _identity(description, table, row))] += 1  # a request's equal rows are several events
            found[user].append(json.dumps([table, seen[key], row], sort_keys=True, separators=(",", ":")))
    featuriser.events(events, impressions, latest=time.time_ns() // 1000 + DAY)
    return found


def events_of(featuriser: Featuriser, entries: Sequence[str]) -> Featurised | None:
    """Returns one user's events. Of an impression that was posted again with other outcomes, the last entry counts."""
    description, history = featuriser.description, featuriser.description.history
    if not (entries and history):
        return None
    is_read = {"events": history.events, "impressions": history.from_impressions}
    # Rows that are older than a feature or a task lack its column.
    absent = dict.fromkeys(map(folded, [*history.features, *_outcome_columns(description)]))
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


def _users(description: Description, table: str, rows: list[Row]) -> list[int]:
    if not rows:
        return []
    source = (table == "events" and description.history and description.history.events) or description.impressions
    chunk = column_of(ObjectTable(rows, table), column := str(description.user), source.notation)
    if not (users := ids.fingerprint(chunk.ids(column, is_user=True))).all():
        raise chunk.refuse(column, int(users.argmin()), "is no user. Fill it, or leave the event out.")
    return users.tolist()


def _folded(row: Row) -> Row:
    """Requests may spell a column's name differently, and their rows are read together."""
    return own if len(own := {folded(name): cell for name, cell in row.items()}) == len(row) else row


def _identity(description: Description, table: str, row: Row) -> str:
    later = set(map(folded, _outcome_columns(description))) if table == "impressions" else ()
    return json.dumps({name: cell for name, cell in row.items() if name not in later}, sort_keys=True)


def _outcome_columns(description: Description) -> list[str]:
    labels = [column for label in description.labels for column in (label.column, label.time) if column]
    return labels + list(description.history.outcomes if description.history else ())
