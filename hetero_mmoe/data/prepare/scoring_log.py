"""Builds the log that a trained model is to score, from new rows, events and side tables."""

import contextlib
import dataclasses
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from hetero_mmoe.activity import doing
from hetero_mmoe.data.arrays import ArrayFolder
from hetero_mmoe.data.description import Description, History
from hetero_mmoe.data.fitted import Fitted
from hetero_mmoe.data.item_counts.settings import describe_as_counted
from hetero_mmoe.data.known_ids import KnownIds, known_ids, with_side_keys
from hetero_mmoe.data.labels import has_labels
from hetero_mmoe.data.prepare.events import EventReader, write_events
from hetero_mmoe.data.prepare.impressions import derived
from hetero_mmoe.data.prepare.list_timelines import TimelineWriter
from hetero_mmoe.data.prepare.newer_tables import TableFiles, newer_tables
from hetero_mmoe.data.prepare.rows import RowReader, pool_writer
from hetero_mmoe.data.prepare.staging import staging
from hetero_mmoe.data.prepare.table_ids import AS_A_FLAG, Respeller, candidate_columns, event_columns, match_tables
from hetero_mmoe.data.store import Log, Store
from hetero_mmoe.data.unknown_ids import describe_unknown
from hetero_mmoe.errors import InputError
from hetero_mmoe.storage import files
from hetero_mmoe.tables.frames import Location
from hetero_mmoe.tables.notation import Notation
from hetero_mmoe.tables.reader import Reader, Source

_EVEN_WITH_NO_ROWS = {"user": np.uint64, "start": np.int64, "end": np.int64}
NameListener = Callable[[np.ndarray, pa.Array], object]  # takes fingerprints and their text


class ScoringLog(NamedTuple):
    log: Log
    notices: list[str]
    respeller: Respeller  # of the tables that were read, and of the table of users


@contextlib.contextmanager
def open_scoring_log(
    store: Store,
    fitted: Fitted,
    candidates: Location,
    events: Sequence[Location] | None,
    tables: TableFiles,
    notation: Notation,
    notify: Callable[[str], object],
    on_names: NameListener | None = None,
) -> Iterator[Log]:
    """Yields candidates as a log for the model of `store`. Its arrays are in scratch files, which end with the block.

    Histories come from the tables `events`, so with an empty list nobody has one. With None they are the store's.
    `tables` are newer copies of side tables, and `notify` hears of doubtful input.
    """
    known = known_ids(store)
    newer = newer_tables(store, tables, notation, known)
    description = describe_as_counted(store.description, fitted)
    base = dataclasses.replace(store, description=description, sides=newer.sides, pools=newer.pools)
    with files.scratch() as scratch:
        log, notices, _ = build_for_scoring(base, known, candidates, events, notation, scratch, on_names=on_names)
        for notice in newer.notices + notices:
            notify(notice)
        yield log


