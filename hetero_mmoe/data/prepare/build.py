"""Builds a log in a folder, out of core: a whole store for training, or rows to be scored."""

import dataclasses
import itertools
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from hetero_mmoe.data import clock, ids
from hetero_mmoe.data.arrays import ArrayFolder, Columns
from hetero_mmoe.data.clock import format_time, hour_and_weekday
from hetero_mmoe.data.description import Description, History
from hetero_mmoe.data.history import visible_range
from hetero_mmoe.data.labels import read_labels, read_weight_and_truth
from hetero_mmoe.data.prepare.events import EventReader, write_events
from hetero_mmoe.data.prepare.rows import LabelTimes, RowReader, pool_writer
from hetero_mmoe.data.prepare.sides import check_period, write_sides
from hetero_mmoe.data.prepare.splits import impression_sources, split_rule
from hetero_mmoe.data.prepare.staging import Staging, staging
from hetero_mmoe.data.prepare.summary import summarise
from hetero_mmoe.data.prepare.targets import all_items, check_engagements, stage_targets
from hetero_mmoe.data.store import NAMES, SPLITS, Log, Store
from hetero_mmoe.errors import InputError
from hetero_mmoe.tables import cells
from hetero_mmoe.tables.chunk import Chunk
from hetero_mmoe.tables.notation import Notation
from hetero_mmoe.tables.reader import Reader, Source

_EVEN_WITH_NO_ROWS = {"user": np.uint64, "start": np.int64, "end": np.int64}


def build_store(description: Description, path: Path) -> dict[str, Any]:
    """Fills the empty folder `path`, and returns what the manifest has to say about it."""
    folder = ArrayFolder(path)
    pools = pool_writer(description, folder, {})
    with staging(path) as database:

        def keep_names(fingerprints: np.ndarray, texts: pa.Array) -> None:
            database.insert("names", {"id": fingerprints, "text": texts})

        keep_names(np.zeros(0, np.uint64), pa.array([], pa.string()))
        sides = write_sides(RowReader(description, [], pools, keep_names), database, folder)
        row_reader = RowReader(description, sides, pools, keep_names)
        history = description.history
        gatherer = EventReader(row_reader, history, pools, partial(database.insert, "events")) if history else None
        doubts = {} if description.next_item else _stage_impressions(row_reader, database, gatherer)
        unmatched = {"impressions": row_reader.unmatched.copy()}
        if gatherer and history and history.events:
            gatherer.add_table(history.events)
            unmatched["events"] = row_reader.unmatched - unmatched["impressions"]
        if description.time:
            description = dataclasses.replace(description, clock=(found := _clock(row_reader, database)))
            for table, side in zip(description.tables, sides, strict=True):
                check_period(table, side, found.first)
        events = write_events(description, database, folder) if gatherer else {}
        if description.recommends:
            check_engagements(description.recommends, database, events)
        if description.next_item:
            stage_targets(description, database, events)
            folder.append("catalogue", {"items": all_items(description, events, sides)})
        splits = _write_impressions(description, database, folder, events)
        log = Log(description, folder.read("impressions"), events, pools.pools())
        item = _write_training_items(log, folder, slice(*splits["train"]))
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
    } | doubts


def _clock(row_reader: RowReader, database: Staging) -> clock.Clock:
    table = "events" if row_reader.description.next_item else "impressions"
    if table not in database or not database.row(f"SELECT 1 FROM {table} LIMIT 1"):
        raise InputError(f"{row_reader.description.impressions.path} has no rows with a user.")
    first, last = database.row(f"SELECT min(time), max(time) FROM {table}")
    steps = database.columns(f"SELECT time - ({first}) AS step FROM {table}")
    step = int(np.gcd.reduce([np.gcd.reduce(columns["step"]) for columns in steps]))
    return clock.Clock(first, last, clock.tick(first, step, row_reader.description.timezone), row_reader.rounding)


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
            folder.append("impressions", columns | _derived(description, columns, timeline))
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


def _stage_impressions(row_reader: RowReader, database: Staging, gatherer: EventReader | None) -> dict[str, Any]:
    """Returns, for each task, the `positive` values that no row has, and the rows' other cases of those values."""
    description, history = row_reader.description, row_reader.description.history
    outcomes = list(history.outcomes) if history and history.from_impressions else []
    # With an events table, an outcome may be in that table alone.
    own, optional = ([], outcomes) if history and history.events else (outcomes, [])
    window = max(label.window for label in description.labels)
    is_early = history and outcomes and max(history.delay, history.outcome_wait) < window
    if is_early and (names := Reader(description.impressions).present(outcomes)):
        raise InputError(
            f"{names[0]!r} of an earlier impression could give away a label whose `window` is still open. "
            "Set `history.delay` to at least the window, or leave the column out of `history`."
        )
    required = [description.user, description.weight, description.request]
    required += [column for label in description.labels for column in (label.column, label.truth, label.time)]
    unmet = [list(label.positive) for label in description.labels]
    cases = [set[str]() for _ in description.labels]
    for number, source in enumerate(impression_sources(description)):
        rows = 0
        for chunk, columns, times in row_reader.read(
            source, [*description.features, *description.training_only, *own], required, optional
        ):
            labels = (amounts := read_labels(description, chunk)) > 0
            for task, label in enumerate(description.labels):
                if label.positive:
                    absent, alike = cells.unmet(chunk.classes(label.column), label.positive)
                    unmet[task] = [value for value in unmet[task] if value in absent]
                    cases[task].update(alike)
            label_times = row_reader.label_times(chunk, labels)
            if gatherer and history and history.from_impressions:
                _refuse_early_outcomes(description, chunk, columns, labels, label_times)
                gatherer.add_impressions(chunk, columns, times, labels, label_times)
            for name in outcomes:
                del columns[description.slot(name)]
            position = np.arange(rows, rows := rows + len(chunk))
            columns |= read_weight_and_truth(description, chunk)
            columns |= {f"label{task}": label for task, label in enumerate(labels.T)}
            columns |= {f"known{task}": own.until * labels[:, task] for task, own in label_times.items()}
            columns |= {"source": np.full(len(chunk), number, np.int8), "position": position}
            columns |= {f"amount{i}": amounts[:, i] for i, task in enumerate(description.tasks) if not task.is_binary}
            drawn = position.astype(np.uint64)
            if description.request:  # a random split keeps a request's rows together
                columns["request"] = row_reader.key(chunk, description.request)
                drawn = np.where(columns["request"] == ids.MISSING, drawn, columns["request"])
            database.insert("impressions", columns | {"lot": ids.scramble(drawn) / 2.0**64})
        if not rows:
            raise InputError(f"{source.path} has no rows.")
    return {"unmet_positives": unmet, "other_cases": [sorted(own) for own in cases]}


