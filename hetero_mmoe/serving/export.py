"""A model as a folder of `jax.export` functions, weights and side tables, which runs without Flax.

export.json     the format version, the description, the config, what was fitted, and an index of the arrays
*.jax           `score` for each length of history, and `advance` for each size of piece
*.bin           the weights, a blank memory, known ids and the side tables; for a next-item model, the items' vectors
                a table that describes users has its columns, and no rows
items.parquet   those items' ids
next_item_*     the functions and weights of a ranker's next-item model
imports/        the user's own Python files, which are run only if the functions have to be rebuilt
"""

import dataclasses
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from hetero_mmoe import __version__, imports
from hetero_mmoe.activity import doing
from hetero_mmoe.data.arrays import ArrayFolder
from hetero_mmoe.data.description import Description
from hetero_mmoe.data.exported_ids import export_known_ids
from hetero_mmoe.data.fitted import Fitted
from hetero_mmoe.data.personal import personal_columns, personal_tables
from hetero_mmoe.data.prepare.rows import pool_writer
from hetero_mmoe.data.store import Store
from hetero_mmoe.serving.engine import PIECES, Engine, history_lengths
from hetero_mmoe.serving.exported_model import CODE, PLATFORMS
from hetero_mmoe.serving.requests import Featuriser
from hetero_mmoe.serving.signatures import arguments_of
from hetero_mmoe.storage import checksums, files, outputs, workdir
from hetero_mmoe.tables.header import folded

FORMAT_VERSION = 4
MANIFEST = "export.json"
ITEM_NAMES = "items.parquet"
NEXT_ITEM_PREFIX = "next_item_"
_ITEM_ARRAYS = "ids", "vectors", "weights", "is_known", "transition_weights"


@doing("Exporting")
def write_export(engine: Engine, featuriser: Featuriser, path: Path) -> None:
    outputs.check_folder(path)
    with files.atomic(path) as partial:
        partial.mkdir()
        folder = ArrayFolder(partial)
        assert isinstance(featuriser.log, Store)
        _write_sides(featuriser, personal_tables(featuriser.log), folder)
        about = _write_engine(engine, featuriser.fitted, folder, partial, "")
        if engine.next_item and featuriser.next_item:
            about["next_item"] = _write_engine(
                engine.next_item, featuriser.next_item, folder, partial, NEXT_ITEM_PREFIX
            )
        spellings = export_known_ids(featuriser.log, folder)
        manifest = {
            "format_version": FORMAT_VERSION,
            "release": __version__,
            "jax": jax.__version__,
            "model": engine.identity.hex(),
            **about,
            "max_ids": featuriser.max_ids,
            "description": _without_folders(featuriser.description.written),
            "clock": (clock := featuriser.description.clock) and dataclasses.asdict(clock),
            "has_zone": featuriser.description.has_zone,
            "left_out": featuriser.description.left_out,
            "fitted": dataclasses.replace(featuriser.fitted, training_only={}).to_json(),  # it lists common ids
            "spellings": spellings,
            "arrays": folder.index,
            "longest_cells": {slot: pool.longest for slot, pool in featuriser.pools.items()},
            "checksums": checksums.of_folder(partial),
        }
        files.write_versioned(partial / MANIFEST, manifest)


