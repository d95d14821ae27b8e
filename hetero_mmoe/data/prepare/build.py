"""Builds a store in a folder, out of core."""

import dataclasses
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from jaxtyping import UInt64

from hetero_mmoe.data.arrays import ArrayFolder, Columns, read_pools
from hetero_mmoe.data.description import Description
from hetero_mmoe.data.known_ids import KnownIds, known_to, write_known_ids
from hetero_mmoe.data.prepare.events import EventReader, write_events
from hetero_mmoe.data.prepare.findings import Findings, checked_clock, stage_log
from hetero_mmoe.data.prepare.impressions import split_ranges, write_impressions
from hetero_mmoe.data.prepare.leaky_features import choose_left_out, find_leaky_features
from hetero_mmoe.data.prepare.row_clusters import Together, choose_together, count_sets
from hetero_mmoe.data.prepare.rows import RowReader, pool_writer
from hetero_mmoe.data.prepare.sides import check_period, write_sides
from hetero_mmoe.data.prepare.splits import split_rule, staged_timeline
from hetero_mmoe.data.prepare.staging import Staging, staging
from hetero_mmoe.data.prepare.summary import summarise
from hetero_mmoe.data.prepare.table_ids import (
    Place,
    Renames,
    Respeller,
    Spellings,
    build_with_matched_ids,
)
from hetero_mmoe.data.prepare.targets import all_items, check_engagements, delisted, stage_targets
from hetero_mmoe.data.prepare.zones import with_zone
from hetero_mmoe.data.store import NAMES, Log, Store
from hetero_mmoe.data.unknown_ids import describe_log
from hetero_mmoe.warm_start.earlier import Carrier, Earlier
from hetero_mmoe.warm_start.erasure import Eraser


def build_store(
    description: Description, path: Path, earlier: Earlier | None, trained: Store | None = None
) -> dict[str, Any]:
    """Fills the empty folder `path`, and returns what the manifest has to say about it.

    Ids are spelled as in the `earlier` store, or else as in the `trained` one.
    """
    build = partial(_build_store, description, path, earlier)
    return build_with_matched_ids(build, description, path, earlier.store if earlier else trained)


def _build_store(
    description: Description, path: Path, earlier: Earlier | None, renames: Mapping[Place, Renames]
) -> tuple[dict[str, Any], Spellings]:
    folder = ArrayFolder(path)
    respeller = Respeller(renames)
    pools = pool_writer(description, folder, {})
    description = dataclasses.replace(description, clock=earlier.store.description.clock if earlier else None)
    description = with_zone(description, earlier.store.description if earlier else None)
    with staging(path) as database:
        keep_names = name_keeper(database)
        eraser = Eraser(earlier.store, earlier.forget) if earlier else None
        drops = eraser.drops if eraser else None
        side_reader = RowReader(description, [], pools, keep_names, respell=respeller, drops=drops)
        sides = write_sides(side_reader, database, folder)
        row_reader = RowReader(description, sides, pools, keep_names, respell=respeller, drops=drops)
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
        together = choose_together(description, count_sets(description, database))
        timeline = staged_timeline(database, carrier.shares_after if carrier else None)
        rule = split_rule(description, timeline, together.cluster)
        if carrier and eraser:
            carrier.counts |= eraser.write(folder, description)
            rule = carrier.stage_rows(rule, description.clock)
            carrier.write_learned(folder)
        sizes = write_impressions(description, database, folder, events, rule, carrier)
    splits = split_ranges(description, sizes, rule, carrier.counts["learned_rows"] if carrier else 0)
    manifest = finish(description, folder, pools.longest, splits, found, together, earlier)
    manifest |= {"carried": carrier and carrier.counts, "earlier_model": earlier and earlier.model}
    manifest |= {"shares_after": carrier and carrier.shares_after}
    return manifest, respeller.spellings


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
    together: Together,
    earlier: Earlier | None,
) -> dict[str, Any]:
    """Notes the ids of a folder that has all its rows, and returns what the manifest says of the log."""
    log = Log(description, folder.read("impressions"), folder.read("events"), read_pools(folder, longest, {}))
    known = _known_before(description, earlier) if earlier else {}
    write_known_ids(log, folder, known)
    item = _write_training_items(log, folder, slice(*splits["train"]), earlier.store if earlier else None)
    earlier_zone = earlier.store.description.has_zone if earlier and not description.notation.timezone else None
    sides = [folder.read(f"side{i}") for i in range(len(description.tables))]
    leaks = find_leaky_features(log, sides, splits["train"][1], item, together)
    return {
        "arrays": folder.index,
        "longest_cells": longest,
        "splits": splits,
        "item": item,
        "has_copies": together.copies,
        "is_split_by_user": together.users,
        "leaks": {name: leak._asdict() for name, leak in leaks.items()},
        "left_out": choose_left_out(description, leaks, earlier.store.description.left_out if earlier else ()),
        "decimal_commas": found.decimal_commas,
        "clock": description.clock and dataclasses.asdict(description.clock),
        "has_zone": description.has_zone if earlier_zone is None else earlier_zone,
        "coarse_times": sorted(found.coarse_times.items()),
        "repeated_hours": found.repeated_hours,
        "untimed_labels": found.untimed_labels,
        "summary": summarise(log, splits, found.unmatched, found.anonymous_events),
        "id_notices": describe_log(log, known),
        "unmet_positives": found.impressions.unmet,
        "carried": None,
        "earlier_model": None,
        "shares_after": None,
    }


def _known_before(description: Description, earlier: Earlier) -> KnownIds:
    """Returns the ids of the earlier store, without those of the users to forget."""
    erased = earlier.erased_ids | {str(description.user): earlier.forget}
    known = dict(known_to(description, earlier.store))
    for name, column in known.items():
        if name in erased and column.ids is not None:
            known[name] = dataclasses.replace(column, ids=column.ids[~np.isin(column.ids, erased[name])])
    return known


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
