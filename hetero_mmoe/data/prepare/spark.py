"""The Spark engine of `prepare`. Executors write their parts straight into the store's arrays, on a shared disk.

The driver gets only sizes and findings, from which it tells each task where its rows go.
"""

import bisect
import dataclasses
import itertools
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from hetero_mmoe.activity import doing
from hetero_mmoe.config import Config
from hetero_mmoe.data.batching.log_counts import signature
from hetero_mmoe.data.description import Description
from hetero_mmoe.data.fitted import Fitted, fit
from hetero_mmoe.data.prepare import spark_tasks as tasks
from hetero_mmoe.data.prepare.events import write_blank_event
from hetero_mmoe.data.prepare.findings import checked_clock, merged
from hetero_mmoe.data.prepare.impressions import split_ranges
from hetero_mmoe.data.prepare.sides import check_period
from hetero_mmoe.data.prepare.spark_tasks import Share, Shift, Work
from hetero_mmoe.data.prepare.splits import Timeline, impression_sources, split_rule
from hetero_mmoe.data.store import mapped_store
from hetero_mmoe.errors import InputError
from hetero_mmoe.spark_session import reporting_input_errors
from hetero_mmoe.tables import tfds
from hetero_mmoe.tables.reader import Reader

Result = TypeVar("Result")
_BYTES_IN_A_PART, _ROWS_TO_COUNT = 1 << 27, 1 << 18  # of the log's files, and in one task
_ALL_TIMES = range(-(2**61), 2**61)


