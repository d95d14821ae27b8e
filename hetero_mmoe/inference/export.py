"""A model as a folder of `jax.export` functions, weights and side tables, which runs without Flax.

export.json     the format version, the description, what was fitted, and an index of the arrays
*.jax           `score` for each length of history, and `advance` for each size of piece
*.bin           the weights, a blank memory, and the side tables; for a next-item model, the items' vectors
items.parquet   those items' ids
next_item_*     the functions and weights of a ranker's next-item model
"""

import dataclasses
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from hetero_mmoe import __version__, checksums, compiling, files, outputs
from hetero_mmoe.activity import doing
from hetero_mmoe.data.arrays import ArrayFolder, Columns, read_pools
from hetero_mmoe.data.batching.counts import UserCounter
from hetero_mmoe.data.description import saved
from hetero_mmoe.data.fitted import Fitted
from hetero_mmoe.data.prepare.rows import pool_writer
from hetero_mmoe.data.pretraining import pretraining_of
from hetero_mmoe.data.transitions import Transitions
from hetero_mmoe.errors import InputError
from hetero_mmoe.inference.engine import COUNTS, PIECES, Engine, history_lengths
from hetero_mmoe.inference.requests import DTYPES, Featuriser, ids_fields
from hetero_mmoe.inference.top_items import Items

FORMAT_VERSION = 3
MANIFEST = "export.json"
_ITEM_NAMES, _NEXT_ITEM = "items.parquet", "next_item_"
_ITEM_ARRAYS = "ids", "vectors", "weights", "is_known", "transition_weights"
PLATFORMS = ("cpu", "cuda", "tpu")


