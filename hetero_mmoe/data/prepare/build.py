"""Builds a log in a folder, out of core: a whole store for training, or rows to be scored."""

import dataclasses
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from jaxtyping import UInt64

from hetero_mmoe.activity import doing
from hetero_mmoe.data.arrays import ArrayFolder, Columns, read_pools
from hetero_mmoe.data.description import Description, History
from hetero_mmoe.data.prepare.earlier import Carrier, Earlier
from hetero_mmoe.data.prepare.events import EventReader, write_events
from hetero_mmoe.data.prepare.findings import Findings, checked_clock, stage_log
from hetero_mmoe.data.prepare.impressions import derived, split_ranges, write_impressions
from hetero_mmoe.data.prepare.rows import RowReader, pool_writer
from hetero_mmoe.data.prepare.sides import check_period, write_sides
from hetero_mmoe.data.prepare.splits import split_rule, staged_timeline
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
        keep_names = name_keeper(database)
        sides = write_sides(RowReader(description, [], pools, keep_names), database, folder)
        row_reader = RowReader(description, sides, pools, keep_names)
        history = description.history
        carrier = Carrier(earlier, description, sides, pools, database) if earlier else None
        keep = carrier.keep_new if carrier else partial(database.insert, "events")
        gatherer = EventReader(row_reader, history, pools, keep) if history else None
        found = stage_log(row_reader, database, gatherer)
        if clock := checked_clock(description, found):
            description = dataclasses.replace(description, clock=carrier.clock(clock) if carrier else clock)
            for table, side in zip(description.tables, sides, strict=True):
                check_period(table, side, clock.first)
        if carrier and gatherer:
            carrier.stage_events(gatherer)
        events = write_events(description, database, folder) if gatherer else {}
        write_names_and_catalogue(description, database, folder, sides)
        if description.recommends and earlier:
            folder.append("delisted", {"items": delisted(description, sides, earlier.store)})
        if description.next_item:
            stage_targets(description, database, events, range(1, len(events["user"])))
        rule = split_rule(description, staged_timeline(database, carrier.until if carrier else None))
        if carrier:
            rule = carrier.stage_rows(rule, description.clock)
            carrier.write_learned(folder)
        sizes = write_impressions(description, database, folder, events, rule, carrier)
    splits = split_ranges(description, sizes, rule, carrier.counts["learned_rows"] if carrier else 0)
    manifest = finish(description, folder, pools.longest, splits, found, earlier.store if earlier else None)
    return manifest | {"carried": carrier and carrier.counts, "earlier_model": earlier and earlier.model}


def name_keeper(database: Staging) -> Callable[[UInt64[np.ndarray, " ids"], pa.Array], None]:
    database.insert("names", {"id": np.zeros(0, np.uint64), "text": pa.array([], pa.string())})
    return lambda fingerprints, texts: database.insert("names", {"id": fingerprints, "text": texts})


def write_names_and_catalogue(
    description: Description, database: Staging, folder: ArrayFolder, sides: list[Columns]
) -> None:
    events = folder.read("events")
    if description.recommends:
        check_engagements(description.recommends, database, events)
    if description.next_item:
        folder.append("catalogue", {"items": all_items(description, events, sides)})
    batches = database.batches("SELECT DISTINCT id, text FROM names ORDER BY id")
    with pq.ParquetWriter(folder.path / NAMES, batches.schema) as writer:
        for batch in batches:
            writer.write_batch(batch)


def finish(
    description: Description,
    folder: ArrayFolder,
    longest: dict[str, int],
    splits: dict[str, list[int]],
    found: Findings,
    earlier: Store | None,
) -> dict[str, Any]:
    """Notes the training items of a folder that has all its rows, and returns what the manifest says of the log."""
    log = Log(description, folder.read("impressions"), folder.read("events"), read_pools(folder, longest, {}))
    doubts = {"unmet_positives": found.impressions.unmet, "other_cases": list(map(sorted, found.impressions.cases))}
    return {
        "arrays": folder.index,
        "longest_cells": longest,
        "splits": splits,
        "item": _write_training_items(log, folder, slice(*splits["train"]), earlier),
        "decimal_commas": found.decimal_commas,
        "clock": description.clock and dataclasses.asdict(description.clock),
        "repeated_hours": found.repeated_hours,
        "untimed_labels": found.untimed_labels,
        "summary": summarise(log, splits, found.unmatched, found.anonymous_events),
        "carried": None,
        "earlier_model": None,
    } | ({} if description.next_item else doubts)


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