def _write_engine(engine: Engine, fitted: Fitted, folder: ArrayFolder, path: Path, prefix: str) -> dict[str, Any]:
    """Writes one model's files, whose names start with `prefix`, and returns its entries of the manifest."""
    for name, function, arguments in _functions(engine, fitted):
        exported = jax.export.export(function, platforms=PLATFORMS)(engine.params, *arguments)
        (path / f"{prefix}{name}.jax").write_bytes(exported.serialize())
    groups = {"params": engine.params, "blank": engine.blank, "no_events": list(engine.no_events.values())}
    for table, arrays in groups.items():
        folder.append(prefix + table, {str(i): np.asarray(array) for i, array in enumerate(arrays)})
    if engine.items:
        folder.append("items", {name: x for name in _ITEM_ARRAYS if (x := getattr(engine.items, name)) is not None})
        if engine.items.transitions:
            folder.append("transitions", vars(engine.items.transitions))
        pq.write_table(pa.table({"item": engine.item_names}), path / ITEM_NAMES)
    assert engine.config is not None
    config = dataclasses.replace(engine.config, imports=())
    run = {
        "format_version": workdir.FORMAT_VERSION,
        **workdir.saved_form(config),
        "imports": imports.save(config.model.outside, path / CODE),
    }
    return {
        "history_length": engine.history_length,
        "event_fields": list(engine.no_events),
        "run": run,
        "paths": engine.paths,
    }


def _functions(engine: Engine, fitted: Fitted) -> Iterator[tuple[str, Any, tuple[Any, ...]]]:
    """Yields the functions to export, with their names and their arguments after the weights."""
    functions = {"user_vector": engine.user_vector, "item_vectors": engine.item_vectors}
    functions |= {f"advance_{size}": engine.advance for size in PIECES}
    if engine.history_length:
        functions |= {f"score_{length}": engine.score for length in history_lengths(engine.history_length)}
    else:
        functions["score"] = engine.score
    for name, function in functions.items():
        if function:
            yield name, function, arguments_of(name, fitted, engine.blank, engine.no_events)


def _write_sides(featuriser: Featuriser, personal: list[int], folder: ArrayFolder) -> None:
    """Writes the side tables, and of the pools only their cells. Those that describe users get no rows."""
    pools = pool_writer(featuriser.description, folder, {})
    for number, side in enumerate(featuriser.sides):
        if number in personal:
            columns = {slot: column[:0] for slot, column in side.items()}
        else:
            pooled = {slot: pool for slot, pool in featuriser.pools.items() if slot in side}
            columns = side | {slot: pools.copy(slot, pool, side[slot]) for slot, pool in pooled.items()}
        folder.append(f"side{number}", columns)


def _without_folders(written: dict[str, Any]) -> dict[str, Any]:
    """Returns a description with its files' names alone, since folders name people and machines, and with no split."""

    def shorten(table: Any) -> Any:
        if isinstance(table, list):
            return [shorten(each) for each in table]
        if isinstance(table, dict):
            return table | {"path": shorten(table["path"])}
        return table and f"./{Path(table.rstrip('*')).name}"

    kept = {key: value for key, value in written.items() if key != "split"}
    kept |= {key: shorten(kept[key]) for key in ("impressions", "tables") if key in kept}
    history = kept.get("history")
    if isinstance(history, dict) and "events" in history:
        kept["history"] = history | {"events": shorten(history["events"])}
    return kept


def describe_personal_data(featuriser: Featuriser) -> Iterator[str]:
    """Yields lines that say which tables an export holds, and what its weights have learned of single users."""
    description = featuriser.description
    assert isinstance(featuriser.log, Store)
    personal = personal_tables(featuriser.log)
    for number in range(len(description.tables)):
        name = table_name(description, number)
        if number in personal:
            yield f"It leaves out the table {name}, which describes users. Serve it with --table={name}=FILE."
        else:
            yield f"It holds the table {name}."
    columns = personal_columns(featuriser.log)
    for field in featuriser.fitted.fields:
        if field.name in columns and (field.is_large or field.name == description.user):
            yield f"Its weights have a vector for each {field.name!r}. To do without, train with data.exclude."


def table_name(description: Description, number: int) -> str:
    """Returns what `--table` calls a side table: its file's name where that is plain and unique, else its position."""
    stems = [Path(table.source.path.rstrip("*")).name.partition(".")[0] for table in description.tables]
    stem = stems[number]
    is_unique = [folded(other) for other in stems].count(folded(stem)) == 1
    return stem if is_unique and re.fullmatch(r"[\w-]+", stem) else str(number + 1)
