"""Which past events one candidate attended to, in the words of the user's own tables."""

from typing import Any

import numpy as np

from hetero_mmoe.batch import Field
from hetero_mmoe.data.arrays import Columns
from hetero_mmoe.data.fitted import slot
from hetero_mmoe.data.store import Store
from hetero_mmoe.inference.scoring import Scorer
from hetero_mmoe.inference.task_metrics import Scores
from hetero_mmoe.saved_model import Params
from hetero_mmoe.tables.times import SECOND
from hetero_mmoe.workdir import Workdir

_LONG_ENOUGH = 16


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
    shown = [field for field in workdir.fitted.fields if field.on_event and field.kind in ("id", "ids", "number")]
    cells = {field.name: _texts(store, store.events, field, events) for field in shown}
    ages = (store.impressions["time"][row] - store.events["time"][events]) / SECOND
    return {
        "candidate": {f.name: _texts(store, store.impressions, f, np.array([row]))[0] for f in shown if f.on_candidate},
        "scores": dict(zip([t.name for t in store.description.tasks], scores[row - test.start].tolist(), strict=True)),
        "null_slot": max(1 - float(weights.sum()), 0),
        "events": [
            {"weight": float(weights[i]), "age_s": float(ages[i]), "cells": {name: cells[name][i] for name in cells}}
            for i in range(len(events))
        ],
    }


def _texts(store: Store, table: Columns, field: Field, rows: np.ndarray) -> list[str]:
    name = slot(store, field)
    values = table[name][rows]
    if field.kind == "number":
        return ["" if np.isnan(value) else f"{value:g}" for value in values]
    cells = store.pools[name].take(values, 4) if field.kind == "ids" else values[:, None]
    names = store.names(cells.ravel())
    return [" | ".join(names[item] for item in cell if item in names) for cell in cells.tolist()]
