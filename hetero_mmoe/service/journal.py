"""The rows of users' journals as a model's events."""

import functools
import itertools
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeVar

import numpy as np
from jaxtyping import UInt64

from hetero_mmoe.data.description import Description
from hetero_mmoe.data.item_counts.events import ItemEvents
from hetero_mmoe.data.spelling import as_array
from hetero_mmoe.errors import InputError
from hetero_mmoe.service.posted import Row, find_journal_rules, outcome_columns
from hetero_mmoe.serving.featuriser import Featurised, Featuriser, merge_events
from hetero_mmoe.tables.header import folded

_ROWS_AT_A_TIME = 8192
_Events = TypeVar("_Events")


class MisfitError(InputError):
    """A model cannot read a row that an earlier model took."""


class _Parsed(NamedTuple):
    table: str
    cells: Row


def events_of(featuriser: Featuriser, rows: Sequence[str]) -> Featurised | None:
    """Reads rows of one journal."""
    description = featuriser.description
    if not (rows and description.history):
        return None
    parts = []
    parsed = [row for row in _parse(description, rows) if row.table == "events" or description.history.from_impressions]
    for part in _read_apart(description, functools.partial(featuriser.read_events, with_keys=True), parsed):
        if isinstance(part, InputError):
            raise MisfitError(
                f"The model cannot read an event that was posted for this user ({part}) "
                "A model with other columns needs --states of its own."
            )
        if part and part.user[0] != part.user[-1]:  # a replica with another model has filed two users' rows together
            part = part.select(np.argsort(part.time, stable=True))
        parts.append(part)
    return merge_events(parts)


def read_item_events(
    featuriser: Featuriser, journals: Mapping[int, Sequence[str]]
) -> Iterator[ItemEvents | InputError]:
    """Yields events as those of the users whose journals have them, and an error for each row that cannot be read.

    A call of the featuriser is costly, so it gets the rows of many users.
    """
    rows = list(itertools.chain.from_iterable(journals.values()))
    owners = np.array(list(journals), np.uint64).repeat([len(journal) for journal in journals.values()])
    for start in range(0, len(rows), _ROWS_AT_A_TIME):
        batch = slice(start, start + _ROWS_AT_A_TIME)
        for owner, group in _group_rows(featuriser, _parse(featuriser.description, rows[batch]), owners[batch]):
            for part in _read_apart(featuriser.description, featuriser.read_item_events, group):
                if isinstance(part, InputError):
                    yield part
                elif part:
                    yield part if owner is None else part._replace(user=np.full_like(part.user, owner))


def _parse(description: Description, rows: Sequence[str]) -> list[_Parsed]:
    history = find_journal_rules(description)
    assert history is not None
    # A row lacks its empty cells, and any column that is newer than it.
    keys = [name for table in description.tables for name in table.key]
    columns = [*history.features, *outcome_columns(description), *keys, *filter(None, [history.engagement])]
    absent = dict.fromkeys(map(folded, columns))
    absent |= {folded(label.column): 0 for label in description.labels if label.column}
    return [_Parsed(table, absent | cells) for table, cells in json.loads(f"[{','.join(rows)}]")]


def _group_rows(
    featuriser: Featuriser, rows: list[_Parsed], owners: UInt64[np.ndarray, " rows"]
) -> Iterator[tuple[int | None, list[_Parsed]]]:
    """Yields rows to read in one call, with the user whose journal has them, or None if their own cells tell that.

    They do not if a replica with another model has filed a spelling under another user.
    """
    user_column = folded(str(featuriser.description.user))
    spellings = [str(row.cells.get(user_column, "")) for row in rows]
    is_misfiled = featuriser.fingerprint_users(as_array(spellings)) != owners
    for owner in np.unique(owners[is_misfiled]):
        yield int(owner), list(itertools.compress(rows, is_misfiled & (owners == owner)))

    # Times that are spelled alike come to lie together, so that `_read_apart` separates the spellings in few calls.
    time_column = folded(str(featuriser.description.time))
    others = itertools.compress(rows, ~is_misfiled)
    yield None, sorted(others, key=lambda row: len(repr(row.cells.get(time_column))))


def _read_apart(
    description: Description, read: Callable[[list[Row], list[Row]], _Events], rows: list[_Parsed]
) -> Iterator[_Events | InputError]:
    """Yields the events of some rows at a time, and an error for each row that cannot be read even alone.

    Rows of several requests may spell times in ways that cannot share a column, so a call that fails is split in two.
    """
    history = description.history
    events = [row.cells for row in rows if row.table == "events" and history and history.events]
    impressions = [row.cells for row in rows if row.table == "impressions" and description.impression_rules]
    try:
        yield read(events, impressions)
    except InputError as error:
        if len(rows) == 1:
            yield error
        else:
            yield from _read_apart(description, read, rows[: len(rows) // 2])
            yield from _read_apart(description, read, rows[len(rows) // 2 :])
