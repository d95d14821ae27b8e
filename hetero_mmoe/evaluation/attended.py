"""Which past events one candidate attended to, in the words of the user's own tables, but with no user named."""

from typing import Any

import numpy as np
from jaxtyping import UInt64

from hetero_mmoe.batch import Field
from hetero_mmoe.data.arrays import Columns
from hetero_mmoe.data.fitted import DERIVED, slot
from hetero_mmoe.data.personal import personal_columns
from hetero_mmoe.data.store import Store
from hetero_mmoe.scoring.scorer import Scorer
from hetero_mmoe.scoring.task_metrics import Scores
from hetero_mmoe.storage.saved_model import Params
from hetero_mmoe.storage.workdir import Workdir
from hetero_mmoe.tables.times import SECOND

_LONG_ENOUGH = 16
_IDS_OF_A_CELL = 4
_SAMPLED_EVENTS = 2**20
_HIDDEN = "(hidden)"


def attended(workdir: Workdir, store: Store, scorer: Scorer, params: Params, scores: Scores) -> dict[str, Any] | None:
    """Returns what the best-scored test row attended to, among the rows with a history worth showing."""
    test = store.rows("test")
    lengths = np.minimum(store.history_lengths(test), min(scorer.batcher.length, _LONG_ENOUGH))
    if workdir.config.model.encoder == "none" or not lengths.any():
        return None
    row = test.start + int(np.where(lengths == lengths.max(), scores[:, 0], -1).argmax())
    if (found := scorer.attention(params, row)) is None:
        return None
    events, by_head = found
    weights = by_head.mean(axis=0)
    personal = personal_columns(store)
    shown = [
        field
        for field in workdir.fitted.fields
        if field.on_event and field.kind in ("id", "ids", "number") and field.name not in personal
    ]
    user = store.impressions["user"][row]
    cells = {field.name: _texts(store, store.events, field, events, user) for field in shown}
    candidate = {
        field.name: _texts(store, store.impressions, field, np.array([row]), user)[0]
        for field in shown
        if field.on_candidate
    }
    ages = (store.impressions["time"][row] - store.events["time"][events]) / SECOND
    return {
        "candidate": candidate,
        "scores": dict(zip([t.name for t in store.description.tasks], scores[row - test.start].tolist(), strict=True)),
        "null_slot": max(1 - float(weights.sum()), 0),
        "events": [
            {"weight": float(weights[i]), "age_s": float(ages[i]), "cells": {name: cells[name][i] for name in cells}}
            for i in range(len(events))
        ],
    }


def _texts(store: Store, table: Columns, field: Field, rows: np.ndarray, user: np.uint64) -> list[str]:
    """Returns the cells of one user's rows. An id that only this user has, such as a device's, would name them."""
    values = table[slot(store, field)][rows]
    if field.kind == "number":
        return ["" if np.isnan(value) else f"{value:g}" for value in values]
    cells = _ids_in(store, field, values)
    names = store.names(cells.ravel())
    if _may_name_a_user(store, field):
        shared = set(np.intersect1d(cells, _ids_of_others(store, field, user)).tolist())
        names = {key: name if key in shared else _HIDDEN for key, name in names.items()}
    return [" | ".join(names[item] for item in cell if item in names) for cell in cells.tolist()]


def _may_name_a_user(store: Store, field: Field) -> bool:
    """Returns False for the engagement, and for a column that the description calls the `item`."""
    return field.name not in DERIVED and not store.description.is_item(field.name)


def _ids_of_others(store: Store, field: Field, user: np.uint64) -> UInt64[np.ndarray, "events ids"]:
    """Returns the field's ids in a sample of the other users' events."""
    sample = slice(None, None, len(store.events["user"]) // _SAMPLED_EVENTS + 1)
    is_other = store.events["user"][sample] != user
    return _ids_in(store, field, store.events[slot(store, field)][sample][is_other])


def _ids_in(store: Store, field: Field, values: np.ndarray) -> UInt64[np.ndarray, "rows ids"]:
    if field.kind == "ids":
        return store.pools[slot(store, field)].take(values, _IDS_OF_A_CELL)
    return values[:, None]
