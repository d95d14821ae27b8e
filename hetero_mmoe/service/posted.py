"""Posted rows as the entries of users' journals.

An entry has only the cells that the description names, each in one spelling, so that it means the same whatever
rows it is later read with. Other columns are only hashed into its key, so an event id still tells equal rows apart.
"""

import collections
import json
import math
import re
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import xxhash

from hetero_mmoe.data.description import Description, History
from hetero_mmoe.errors import InputError
from hetero_mmoe.service.database import Entry
from hetero_mmoe.serving.featuriser import Featuriser
from hetero_mmoe.tables.chunk import Chunk
from hetero_mmoe.tables.header import folded
from hetero_mmoe.tables.notation import Notation
from hetero_mmoe.tables.objects import ObjectTable
from hetero_mmoe.tables.reader import Source, column_of, open_reader
from hetero_mmoe.tables.survey import NUMBERED_DATE
from hetero_mmoe.tables.times import DAY, is_pattern

Row = dict[str, Any]
TABLES = "events", "impressions"
_WHOLE_NUMBER = re.compile(r"(-?\d+)\.0+")


class Post(NamedTuple):
    """One posted row."""

    user: int
    spelling: str  # of the user's id
    table: str
    cells: Row  # the described ones
    others: Row
    identity: str  # all that tells it from the user's other events
    outcomes: str

    def entry(self, number: int) -> Entry:
        """`number` counts the equal rows of a request, which are several events."""
        key = digest([self.table, number, self.identity])
        return Entry(key, self.outcomes, compact_json([self.table, self.cells]), self.spelling)


def find_journal_rules(description: Description) -> History | None:
    """Returns what the users' journals hold for a model, if it reads them: for histories, or for item counts alone."""
    return (description.history or description.shown) if description.user else None


def as_entries(
    featuriser: Featuriser, events: list[Row], impressions: list[Row], unknown: collections.Counter[str] | None = None
) -> dict[int, list[Entry]]:
    """Returns the entries by user, if the model can read all the rows. Their unknown ids are added to `unknown`."""
    description = featuriser.description
    rules = find_journal_rules(description)
    if description.shown and not rules:
        raise InputError("Posted rows are kept by user, and the model's description has no `user`.")
    if not rules:
        raise InputError(f"{description.explain_no_events()}, so it has no use for events.")
    if not rules.events:  # then events are impressions, whatever the request calls them
        impressions = events + impressions
        events = []
    latest = time.time_ns() // 1000 + DAY
    lists = zip(TABLES, (events, impressions), strict=True)
    tables = {name: PostedTable(featuriser, name, rows) for name, rows in lists if rows}
    for table in tables.values():
        table.check_users_and_times(latest)
    events, impressions = (tables[name].rows if name in tables else [] for name in TABLES)
    if description.shown and impressions:
        featuriser.read_item_events(None, impressions, latest, unknown)
    featuriser.read_events(events, None if description.shown else impressions, latest, unknown)
    entries = collections.defaultdict(list)
    for table in tables.values():
        seen = collections.Counter[tuple[int, str]]()
        for post in table.posts():
            seen[post.user, post.identity] += 1
            entries[post.user].append(post.entry(seen[post.user, post.identity]))
    return entries


