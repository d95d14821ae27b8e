"""Chooses the ranker's fields by a selection on its training rows."""

import dataclasses
from pathlib import Path

import numpy as np
from jaxtyping import Bool, Float

from hetero_mmoe.batch import Field
from hetero_mmoe.config import Config, DataConfig
from hetero_mmoe.data.fitted import Fitted, find_column
from hetero_mmoe.data.store import Store
from hetero_mmoe.errors import InputError, suggest
from hetero_mmoe.hashing import scramble
from hetero_mmoe.plugins import Stage
from hetero_mmoe.selection.blocks import Block, Reading, labelled
from hetero_mmoe.selection.local import LocalBlocks
from hetero_mmoe.selection.mrmr import Loaded, Selection, choose
from hetero_mmoe.selection.settings import SelectionSettings
from hetero_mmoe.selection.survey import extent_of
from hetero_mmoe.storage import files, outputs
from hetero_mmoe.tasks import list_conditions

SELECTABLE = ("id", "ids", "number")
_BLOCK_ROWS = 1 << 15


class FieldSelection(Stage):
    """Keeps the fields that `data.select` picks, and saves their scores in the workdir."""

    def fit(self, fitted: Fitted, store: Store, config: Config, folder: Path) -> Fitted:
        fitted, selection = select_fields(store, fitted, config.data)
        content = selection.to_json()
        outputs.check_json(folder / "selection.json", content)
        files.write_json(folder / "selection.json", content)
        return fitted


def select_fields(store: Store, fitted: Fitted, config: DataConfig) -> tuple[Fitted, Selection]:
    """Fields of the history stay: their worth is in matching events, which no selection on rows can see.

    Vectors, and the hour and weekday, stay too.
    """
    tasks = [task.name for task in store.description.tasks]
    if (task := config.select.task or tasks[0]) not in tasks:
        raise InputError(f"Config key data.select.task cannot be {task!r}. {suggest(task, tasks)}")
    fields = [field for field in fitted.fields if not field.on_event and field.kind in SELECTABLE]
    if not fields:
        raise InputError("data.select.k has nothing to choose from: all features are vectors or in the history.")
    rows, at = store.rows("train"), tasks.index(task)
    given = store.impressions["labels"][rows][:, list_conditions(store.description.tasks, task)].all(axis=1)
    loaded = loaded_fields(store, fields, at, store.impressions["final"][rows, at] & given, config.max_ids)
    selection = choose(loaded, SelectionSettings(config.select.k, config.select.method))
    dropped = set(loaded.names) - set(selection.features)
    remaining = tuple(field for field in fitted.fields if field.name not in dropped)
    if not any(field.on_candidate for field in remaining):
        raise InputError(f"data.select.k leaves no field: {next(iter(selection.skipped.values()))} Set it to 0.")
    return dataclasses.replace(fitted, fields=remaining), selection


def loaded_fields(
    store: Store, fields: list[Field], task: int, counted: Bool[np.ndarray, " training"], max_ids: int
) -> Loaded:
    """The training rows that are `counted`, with the labels of `task`."""
    reading = Reading(categories=frozenset(i for i, field in enumerate(fields) if field.kind != "number"))

    def block(start: int) -> Block:
        rows = slice(start, min(start + _BLOCK_ROWS, len(counted)))
        values = np.stack([field_values(store, field, rows, max_ids) for field in fields])
        labels = np.where(counted[rows], store.outcomes(rows)[:, task], np.nan)
        return labelled(values, labels, 0, start, reading)

    blocks = LocalBlocks(map(block, range(0, len(counted), _BLOCK_ROWS)), spill=True)
    return Loaded([field.name for field in fields], blocks, extent_of(blocks), [], [])


def field_values(store: Store, field: Field, rows: slice, max_ids: int) -> Float[np.ndarray, " rows"]:
    """Returns a field as one column for mRMR. A cell of `ids` is one category, whatever their order."""
    cells = store.impressions[find_column(store, field)][rows]
    if field.kind == "number":
        return cells.astype(float)
    if field.kind == "ids":
        ids = store.pools[find_column(store, field)].take(cells, max_ids)
        cells = np.where(ids > 0, scramble(ids), 0).sum(axis=1, dtype=np.uint64)
    return np.where(cells > 0, cells >> np.uint64(11), np.nan)