def build_store(spark: Any, config: Config, description: Description, path: Path) -> dict[str, Any]:
    """Builds what the local engine does, and adds the lifelong counts that `config` would train with."""
    context, events = spark.sparkContext, description.history and description.history.events
    sources = [*impression_sources(description), *([events] if events else [])]
    if any(source.path.startswith(tfds.PREFIX) for source in sources):
        raise InputError("Spark reads files, and no TFDS dataset. Leave out --engine.")
    readers = {source: Reader(source) for source in dict.fromkeys(sources)}
    tables = [reader.parts for reader in readers.values()]
    size = sum(file.path.stat().st_size for table in tables for file in table)
    parts = max(size // _BYTES_IN_A_PART + 1, context.defaultParallelism)
    with tempfile.TemporaryDirectory(dir=path, ignore_cleanup_errors=True) as scratch, reporting_input_errors():
        work = Work(
            dataclasses.replace(description, clock=None), path.absolute(), Path(scratch).absolute(), parts, {}, {}
        )
        with doing("Spark is reading and joining the files"):
            work = _once(context, tasks.write_side_tables, work)
            count = min(max(map(len, tables)), parts)
            read = context.parallelize(range(count), count).flatMap(partial(tasks.read_files, work, readers, count))
            shuffled = read.partitionBy(parts + 1, int).values()  # Spark keeps what it has shuffled for a second job
            shares = sorted(context.runJob(shuffled, list, [parts]), key=lambda share: share.number)
        found = merged([share.found for share in shares])
        if clock := checked_clock(description, found):
            work = work._replace(description=dataclasses.replace(description, clock=clock))
            for table, side in zip(description.tables, work.sides(), strict=True):
                check_period(table, side, clock.first)
        with doing("Spark is sorting the events"):
            work, rows = _sort(context, work, shares, shuffled)
            work = _once(context, tasks.write_names_and_catalogue, work)
        with doing("Spark is sorting the impressions"):
            work, splits = _write_impressions(context, work, rows)
            manifest = _once(context, tasks.finish, work, splits, found)
        with doing("Spark is counting what each user has met"):
            return _with_counts(context, work._replace(arrays=manifest["arrays"]), manifest, config)


def _sort(context: Any, work: Work, shares: list[Share], shuffled: Any) -> tuple[Work, list[int]]:
    """Writes the pools and the events. Also returns each part's number of impressions."""
    work, shifts = _with_room_for_pools(work, shares)
    if work.longest:
        _each(context, partial(tasks.place_pools, work), list(zip(shares, shifts, strict=True)))
    folder, sizes = work.folder(), np.sum([share.events for share in shares], axis=0)
    if work.description.history:
        write_blank_event(work.description, folder)
        for name in folder.index["events"]:
            folder.reserve("events", name, int(sizes.sum()))
    work, events = work._replace(arrays=folder.index), _ranges(1, sizes)
    sorting = shuffled.mapPartitionsWithIndex(lambda i, rows: [tasks.sort_users(work, shifts, events[i], i, rows)])
    return work, context.runJob(sorting, list, list(range(work.parts)))


def _with_room_for_pools(work: Work, shares: list[Share]) -> tuple[Work, list[Shift]]:
    folder, shifts, longest = work.folder(), [], {}
    rows = np.array([share.found.impressions.rows for share in shares], np.int64)
    for share, earlier_rows in zip(shares, rows.cumsum(axis=0) - rows, strict=True):
        shifts.append(shift := Shift(earlier_rows, {}, {}))
        for slot in work.longest:  # a share's pool starts with a value and an empty cell, which the store has already
            pool = f"pool_{slot}"
            shift.values[slot] = folder.reserve(pool, "values", share.pools.length(pool, "values") - 1)
            first = folder.reserve(pool, "offsets", share.pools.length(pool, "offsets") - 2) - 1
            shift.cells[slot] = work.folder().length(pool, "offsets"), first
    for name, kind in work.description.kinds.items():
        if (slot := work.description.slot(name)) in work.longest:
            widths = sorted({share.longest[slot] for share in shares} - {0})
            if kind == "vector" and len(widths) > 1:
                raise InputError(
                    f"{name!r} has vectors of {widths[0]} numbers in one file, and of {widths[1]} in another."
                )
            longest[slot] = max(widths, default=0)
    return work._replace(arrays=folder.index, longest=longest), shifts


def _write_impressions(context: Any, work: Work, rows: list[int]) -> tuple[Work, dict[str, list[int]]]:
    parts = np.flatnonzero(rows).tolist()

    def rows_until(time: int) -> int:
        return sum(int(np.memmap(tasks.times_path(work, i), np.int64, "r").searchsorted(time, "right")) for i in parts)

    timeline = Timeline(sum(rows), lambda rank: _ALL_TIMES[bisect.bisect(_ALL_TIMES, rank, key=rows_until)])
    rule = split_rule(work.description, timeline)
    sizes = np.array(_each(context, partial(tasks.split_sizes, work, rule), [(i,) for i in parts]))
    splits, ranges = split_ranges(work.description, sizes.sum(axis=0), rule), _ranges(0, sizes.T.ravel())
    places = [(part, ranges[i :: len(parts)]) for i, part in enumerate(parts)]
    entries = _each(context, partial(tasks.write_part, work, rule), places)
    return work._replace(arrays=work.arrays | {"impressions": _whole(entries, sum(rows))}), splits


def _with_counts(context: Any, work: Work, manifest: dict[str, Any], config: Config) -> dict[str, Any]:
    if not (work.description.history and config.model.aggregates) or work.description.next_item:
        return manifest
    fitted: Fitted = _once(context, lambda: fit(mapped_store(work.path, manifest, work.description), config))
    rows = range(work.folder().length("impressions", "user"))
    step = min(_ROWS_TO_COUNT, len(rows) // context.defaultParallelism + 1)
    pieces = [(rows[start : start + step],) for start in rows[::step]]
    entries = _each(context, partial(tasks.count, work, fitted, config.data.max_ids), pieces)
    arrays = work.arrays | {"counts": _whole(entries, len(rows))}
    return manifest | {"arrays": arrays, "counted": signature(fitted, config.data.max_ids)}


def _whole(entries: list[dict[str, Any]], rows: int) -> dict[str, Any]:
    """Returns the index of a table that several tasks have written."""
    assert all(own == entries[0] for own in entries), "The parts' columns differ."
    return {name: entry | {"shape": [rows, *entry["shape"][1:]]} for name, entry in entries[0].items()}


def _ranges(start: int, sizes: np.ndarray) -> list[range]:
    return list(itertools.starmap(range, itertools.pairwise(itertools.accumulate(sizes.tolist(), initial=start))))


def _each(context: Any, task: Callable[..., Result], arguments: Sequence[tuple[Any, ...]]) -> list[Result]:
    return context.parallelize(arguments, len(arguments)).map(lambda own: task(*own)).collect()


def _once(context: Any, task: Callable[..., Result], *arguments: Any) -> Result:
    return _each(context, task, [arguments])[0]