@doing("Reading the rows to score")
def build_for_scoring(
    base: Store,
    known: KnownIds,
    candidates: Location | None,
    events: Sequence[Location] | None,
    notation: Notation,
    path: Path,
    users: Source | None = None,
    on_names: NameListener | None = None,
) -> ScoringLog:
    """Unlabelled rows in their input order, with the side tables of `base`, and its events if `events` is None.

    The tables' ids are matched to the `known` ones and to each other, as are those of a table of `users`.
    `on_names` is given the text of the ids that events can hold.
    """
    description = base.description
    history = description.history
    event_tables = _event_tables(base, events or (), notation)
    tables = {source: event_columns(description) for source, _ in event_tables}
    rows = None
    if candidates:
        rows = as_trained(base, description.impressions, candidates, notation)
        rows = dataclasses.replace(rows, blank_rows=description.time is None)
        tables[rows] = sorted({*tables.get(rows, ()), *candidate_columns(description)})
    if users:
        tables.setdefault(users, [str(description.user)])
    renames, notices = match_tables(description, tables, with_side_keys(known, description, base.sides), AS_A_FLAG)
    respeller = Respeller(renames)

    folder = ArrayFolder(path)
    pools = pool_writer(description, folder, base.pools)
    row_reader = RowReader(description, base.sides, pools, on_names, respell=respeller)
    timeline = base.events
    shown = base.shown
    if (history or description.shown) and events is not None:
        with staging(path) as database:
            gatherer = EventReader(row_reader, pools, database.insert, known)
            for source, is_log in event_tables:
                if is_log:
                    gatherer.add_log(source)
                else:
                    gatherer.add_table(source)
            write_events(description, database, folder)
        timeline = folder.read("events")
        shown = folder.read("shown")
        are_logs = [is_log for _, is_log in event_tables]
        if history and history.events and len(set(are_logs)) == 1 and (history.from_impressions or are_logs[0]):
            lacking = "a table of events" if are_logs[0] else "a log of labelled impressions"
            notices.append(f"The model was trained with {lacking} too, and these `events` have none. Give both.")
        for column, count in gatherer.unknown.items():
            notices.append(f"{count:,} events are left out, because training never met their {column!r}.")
        notices += _unmatched(description, row_reader.unmatched, "events")
        notices += describe_unknown(description, known, timeline, pools.pools(), "events")
    folder.append("impressions", {name: np.zeros(0, kind) for name, kind in _EVEN_WITH_NO_ROWS.items()})
    if rows:
        timelines = TimelineWriter(row_reader, folder) if description.lists else None
        reader = row_reader.reader(rows)
        for chunk, columns, _ in row_reader.read(reader, list(description.features), description.list_columns):
            if timelines:
                columns |= timelines.add_chunk(chunk, columns)
            folder.append("impressions", columns | derived(description, columns, timeline))
        if timelines:
            timeline = folder.read("events")
            notices += _unmatched(description, timelines.unmatched, "listed events")
            notices += describe_unknown(description, known, timeline, pools.pools(), "lists")
    log = Log(description, folder.read("impressions"), timeline, pools.pools(), shown=shown)
    notices += _unmatched(description, row_reader.unmatched, "rows")
    notices += describe_unknown(description, known, log.impressions, log.pools, "rows")
    return ScoringLog(log, notices, respeller)


def _event_tables(base: Store, locations: Sequence[Location], notation: Notation) -> list[tuple[Source, bool]]:
    """Returns each table of events, and whether it is a log of labelled impressions."""
    description = base.description
    history = description.history or description.shown
    tables = []
    for location in locations:
        if history is None:
            raise InputError(f"{description.explain_no_events()}, so it has no use for `events`.")
        source = as_trained(base, history.events or description.impressions, location, notation)
        is_log = _is_impression_log(base, history, source)
        if is_log:
            source = as_trained(base, description.impressions, location, notation)
        tables.append((source, is_log))
    return tables


def as_trained(base: Store, trained: Source, location: Location, notation: Notation) -> Source:
    """Returns a new table that is written like one that was `trained` on, but for the settings of `notation`."""
    doubt = Notation(doubt_points=base.manifest.get("decimal_commas", False))
    return Source("", (), notation.over(doubt).over(trained.notation), trained.expected).at(location)


def _unmatched(description: Description, counts: Counter[int], what: str) -> list[str]:
    """Returns notices about the rows that found nothing in a side table since the last call."""
    notices = []
    for number, count in counts.items():
        if count:
            table = description.tables[number]
            key = " and ".join(map(repr, table.key))
            when = " at their time" if table.time else ""
            notices.append(
                f"{count:,} {what} have a {key} that its side table lacks{when}, so that table adds nothing to them."
            )
    counts.clear()
    return notices


def _is_impression_log(base: Store, history: History, source: Source) -> bool:
    if history.events is None or not base.description.impression_rules:
        return history.from_impressions
    reader = Reader(source)
    if history.engagement:
        return not reader.present([history.engagement]) and has_labels(base.description, reader)
    return not base.manifest.get("events_have_labels") and has_labels(base.description, reader)
