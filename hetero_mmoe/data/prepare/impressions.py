"""Stages labelled impressions, and stores them split by split with their histories' ranges."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int64

from hetero_mmoe.activity import doing
from hetero_mmoe.data import ids
from hetero_mmoe.data.arrays import ArrayFolder, Columns
from hetero_mmoe.data.clock import format_time, hour_and_weekday
from hetero_mmoe.data.description import Description
from hetero_mmoe.data.history import find_visible_range
from hetero_mmoe.data.labels import read_labels, read_weight_and_truth
from hetero_mmoe.data.prepare.events import EventReader
from hetero_mmoe.data.prepare.list_timelines import TimelineWriter
from hetero_mmoe.data.prepare.row_clusters import drop_row_numbers
from hetero_mmoe.data.prepare.row_source import find_row_source
from hetero_mmoe.data.prepare.rows import RowReader, blank
from hetero_mmoe.data.prepare.splits import ALL_ROWS, SplitRule, impression_sources
from hetero_mmoe.data.prepare.staging import Staging
from hetero_mmoe.data.prepare.time_reader import LabelTimes
from hetero_mmoe.data.prepare.zones import check_zone
from hetero_mmoe.data.store import SPLITS
from hetero_mmoe.errors import InputError
from hetero_mmoe.hashing import scramble
from hetero_mmoe.tables import cells
from hetero_mmoe.tables.chunk import Chunk

SplitRanges = dict[str, list[int]]  # each split's first row and end


class Staged(NamedTuple):
    rows: list[int]  # of each table of impressions
    unmet: list[list[str]]  # for each task, the `positive` values that no row has


def stage_impressions(
    row_reader: RowReader, database: Staging, event_reader: EventReader, timelines: TimelineWriter | None
) -> Staged:
    description, history = row_reader.description, row_reader.description.history
    outcomes = list(history.outcomes) if history and history.from_impressions else []
    # With an events table, an outcome may be in that table alone.
    own, optional = ([], outcomes) if history and history.events else (outcomes, [])
    window = max(label.window for label in description.labels)
    is_early = history and outcomes and max(history.delay, history.outcome_wait) < window
    if is_early and (names := row_reader.reader(description.impressions).present(outcomes)):
        raise InputError(
            f"{names[0]!r} of an earlier impression could give away a label whose `window` is still open. "
            "Set `history.delay` to at least the window, or leave the column out of `history`."
        )
    required = [description.user, description.weight, description.request, *description.list_columns]
    required += [column for label in description.labels for column in (label.column, label.truth, label.time)]
    unmet = [list(label.positive) for label in description.labels]
    sizes = []
    for number, source in enumerate(impression_sources(description)):
        rows = 0
        for chunk, columns, times in row_reader.read(
            row_reader.reader(source), [*description.features, *description.training_only, *own], required, optional
        ):
            check_zone(description, chunk, str(description.time), times, dates_too=True)
            amounts = read_labels(description, chunk)
            labels = amounts > 0
            for task, label in enumerate(description.labels):
                if label.positive:
                    absent = cells.unmet(chunk.classes(label.column), label.positive)
                    unmet[task] = [value for value in unmet[task] if value in absent]
            label_times = row_reader.times.read_labels(chunk, labels)
            if outcomes:
                _refuse_early_outcomes(description, chunk, columns, labels, label_times)
            if description.impression_rules:
                event_reader.add_impressions(chunk, columns, times, labels, label_times)
            for name in outcomes:
                del columns[description.slot(name)]
            position = np.arange(rows, rows + len(chunk))
            rows += len(chunk)
            columns |= read_weight_and_truth(description, chunk)
            columns |= {f"label{task}": label for task, label in enumerate(labels.T)}
            columns |= {f"known{task}": own.until * labels[:, task] for task, own in label_times.items()}
            columns |= {"source": np.full(len(chunk), number, np.int8), "position": position}
            # Only some stores have the next columns. `amount<i>` is the value of a task that is a number.
            columns |= {f"amount{i}": amounts[:, i] for i, task in enumerate(description.tasks) if not task.is_binary}
            if description.request:
                columns["request"] = row_reader.key(chunk, description.request)
            for name, slot in description.joining_keys.items():  # `key<i>`, of a column that only joins a side table
                columns[slot] = row_reader.key(chunk, name) if name in chunk else blank("id", len(chunk))
            if timelines:
                columns |= timelines.add_chunk(chunk, columns)
            if not description.is_split_by_time:  # a hash of the features, by which copies of a row are found
                columns["content"] = row_reader.hash_content(columns, description.features)
            if not description.time:  # the same, without the features that only number the rows
                columns["unnumbered"] = row_reader.hash_content(columns, drop_row_numbers(description, columns))
            database.insert("impressions", columns | {"lot": lots(columns)})
        sizes.append(rows)
    return Staged(sizes, unmet)


def lots(columns: Columns) -> Float[np.ndarray, " rows"]:
    """Returns each row's number for a random split, from 0 to 1. The rows of a request share theirs."""
    drawn = columns["position"].astype(np.uint64)
    if "request" in columns:
        drawn = np.where(columns["request"] == ids.MISSING, drawn, columns["request"])
    return scramble(drawn) / 2.0**64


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


