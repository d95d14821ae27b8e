"""Builds a log in a folder, out of core: a whole store for training, or rows to be scored."""

import dataclasses
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from hetero_mmoe.activity import doing
from hetero_mmoe.data import clock
from hetero_mmoe.data.arrays import ArrayFolder
from hetero_mmoe.data.description import Description, History
from hetero_mmoe.data.prepare.earlier import Carrier, Earlier
from hetero_mmoe.data.prepare.events import EventReader, write_events
from hetero_mmoe.data.prepare.impressions import derived, stage_impressions, write_impressions
from hetero_mmoe.data.prepare.rows import RowReader, pool_writer
from hetero_mmoe.data.prepare.sides import check_period, write_sides
from hetero_mmoe.data.prepare.staging import Staging, staging
from hetero_mmoe.data.prepare.summary import summarise
from hetero_mmoe.data.prepare.targets import all_items, check_engagements, delisted, stage_targets
from hetero_mmoe.data.store import NAMES, Log, Store
from hetero_mmoe.errors import InputError
from hetero_mmoe.tables.notation import Notation
from hetero_mmoe.tables.reader import Reader, Source

_EVEN_WITH_NO_ROWS = {"user": np.uint64, "start": np.int64, "end": np.int64}


def build_store(description: Description, path: Path, earlier: Earlier | None) -> dict[str, Any]:
    """Fills the empty folder `path`, and returns what the manifest has to say about it."""
    folder = ArrayFolder(path)
    pools = pool_writer(description, folder, {})
    description = dataclasses.replace(description, clock=earlier.store.description.clock if earlier else None)
    with staging(path) as database:

        def keep_names(fingerprints: np.ndarray, texts: pa.Array) -> None:
            database.insert("names", {"id": fingerprints, "text": texts})

        keep_names(np.zeros(0, np.uint64), pa.array([], pa.string()))
        sides = write_sides(RowReader(description, [], pools, keep_names), database, folder)
        row_reader = RowReader(description, sides, pools, keep_names)
        history = description.history
        carrier = Carrier(earlier, description, sides, pools, database) if earlier else None
        keep = carrier.keep_new if carrier else partial(database.insert, "events")
        gatherer = EventReader(row_reader, history, pools, keep) if history else None
        doubts = {} if description.next_item else stage_impressions(row_reader, database, gatherer)
        unmatched = {"impressions": row_reader.unmatched.copy()}
        if gatherer and history and history.events:
            gatherer.add_table(history.events)
            unmatched["events"] = row_reader.unmatched - unmatched["impressions"]
        if description.time:
            found = _clock(row_reader, database)
            description = dataclasses.replace(description, clock=carrier.clock(found) if carrier else found)
            for table, side in zip(description.tables, sides, strict=True):
                check_period(table, side, found.first)
        if carrier and gatherer:
            carrier.stage_events(gatherer)
        events = write_events(description, database, folder) if gatherer else {}
        if description.recommends:
            check_engagements(description.recommends, database, events)
            if earlier:
                folder.append("delisted", {"items": delisted(description, sides, earlier.store)})
        if description.next_item:
            stage_targets(description, database, events)
            folder.append("catalogue", {"items": all_items(description, events, sides)})
        splits = write_impressions(description, database, folder, events, carrier)
        log = Log(description, folder.read("impressions"), events, pools.pools())
        item = _write_training_items(log, folder, slice(*splits["train"]), earlier.store if earlier else None)
        _write_names(database, path / NAMES)
    return {
        "arrays": folder.index,
        "longest_cells": pools.longest,
        "splits": splits,
        "item": item,
        "decimal_commas": row_reader.met_decimal_commas,
        "clock": description.clock and dataclasses.asdict(description.clock),
        "repeated_hours": row_reader.repeated_hours,
        "untimed_labels": gatherer.untimed if gatherer else 0,
        "summary": summarise(log, splits, unmatched, gatherer.anonymous if gatherer else 0),
        "carried": carrier and carrier.counts,
        "earlier_model": earlier and earlier.model,
    } | doubts


def _clock(row_reader: RowReader, database: Staging) -> clock.Clock:
    table = "events" if row_reader.description.next_item else "impressions"
    if table not in database or not database.row(f"SELECT 1 FROM {table} LIMIT 1"):
        raise InputError(f"{row_reader.description.impressions.path} has no rows with a user.")
    first, last = database.row(f"SELECT min(time), max(time) FROM {table}")
    steps = database.columns(f"SELECT time - ({first}) AS step FROM {table}")
    step = int(np.gcd.reduce([np.gcd.reduce(columns["step"]) for columns in steps]))
    return clock.Clock(first, last, clock.tick(first, step, row_reader.description.timezone), row_reader.rounding)


