"""Gives the rows of a log the next-item scores that a ranker reads."""

import dataclasses

import jax
import numpy as np
from flax.traverse_util import unflatten_dict
from jaxtyping import Int

from hetero_mmoe import compiling
from hetero_mmoe.data.fitted import DERIVED, NEXT_ITEM_SCORES, slot
from hetero_mmoe.data.store import Log
from hetero_mmoe.next_item.log_encoder import LogEncoder, distinct_histories, pieces
from hetero_mmoe.next_item.model import next_item_scores
from hetero_mmoe.next_item.pretraining import pretraining_of
from hetero_mmoe.storage.saved_model import best_model
from hetero_mmoe.storage.workdir import NEXT_ITEM, Workdir

_ROWS_IN_A_PART, _ROWS_AT_A_TIME = 2**17, 4096


def with_next_item_scores(workdir: Workdir, log: Log, rows: Int[np.ndarray, " rows"] | None = None) -> Log:
    """Returns the log with those columns, for all its rows or just for `rows`. Earlier rows than `until` get NaN."""
    if not ((pretraining := pretraining_of(workdir.fitted)) and workdir.fitted.reads_next_item_scores and len(log)):
        return log
    encoder, params = LogEncoder(pretraining.config, pretraining.fitted, log), best_model(workdir.path / NEXT_ITEM)
    anchors = jax.device_put(unflatten_dict(params, sep="/")["anchors"])
    compare = compiling.jit(next_item_scores)
    slots = [slot(log, field) for field in pretraining.fitted.fields if field.on_candidate]
    table, found = log.impressions, np.full((len(log), len(NEXT_ITEM_SCORES)), np.nan, np.float32)
    rows = np.arange(len(log)) if rows is None else rows
    rows = rows[table["time"][rows] >= pretraining.until]
    rows = rows[np.argsort(table["start"][rows], stable=True)]
    for part in (rows[at : at + _ROWS_IN_A_PART] for at in range(0, len(rows), _ROWS_IN_A_PART)):
        start, end, history = distinct_histories(table["start"][part], table["end"][part])
        users = encoder.users(params, start, end)
        items = encoder.item_vectors(params, len(part), lambda at, own=part: {x: table[x][own[at]] for x in slots})  # type: ignore[misc]
        for at in pieces(len(part), _ROWS_AT_A_TIME):
            found[part[at]] = compare(users[history[at]], items[at], anchors)
    columns = {DERIVED[name]: column for name, column in zip(NEXT_ITEM_SCORES, found.T, strict=True)}
    return dataclasses.replace(log, impressions=table | columns)
