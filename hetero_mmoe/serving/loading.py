"""Opens a workdir or an export for requests, with newer copies of its side tables if there are any."""

import dataclasses
from collections.abc import Callable
from pathlib import Path

import numpy as np

from hetero_mmoe.data import ids
from hetero_mmoe.data.catalogue import LATEST, as_known, item_columns
from hetero_mmoe.data.prepare.newer_tables import NewerTables, TableFiles, newer_tables, table_number
from hetero_mmoe.errors import InputError
from hetero_mmoe.serving import export
from hetero_mmoe.serving.engine import Engine
from hetero_mmoe.serving.export_reader import open_export
from hetero_mmoe.serving.requests import Featuriser
from hetero_mmoe.tasks import NOT_A_NUMBER

_ITEMS_AT_A_TIME = 4096


def is_export(path: Path) -> bool:
    return (path / export.MANIFEST).exists()


def opened(
    path: Path, tables: TableFiles | None = None, notify: Callable[[str], object] = lambda _: None
) -> tuple[Engine, Featuriser]:
    if is_export(path):
        engine, featuriser = open_export(path, notify)
    else:
        from hetero_mmoe.serving.live import open_live  # an export does without Flax

        engine, featuriser = open_live(path)
    _check_given(path, featuriser, tables or {})
    if not tables:
        return engine, featuriser
    newer = newer_tables(featuriser, tables, known=featuriser.known_ids)
    for notice in newer.notices:
        notify(notice)
    featuriser = dataclasses.replace(featuriser, sides=newer.sides, pools=newer.pools)
    if engine.next_item:
        return dataclasses.replace(engine, next_item=_with_catalogue(engine.next_item, featuriser, newer)), featuriser
    return _with_catalogue(engine, featuriser, newer), featuriser


def _check_given(path: Path, featuriser: Featuriser, tables: TableFiles) -> None:
    """Refuses an export whose tables of users were not given. Without them, every user would be scored as unknown."""
    description = featuriser.description
    given = {table_number(description, name) for name in tables}
    empty = [number for number, side in enumerate(featuriser.sides) if not len(side["key"])]
    lacking = [export.table_name(description, number) for number in empty if number not in given]
    if lacking:
        flags = " ".join(f"--table={name}=FILE" for name in lacking)
        argument = dict.fromkeys(lacking, "FILE")
        raise InputError(
            f"{path} is an export, which holds no side table that describes users, and its model needs those. "
            f"Pass {flags}, or in Python tables={argument}."
        )


def _with_catalogue(engine: Engine, featuriser: Featuriser, newer: NewerTables) -> Engine:
    if not (old := engine.items):
        return engine
    if engine.item_vectors is None or old.is_known is None:
        raise InputError("This export is too old to take a newer table. Export its workdir again.")
    items, names = newer.catalogue(old.ids, engine.item_names)
    is_known = np.append(old.is_known, False)[ids.positions(old.ids, items)]
    slot = featuriser.description.slot(str(featuriser.description.item))
    vectors, size = np.empty((len(items), old.vectors.shape[1]), np.float32), min(len(items), _ITEMS_AT_A_TIME)
    for at in (np.arange(start, start + size).clip(max=len(items) - 1) for start in range(0, len(items), size)):
        stored = as_known(item_columns(featuriser, items[at], LATEST), slot, is_known[at])
        vectors[at] = engine.item_vectors(engine.params, featuriser.item_cells(stored))
    if not np.isfinite(vectors.sum()):
        raise InputError(NOT_A_NUMBER)
    own = dataclasses.replace(old, ids=items, vectors=vectors, is_known=is_known)
    return dataclasses.replace(engine, items=own, item_names=names)
