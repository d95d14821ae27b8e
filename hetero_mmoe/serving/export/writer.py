"""Writes the `Server` of a workdir as an export."""

import dataclasses
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import jax
import numpy as np

from hetero_mmoe import __version__, imports
from hetero_mmoe.activity import doing
from hetero_mmoe.config import Config
from hetero_mmoe.data.arrays import ArrayFolder
from hetero_mmoe.data.exported_ids import export_known_ids
from hetero_mmoe.data.store import Store
from hetero_mmoe.serving import export
from hetero_mmoe.serving.export.side_tables import write_side_tables
from hetero_mmoe.serving.export.signatures import describe_arguments
from hetero_mmoe.serving.featuriser import Featuriser
from hetero_mmoe.serving.recommender.catalogue import write_catalogue
from hetero_mmoe.serving.runtime import Runtime
from hetero_mmoe.serving.server import Server
from hetero_mmoe.storage import checksums, files, outputs, workdir
from hetero_mmoe.storage.changes import serialise_config


@doing("Exporting")
def write_export(server: Server, path: Path) -> None:
    outputs.check_folder(path)
    with files.atomic(path) as partial:
        partial.mkdir()
        folder = ArrayFolder(partial)
        manifest: dict[str, Any] = {
            "format_version": export.FORMAT_VERSION,
            "release": __version__,
            "jax": jax.__version__,
            "model": server.identity.hex(),
        }
        manifest |= _write_featuriser(server.featuriser, folder)
        first, *others = server.runtimes
        manifest |= _write_network(first, folder, prefix="")
        if others:
            manifest[export.SECOND_NETWORK] = _write_network(others[0], folder, export.SECOND_NETWORK_PREFIX)
        if server.recommender and server.recommender.catalogue:
            write_catalogue(server.recommender.catalogue, folder)
        if server.item_counts:
            server.item_counts.write(folder)
        manifest["arrays"] = folder.index
        manifest["checksums"] = checksums.hash_folder(partial)
        files.write_versioned(partial / export.MANIFEST, manifest)


def export_function(runtime: Runtime, name: str) -> jax.export.Exported:
    arguments = describe_arguments(name, runtime.fitted, runtime.blank_event, runtime.initial_encoder_state)
    jitted: Any = runtime.functions[name]
    return jax.export.export(jitted, platforms=export.PLATFORMS)(runtime.weights, *arguments)


def _write_network(runtime: Runtime, folder: ArrayFolder, prefix: str) -> dict[str, Any]:
    """Writes one network's files, whose names start with `prefix`, and returns its entries of the manifest."""
    assert runtime.config is not None
    for name in runtime.functions:
        (folder.path / f"{prefix}{name}.jax").write_bytes(export_function(runtime, name).serialize())
    _write_numbered(folder, f"{prefix}params", runtime.weights)
    _write_numbered(folder, f"{prefix}blank", runtime.initial_encoder_state)
    _write_numbered(folder, f"{prefix}no_events", runtime.blank_event.values())
    return {
        "history_length": runtime.history_length,
        "event_fields": list(runtime.blank_event),
        "run": _write_config(runtime.config, folder.path),
        "paths": runtime.weight_paths,
    }


def _write_numbered(folder: ArrayFolder, table: str, arrays: Iterable[Any]) -> None:
    folder.append(table, {str(number): np.asarray(array) for number, array in enumerate(arrays)})


def _write_config(config: Config, path: Path) -> dict[str, Any]:
    """Copies the Python files of the user's own layers, and returns what a run.json would say of those and the config.

    It keeps only the sections that shape the network. So an export never needs the user's loss or optimizer, and does
    not show the paths under `imports`, which name people and machines.
    """
    config = Config(data=config.data, model=config.model)
    return {
        "format_version": workdir.FORMAT_VERSION,
        **serialise_config(config),
        "imports": imports.save(config.model.users_kinds, path / export.CODE_FOLDER),
    }


def _write_featuriser(featuriser: Featuriser, folder: ArrayFolder) -> dict[str, Any]:
    """Writes the side tables and the known ids, and returns the featuriser's entries of the manifest."""
    assert isinstance(featuriser.log, Store)
    description = featuriser.description
    write_side_tables(featuriser, folder)
    spellings = export_known_ids(featuriser.log, folder)
    fitted = dataclasses.replace(featuriser.fitted, training_only={})  # which lists common ids, and no request reads
    return {
        "max_ids": featuriser.max_ids,
        "description": strip_folders(description.written),
        "clock": dataclasses.asdict(description.clock) if description.clock else None,
        "has_zone": description.has_zone,
        "left_out": description.left_out,
        "fitted": fitted.to_json(),
        "spellings": spellings,
        "longest_cells": {slot: pool.longest for slot, pool in featuriser.pools.items()},
    }


def strip_folders(written: dict[str, Any]) -> dict[str, Any]:
    """Returns a description with its files' names alone, since folders name people and machines, and with no split."""
    stripped = {key: value for key, value in written.items() if key != "split"}
    for key in ("impressions", "tables"):
        if key in stripped:
            stripped[key] = _strip_folder(stripped[key])
    history = stripped.get("history")
    if isinstance(history, dict) and "events" in history:
        stripped["history"] = history | {"events": _strip_folder(history["events"])}
    return stripped


def _strip_folder(table: Any) -> Any:
    """A description gives a table as a path, as a mapping with a `path`, or as a list of those."""
    if not table:
        return table
    if isinstance(table, list):
        return [_strip_folder(entry) for entry in table]
    if isinstance(table, dict):
        return table | {"path": _strip_folder(table["path"])}
    return f"./{Path(table.rstrip('*')).name}"