def _refuse_early_outcomes(
    description: Description, chunk: Chunk, columns: Columns, labels: np.ndarray, label_times: dict[int, LabelTimes]
) -> None:
    """Refuses an outcome that only positive rows have, such as an order's value, if it shows before their `time`."""
    history = description.history
    assert history is not None
    for (task, (written, _)), name in itertools.product(label_times.items(), history.outcomes):
        cells = np.nan_to_num(columns[description.slot(name)])
        is_late = (written.span > 0) & (written.earliest > columns["time"] + max(history.delay, history.outcome_wait))
        if len(usual := np.unique(cells[~labels[:, task]])) == 1 and (telling := is_late & (cells != usual)).any():
            raise chunk.refuse(
                str(description.labels[task].time),
                int(telling.argmax()),
                f"is later than histories would show this row's {name!r}, which gives the label away. Set "
                "`history.delay` to the longest wait for a label, or leave that column out of `history`.",
            )


def _write_impressions(
    description: Description, database: Staging, folder: ArrayFolder, events: Columns
) -> dict[str, list[int]]:
    """Returns the range of rows of each split."""
    rule = split_rule(description, database)
    first, last = (description.clock.first, description.clock.last) if description.clock else (0, 0)
    # A training label must be final when validation starts, as it would have to be in production.
    horizons = np.array([last if rule.training_end is None else rule.training_end, last, last])
    windows = np.array([label.window for label in description.labels])
    sizes = np.zeros(len(SPLITS), np.int64)
    for columns in database.columns(
        f"SELECT * EXCLUDE (source, position, lot), {rule.expression} AS split FROM impressions "
        'ORDER BY split, "user", time, source, position'
    ):
        split = columns.pop("split")
        sizes += np.bincount(split, minlength=len(SPLITS))
        columns["labels"] = np.stack([columns.pop(f"label{task}") for task in range(len(windows))], axis=1)
        columns["final"] = (columns["time"] + windows[:, None] <= horizons[split]).T
        for task in (task for task in range(len(windows)) if f"known{task}" in columns):
            known = columns.pop(f"known{task}")
            if rule.training_end is not None:
                columns["final"][:, task] &= (split > 0) | (known <= rule.training_end)
        folder.append("impressions", columns | _derived(description, columns, events))
    if not sizes.all():
        span = " to ".join(format_time(time, description.timezone) for time in (first, last))
        rows = "events to predict" if description.next_item else "impressions"
        raise InputError(
            f"The split leaves no {SPLITS[sizes.argmin()]} rows: there are {sizes.sum():,} {rows}"
            f"{f', from {span} ({description.timezone})' if description.time else ''}. Change `split`."
        )
    ends = np.cumsum(sizes).tolist()
    return {name: [end - int(size), end] for name, size, end in zip(SPLITS, sizes, ends, strict=True)}


def _derived(description: Description, columns: Columns, events: Columns) -> Columns:
    hour, weekday = hour_and_weekday(columns["time"], description.timezone)
    if description.history:
        history = visible_range(events, columns["user"], columns["time"] - description.history.delay)
    else:
        history = dict.fromkeys(("start", "end"), np.zeros(len(hour), np.int64))
    return history | {"hour": hour, "weekday": weekday}


def _write_training_items(log: Log, folder: ArrayFolder, training: slice) -> str | None:
    """Returns the item column: the one named, else the id, other than the user, with the most values."""
    description = log.description
    choices = [name for name, kind in description.features.items() if kind == "id" and name != description.user]
    if description.history:
        choices = [name for name in choices if name in description.history.features] or choices
    item, items = None, np.zeros(1, np.uint64)
    for name in [description.item] if description.item else choices:
        distinct = np.unique(log.impressions[description.slot(name)][training])
        if item is None or len(distinct) > len(items):
            item, items = name, distinct
    folder.append("training", {"items": items})
    return item


def _write_names(database: Staging, path: Path) -> None:
    batches = database.batches("SELECT DISTINCT id, text FROM names ORDER BY id")
    with pq.ParquetWriter(path, batches.schema) as writer:
        for batch in batches:
            writer.write_batch(batch)