class PostedTable:
    """One list of a request. Its `rows` are flat, and call the described columns as the description does."""

    def __init__(self, featuriser: Featuriser, name: str, rows: Sequence[Row]) -> None:
        self._featuriser = featuriser
        self._description = featuriser.description
        self._name = name
        self._notation = notation_of(self._description, name)
        self._kinds = stored_kinds(self._description, name)
        self._by_folded = {folded(column): column for column in self._kinds}
        self.rows = [self._renamed(row, number) for number, row in enumerate(rows, 1)]

    def check_users_and_times(self, latest: int) -> None:
        """Refuses a row that has no user, or is dated after `latest`."""
        table = ObjectTable(self.rows, self._name)
        user_column = str(self._description.user)
        chunk = column_of(table, user_column, self._notation)
        users = self._featuriser.fingerprint_users(chunk.ids(user_column, is_user=True))
        if not users.all():
            raise chunk.refuse(user_column, int(users.argmin()), "is no user. Fill it, or leave the event out.")
        time_column = str(self._description.time)
        chunk = column_of(table, time_column, self._notation)
        is_ahead = chunk.times(time_column).earliest > latest
        if is_ahead.any():
            raise chunk.refuse(time_column, int(is_ahead.argmax()), "is over a day from now. Mend it.")

    def posts(self) -> Iterator[Post]:
        given = {column: [row.get(column) for row in self.rows] for column in self._kinds}
        source = Source(self._name, notation=self._notation, table=ObjectTable(given, self._name))
        (chunk,) = open_reader(source).read(list(given))
        stored = {}
        compared = {}
        for column, kind in self._kinds.items():
            if kind == "time":
                stored[column], compared[column] = self._times(chunk, column, given[column])
            else:
                stored[column] = compared[column] = _CANONICAL[kind](chunk, column)
            if kind == "id":
                compared[column] = self._featuriser.respell(column, pa.array(stored[column], pa.string())).to_pylist()
        user_column = str(self._description.user)
        del compared[user_column]  # so that an entry keeps its key when it moves to another user's journal
        spellings = stored[user_column]
        users = self._featuriser.fingerprint_users(pa.array(spellings, pa.string())).tolist()
        later = set(outcome_columns(self._description)) if self._name == "impressions" else set()
        for i, row in enumerate(self.rows):
            others = {folded(column): cell for column, cell in row.items() if column not in self._kinds}
            fixed = {self._stored_name(x): cells[i] for x, cells in compared.items() if x not in later}
            outcomes = {self._stored_name(x): compared[x][i] for x in later}
            cells = {self._stored_name(x): cells[i] for x, cells in stored.items() if cells[i] is not None}
            # Described or not, a cell is hashed alike, so a model with more columns still knows a retry.
            identity = compact_json(_spelled(others | fixed))
            spelling = str(spellings[i] or "")
            yield Post(users[i], spelling, self._name, cells, others, identity, digest(_spelled(outcomes)))

    def _times(self, chunk: Chunk, column: str, given: list[Any]) -> tuple[list[Any], list[int | None]]:
        """Returns the cells to store, whose spelling says how exact they are, and the instants that they begin at."""
        formats = {label.time: label.time_format for label in self._description.labels}
        time_format = formats.get(column) or self._notation.time_format
        times = chunk.times(column, False, time_format)
        has_numbered_dates = any(isinstance(cell, str) and re.match(NUMBERED_DATE, cell.strip()) for cell in given)
        if has_numbered_dates and not is_pattern(time_format):  # the other rows may be what tells day from month
            given = chunk.iso_dates(column).to_pylist()
        return _where(times.span > 0, given), _where(times.span > 0, times.earliest.tolist())

    def _renamed(self, row: Row, number: int) -> Row:
        flat = dict(self._flattened(row))
        renamed = {}
        for name, cell in flat.items():
            column = self._by_folded.get(folded(name), name)
            if name in self._kinds or column in flat:  # an exact name wins
                column = name
            if column in renamed:
                raise InputError(f"{self._name}, row {number} has 2 columns called {column!r}. Rename all but one.")
            renamed[column] = cell
        return renamed

    def _flattened(self, record: Row, prefix: str = "") -> Iterator[tuple[str, Any]]:
        """Yields cells by their dotted names. Of a list of records, only the described fields become columns."""
        for key, cell in record.items():
            name = prefix + key
            if isinstance(cell, dict):
                yield from self._flattened(cell, f"{name}.")
                continue
            yield name, cell
            inner = (
                [x for x in self._kinds if folded(x).startswith(f"{folded(name)}.")] if isinstance(cell, list) else []
            )
            if inner and cell:
                table = ObjectTable([{name: cell}], self._name)
                described = (at for at, column in enumerate(table.columns) if folded(column) in self._by_folded)
                yield from ((table.columns[at], table.cells(at)[0]) for at in described)
            else:
                yield from ((column, []) for column in inner)

    def _stored_name(self, column: str) -> str:
        """Names are folded, for a later description that writes them otherwise, unless two differ only in case."""
        return folded(column) if len(self._by_folded) == len(self._kinds) else column