@doing("Reading the rows to score")
def build_for_scoring(
    base: Store, candidates: str | None, events: Sequence[str], notation: Notation, path: Path
) -> tuple[Log, list[str]]:
    """Unlabelled rows in their input order, with the side tables of `base`, and its events if none are given.

    Also returns what the user should be told about them.
    """
    description, like = base.description, partial(as_trained, base, notation=notation)
    history, folder = description.history, ArrayFolder(path)
    pools = pool_writer(description, folder, base.pools)
    row_reader = RowReader(description, base.sides, pools)
    timeline, notices = base.events, list[str]()
    if events:
        if history is None:
            raise InputError("The model was trained without `history`, so it has no use for --events.")
        with staging(path) as database:
            gatherer = EventReader(row_reader, history, pools, partial(database.insert, "events"))
            are_logs = []
            for location in events:
                table = like(history.events or description.impressions, location)
                are_logs.append(_is_impression_log(description, history, table))
                if are_logs[-1]:
                    gatherer.add_log(like(description.impressions, location))
                else:
                    gatherer.add_table(table)
            timeline = write_events(description, database, folder)
        if history.events and history.from_impressions and len(set(are_logs)) == 1:
            lacking = "a table of events" if are_logs[0] else "a log of labelled impressions"
            notices.append(f"The model was trained with {lacking} too, and these histories have none. Repeat --events.")
        notices += _unmatched(row_reader, "events")
    folder.append("impressions", {name: np.zeros(0, kind) for name, kind in _EVEN_WITH_NO_ROWS.items()})
    if candidates:
        source = dataclasses.replace(like(description.impressions, candidates), blank_rows=description.time is None)
        for _, columns, _ in row_reader.read(source, list(description.features), []):
            folder.append("impressions", columns | derived(description, columns, timeline))
    notices += _unmatched(row_reader, "rows")
    return Log(description, folder.read("impressions"), timeline, pools.pools()), notices


def as_trained(base: Store, trained: Source, location: str, notation: Notation) -> Source:
    """Returns a new table that is written like one that was `trained` on, but for the settings of `notation`."""
    doubt = Notation(doubt_points=base.manifest.get("decimal_commas", False))
    return Source(location, (), notation.over(doubt).over(trained.notation), trained.expected)


def _unmatched(row_reader: RowReader, what: str) -> list[str]:
    """Returns notices about the rows that found nothing in a side table since the last call."""
    counts, tables = +row_reader.unmatched, row_reader.description.tables
    row_reader.unmatched.clear()
    return [
        f"{count:,} {what} have a {' and '.join(map(repr, tables[table].key))} that its side table lacks"
        f"{' at their time' * bool(tables[table].time)}, so that table adds nothing to them."
        for table, count in counts.items()
    ]


def _is_impression_log(description: Description, history: History, source: Source) -> bool:
    if history.events is None or not history.from_impressions:
        return history.from_impressions
    reader = Reader(source)
    if history.engagement and reader.present([history.engagement]):
        return False
    return all(reader.present([label.column]) for label in description.labels)


def _write_training_items(log: Log, folder: ArrayFolder, training: slice, earlier: Store | None) -> str | None:
    """Returns the item column: the one named, else the `earlier` store's, else the id with the most values."""
    description = log.description
    choices = [name for name, kind in description.features.items() if kind == "id" and name != description.user]
    if description.history:
        choices = [name for name in choices if name in description.history.features] or choices
    if earlier and earlier.manifest["item"] in choices:
        choices = [earlier.manifest["item"]]
    item, items = None, np.zeros(1, np.uint64)
    for name in [description.item] if description.item else choices:
        distinct = np.unique(log.impressions[description.slot(name)][training])
        if item is None or len(distinct) > len(items):
            item, items = name, distinct
    is_same = earlier and earlier.manifest["item"] == item
    folder.append("training", {"items": np.union1d(items, earlier.training_items) if earlier and is_same else items})
    return item


def _write_names(database: Staging, path: Path) -> None:
    batches = database.batches("SELECT DISTINCT id, text FROM names ORDER BY id")
    with pq.ParquetWriter(path, batches.schema) as writer:
        for batch in batches:
            writer.write_batch(batch)