@doing("Exporting")
def write_export(engine: Engine, featuriser: Featuriser, path: Path) -> None:
    outputs.check_folder(path)
    with files.atomic(path) as partial:
        partial.mkdir()
        folder = ArrayFolder(partial)
        _write_sides(featuriser, folder)
        about = _write_engine(engine, featuriser.fitted, folder, partial, "")
        if engine.next_item and featuriser.next_item:
            about["next_item"] = _write_engine(engine.next_item, featuriser.next_item, folder, partial, _NEXT_ITEM)
        manifest = {
            "format_version": FORMAT_VERSION,
            "release": __version__,
            "jax": jax.__version__,
            "model": engine.identity.hex(),
            **about,
            "max_ids": featuriser.max_ids,
            "description": featuriser.description.written,
            "clock": (clock := featuriser.description.clock) and dataclasses.asdict(clock),
            "fitted": featuriser.fitted.to_json(),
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
        pq.write_table(pa.table({"item": engine.item_names}), path / _ITEM_NAMES)
    return {"history_length": engine.history_length, "event_fields": list(engine.no_events)}


def _functions(engine: Engine, fitted: Fitted) -> Iterator[tuple[str, Any, tuple[Any, ...]]]:
    """Yields the functions to export. The numbers of candidates, and of ids outside a memory, are symbolic."""
    scope = jax.export.SymbolicScope()

    def cells(side: str, count: int | str) -> dict[str, jax.ShapeDtypeStruct]:
        specs = {}
        for i, field in enumerate(fitted.fields):
            if getattr(field, side):
                axes = {"id": "2", "ids": f"ids_{side}_{i}, 2", "vector": str(field.size)}.get(field.kind, "")
                specs[field.name] = jax.ShapeDtypeStruct(
                    jax.export.symbolic_shape(f"{count}, {axes}", scope=scope), DTYPES[field.kind]
                )
        return specs

    candidates = cells("on_candidate", "candidates")
    if fitted.has_counts:
        (rows,) = jax.export.symbolic_shape("candidates", scope=scope)
        candidates[COUNTS] = jax.ShapeDtypeStruct((rows, *UserCounter(fitted).shape), np.float32)
    request, count = (candidates, np.zeros(2, np.int32)), np.int32(0)
    if engine.user_vector:
        yield "user_vector", engine.user_vector, (engine.blank,)
        yield "item_vectors", engine.item_vectors, (candidates,)
    if engine.score and not engine.history_length:
        yield "score", engine.score, (engine.blank, *request)
    for length in history_lengths(engine.history_length):
        past = cells("on_event", length), np.zeros((length, 2), np.int32), count
        yield f"score_{length}", engine.score, (past, *request)
    for size in PIECES if engine.advance else ():
        piece = {name: blank.repeat(size, axis=0) for name, blank in engine.no_events.items()}
        yield f"advance_{size}", engine.advance, (engine.blank, piece, np.zeros((size, 2), np.int32), count)


def _write_sides(featuriser: Featuriser, folder: ArrayFolder) -> None:
    """Writes the side tables, and of the pools only their cells."""
    pools = pool_writer(featuriser.description, folder, {})
    for number, side in enumerate(featuriser.sides):
        cells = {slot: pools.copy(slot, pool, side[slot]) for slot, pool in featuriser.pools.items() if slot in side}
        folder.append(f"side{number}", side | cells)


def open_export(path: Path) -> tuple[Engine, Featuriser]:
    manifest = files.read_versioned(path / MANIFEST, FORMAT_VERSION)
    try:
        checksums.verify(path, manifest["checksums"], "Copy the export again.")
        return _opened(path, manifest)
    except (KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{path / MANIFEST} is damaged ({error!r}). Copy the export again.") from None


def _opened(path: Path, manifest: dict[str, Any]) -> tuple[Engine, Featuriser]:
    folder, description = ArrayFolder(path, manifest["arrays"]), saved(manifest, path / MANIFEST)
    functions = {name[:-4]: _function(path / name, manifest) for name in manifest["checksums"] if name.endswith(".jax")}

    def read_engine(about: dict[str, Any], prefix: str, fitted: Fitted) -> Engine:
        def score(params: Any, past: Any, *request: Any) -> Any:
            name = f"score_{len(past[1])}" if about["history_length"] else "score"
            return functions[prefix + name](params, past, *request)

        def advance(params: Any, memory: Any, fields: Any, times: Any, count: Any) -> Any:
            return functions[f"{prefix}advance_{len(times)}"](params, memory, fields, times, count)

        params, blank, no_events = (_in_order(folder.read(prefix + x)) for x in ("params", "blank", "no_events"))
        engine = Engine(
            identity=bytes.fromhex(manifest["model"]),
            params=jax.device_put(params),
            score=score,
            advance=advance if blank else None,
            blank=tuple(blank),
            no_events=dict(zip(about["event_fields"], no_events, strict=True)),
            history_length=about["history_length"],
            ids_fields=ids_fields(fitted),
            max_ids=manifest["max_ids"],
            user_vector=functions.get(f"{prefix}user_vector"),
            item_vectors=functions.get(f"{prefix}item_vectors"),
            next_item=read_engine(about["next_item"], _NEXT_ITEM, own.fitted)
            if (own := pretraining_of(fitted))
            else None,
        )
        if not (engine.user_vector and description.recommends):
            return engine
        arrays, names = folder.read("items"), pq.read_table(path / _ITEM_NAMES)["item"].combine_chunks()
        items = Items(
            arrays["ids"],
            arrays["vectors"],
            arrays.get("weights"),
            description.recommends.repeats,
            arrays.get("is_known"),
            Transitions(**pairs) if (pairs := folder.read("transitions")) else None,
            arrays.get("transition_weights"),
        )
        return dataclasses.replace(engine, items=items, item_names=names)

    engine = read_engine(manifest, "", fitted := Fitted.from_json(manifest["fitted"]))
    sides = [folder.read(f"side{number}") for number in range(len(description.tables))]
    pools = read_pools(folder, manifest["longest_cells"], {})
    return engine, Featuriser(description, fitted, sides, pools, manifest["max_ids"])


def _function(path: Path, manifest: dict[str, Any]) -> Callable[..., Any]:
    try:
        exported = jax.export.deserialize(bytearray(path.read_bytes()))
        exported.mlir_module()
    except Exception as error:  # what JAX raises depends on how far apart the versions are
        raise InputError(
            f"jax {jax.__version__} cannot read {path}, which jax {manifest['jax']} wrote ({str(error)[:120]}). "
            "Install that version, or export the workdir again."
        ) from None
    return compiling.jit(exported.call)


def _in_order(columns: Columns) -> list[np.ndarray]:
    return [columns[str(i)] for i in range(len(columns))]
