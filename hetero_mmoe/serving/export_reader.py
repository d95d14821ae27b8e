"""Opens an export of any format version. export.py has the layout."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
import pyarrow.parquet as pq

from hetero_mmoe.config import Config
from hetero_mmoe.data.arrays import ArrayFolder, Columns, read_pools
from hetero_mmoe.data.description import Description, saved
from hetero_mmoe.data.exported_ids import import_known_ids
from hetero_mmoe.data.fitted import Fitted
from hetero_mmoe.errors import InputError
from hetero_mmoe.next_item.pretraining import pretraining_of
from hetero_mmoe.next_item.top_items import Items
from hetero_mmoe.next_item.transitions import Transitions
from hetero_mmoe.serving.engine import Engine
from hetero_mmoe.serving.export import FORMAT_VERSION, ITEM_NAMES, MANIFEST, NEXT_ITEM_PREFIX
from hetero_mmoe.serving.export_functions import ExportFunctions
from hetero_mmoe.serving.exported_model import ExportedModel
from hetero_mmoe.serving.requests import Featuriser, ids_fields
from hetero_mmoe.storage import checksums, files


def open_export(path: Path, notify: Callable[[str], object]) -> tuple[Engine, Featuriser]:
    """`notify` hears of it if the installed JAX refuses the functions, which may be as late as their first call."""
    manifest = files.read_versioned(path / MANIFEST, FORMAT_VERSION)
    try:
        checksums.verify(path, manifest["checksums"], "Copy the export again.")
        return _read_export(path, manifest, notify)
    except (KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{path / MANIFEST} is damaged ({error!r}). Copy the export again.") from None


def _read_export(path: Path, manifest: dict[str, Any], notify: Callable[[str], object]) -> tuple[Engine, Featuriser]:
    folder = ArrayFolder(path, manifest["arrays"])
    description = saved(manifest, path / MANIFEST)
    fitted = Fitted.from_json(manifest["fitted"])

    def read_engine(about: dict[str, Any], prefix: str, model_fitted: Fitted, config: Config | None) -> Engine:
        is_ranker = not (prefix or description.next_item)
        weights = _in_order(folder.read(f"{prefix}params"))
        model = ExportedModel(
            path=path,
            jax_version=manifest["jax"],
            programs=_read_programs(path, manifest, prefix),
            fitted=model_fitted,
            tasks=fitted.tasks(description) if is_ranker else (),
            shapes=[array.shape for array in weights],
            blank=tuple(_in_order(folder.read(f"{prefix}blank"))),
            no_events=dict(zip(about["event_fields"], _in_order(folder.read(f"{prefix}no_events")), strict=True)),
            items=_read_items(folder, description) if not is_ranker else None,
            run=about.get("run"),
            paths=about.get("paths"),
            config=config,
        )
        functions = ExportFunctions(model, notify)

        def score(params: Any, past: Any, *request: Any) -> Any:
            name = f"score_{len(past[1])}" if about["history_length"] else "score"
            return functions.call(name, params, past, *request)

        def advance(params: Any, memory: Any, fields: Any, times: Any, count: Any) -> Any:
            return functions.call(f"advance_{len(times)}", params, memory, fields, times, count)

        return Engine(
            identity=bytes.fromhex(manifest["model"]),
            params=jax.device_put(weights),
            score=score,
            advance=advance if model.blank else None,
            blank=model.blank,
            no_events=model.no_events,
            history_length=about["history_length"],
            ids_fields=ids_fields(model_fitted),
            max_ids=manifest["max_ids"],
            user_vector=functions.get("user_vector"),
            item_vectors=functions.get("item_vectors"),
            items=model.items,
            item_names=pq.read_table(path / ITEM_NAMES)["item"].combine_chunks() if model.items else None,
        )

    engine = read_engine(manifest, "", fitted, None)
    pretraining = pretraining_of(fitted)
    if pretraining:
        next_item = read_engine(manifest["next_item"], NEXT_ITEM_PREFIX, pretraining.fitted, pretraining.config)
        engine = dataclasses.replace(engine, next_item=next_item)
    sides = [folder.read(f"side{number}") for number in range(len(description.tables))]
    pools = read_pools(folder, manifest["longest_cells"], {})
    known_ids = import_known_ids(description, folder, manifest.get("spellings", {}))
    return engine, Featuriser(description, fitted, sides, pools, manifest["max_ids"], exported_ids=known_ids)


def _read_programs(path: Path, manifest: dict[str, Any], prefix: str) -> dict[str, bytes]:
    """Returns the serialised functions of the model whose files start with `prefix`, by the rest of their names."""
    names = [name for name in manifest["checksums"] if name.endswith(".jax")]
    return {
        name.removeprefix(prefix).removesuffix(".jax"): (path / name).read_bytes()
        for name in names
        if name.startswith(NEXT_ITEM_PREFIX) == bool(prefix)
    }


def _read_items(folder: ArrayFolder, description: Description) -> Items | None:
    if not description.recommends:
        return None
    arrays = folder.read("items")
    pairs = folder.read("transitions")
    return Items(
        arrays["ids"],
        arrays["vectors"],
        arrays.get("weights"),
        description.recommends.repeats,
        arrays.get("is_known"),
        Transitions(**pairs) if pairs else None,
        arrays.get("transition_weights"),
    )


def _in_order(columns: Columns) -> list[np.ndarray]:
    return [columns[str(i)] for i in range(len(columns))]