def notation_of(description: Description, table: str) -> Notation:
    events = description.history and description.history.events
    return (events if events and table == "events" else description.impressions).notation


def stored_kinds(description: Description, table: str) -> dict[str, str]:
    """Returns the columns that are stored of a table's rows, and how each is read. Of two roles, the later counts."""
    history = find_journal_rules(description)
    assert history is not None
    fields = [*(description.features if table == "impressions" else history.features), *history.outcomes]
    kinds = {name: description.kinds[name] for name in [*fields, *history.features]}
    if table == "impressions":
        for task, label in zip(description.tasks, description.labels, strict=True):
            if label.at_least is not None or not task.is_binary:
                kinds[label.column] = "number"
            elif label.column and kinds.get(label.column) != "number":
                kinds[label.column] = "class" if label.positive else "label"
            if label.time:
                kinds[label.time] = "time"
    elif history.engagement:
        kinds[history.engagement] = "id"
    kinds |= {name: "id" for side in description.tables for name in side.key}
    kinds.pop("", None)  # a `next_item` task has no label
    return kinds | {str(description.user): "user", str(description.time): "time"}


def outcome_columns(description: Description) -> list[str]:
    labels = [column for label in description.labels for column in (label.column, label.time) if column]
    return labels + list(description.history.outcomes if description.history else ())


def compact_json(value: Any) -> str:
    return json.dumps(value, sort_keys=True, separators=(",", ":"))


def digest(value: Any) -> str:
    return xxhash.xxh3_64_hexdigest(compact_json(value).encode())


def _spelled(cell: Any) -> Any:
    """Returns a cell with its numbers as text, so that 7, "7" and 7.0 are equal. A record loses its empty cells."""
    if isinstance(cell, dict):
        return {key: _spelled(value) for key, value in cell.items() if value not in (None, "")}
    if isinstance(cell, list):
        return [_spelled(item) for item in cell]
    text = cell.strip() if isinstance(cell, str) else json.dumps(cell)
    whole = _WHOLE_NUMBER.fullmatch(text)
    return whole[1] if whole else text


def _where(is_given: np.ndarray, cells: Sequence[Any]) -> list[Any]:
    return [cell if given else None for cell, given in zip(cells, is_given, strict=True)]


def _numbers(values: np.ndarray) -> list[float | None]:
    return [None if math.isnan(value) else value for value in values.tolist()]


def _lists(items: Any, counts: np.ndarray, is_given: np.ndarray) -> list[list[Any] | None]:
    flat = items.tolist()
    ends = np.cumsum(counts).tolist()
    return _where(is_given, [flat[end - count : end] for end, count in zip(ends, counts.tolist(), strict=True)])


_CANONICAL: dict[str, Callable[[Chunk, str], list[Any]]] = {
    "user": lambda chunk, column: chunk.ids(column, is_user=True).to_pylist(),
    "id": lambda chunk, column: chunk.ids(column).to_pylist(),
    "class": lambda chunk, column: chunk.classes(column).to_pylist(),
    "number": lambda chunk, column: _numbers(chunk.numbers(column)),
    "label": lambda chunk, column: _numbers(chunk.labels(column, (), None)),
    "ids": lambda chunk, column: _lists(*chunk.id_lists(column)),
    "vector": lambda chunk, column: _lists(*chunk.vectors(column)),
}