@doing("Sorting the impressions")
def write_impressions(
    description: Description,
    database: Staging,
    folder: ArrayFolder,
    events: Columns,
    rule: SplitRule,
    select_rows: Callable[[Columns], Columns] = lambda rows: rows,
) -> Int64[np.ndarray, " splits"]:
    """Returns the number of rows in each split. `select_rows` gets each sorted part, and returns what to write."""
    last = description.clock.last if description.clock else 0
    # A training label must be final when validation starts, as it would have to be in production.
    horizons = np.array([last if rule.training_end is None else rule.training_end, last, last])
    windows = np.array([label.window for label in description.labels])
    sizes = np.zeros(len(SPLITS), np.int64)
    order = '"user", time, start' if description.lists else '"user", time'  # so that a timeline's rows lie together
    for columns in database.columns(
        f"SELECT * EXCLUDE (source, position, lot), {rule.expression} AS split FROM impressions "
        f"ORDER BY split, {order}, source, position"
    ):
        split = columns["split"]
        columns["labels"] = np.stack([columns.pop(f"label{task}") for task in range(len(windows))], axis=1)
        # An event with only a date stands at the end of its day, which may be after the horizon.
        columns["final"] = ((windows[:, None] == 0) | (columns["time"] + windows[:, None] <= horizons[split])).T
        for task in (task for task in range(len(windows)) if f"known{task}" in columns):
            known = columns.pop(f"known{task}")
            if rule.training_end is not None:
                columns["final"][:, task] &= (split > 0) | (known <= rule.training_end)
        columns = select_rows(columns)
        sizes += np.bincount(columns.pop("split"), minlength=len(SPLITS))
        folder.append("impressions", columns | derived(description, columns, events))
    return sizes


def find_split_ranges(
    description: Description, sizes: Int64[np.ndarray, " splits"], rule: SplitRule, remark: str = ""
) -> SplitRanges:
    """Refuses a split that has no rows. The message adds the `remark` to the number of rows that there are."""
    has_rows = sizes.any() if rule == ALL_ROWS else sizes.all()
    if not has_rows:
        period = ""
        if description.time and description.clock:
            first = format_time(description.clock.first, description.timezone)
            last = format_time(description.clock.last, description.timezone)
            period = f", from {first} to {last} ({description.timezone})"
        rows = f"{sizes.sum():,} {find_row_source(description).noun}"
        raise InputError(
            f"The split leaves no {SPLITS[sizes.argmin()]} rows: there are {rows}{remark}{period}. Change `split`."
        )
    ends = np.cumsum(sizes).tolist()
    return {name: [end - int(size), end] for name, size, end in zip(SPLITS, sizes, ends, strict=True)}


def derived(description: Description, columns: Columns, events: Columns) -> Columns:
    """Returns the rows' local hours and weekdays, and the ranges of their histories."""
    hour, weekday = hour_and_weekday(columns["time"], description.timezone)
    if description.history:
        history = find_visible_range(events, columns["user"], columns["time"] - description.history.delay)
    elif description.lists:
        history = {"start": columns["start"], "end": columns["end"]}
    else:
        history = dict.fromkeys(("start", "end"), np.zeros(len(hour), np.int64))
    return history | {"hour": hour, "weekday": weekday}
