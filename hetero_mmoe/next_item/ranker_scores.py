"""Gives the rows of a log the next-item scores that a ranker reads."""

import dataclasses

import jax
import numpy as np
from flax.traverse_util import unflatten_dict
from jaxtyping import Float32, Int

from hetero_mmoe import compiling
from hetero_mmoe.data.arrays import Columns
from hetero_mmoe.data.fitted import DERIVED, NEXT_ITEM_SCORES, find_column
from hetero_mmoe.data.store import Log
from hetero_mmoe.next_item.anchors import ANCHORS, compute_next_item_scores
from hetero_mmoe.next_item.log_encoder import Histories, LogEncoder, split_into_batches
from hetero_mmoe.next_item.pretraining import read_pretraining
from hetero_mmoe.storage.saved_model import load_best_model
from hetero_mmoe.storage.workdir import NEXT_ITEM, Workdir

_ROWS_IN_A_PART = 2**17  # whose vectors are in memory together
_ROWS_IN_A_BATCH = 4096


def add_next_item_scores(workdir: Workdir, log: Log, rows: Int[np.ndarray, " rows"] | None = None) -> Log:
    """Returns the log with those columns, for all its rows or just for `rows`. Rows before the cut get NaN."""
    pretraining = read_pretraining(workdir.fitted)
    if not (pretraining and workdir.fitted.reads_next_item_scores and len(log)):
        return log
    encoder = LogEncoder(pretraining.config, pretraining.fitted, log)
    params = load_best_model(workdir.path / NEXT_ITEM)
    anchors = jax.device_put(unflatten_dict(params, sep="/")[ANCHORS])
    score_batch = compiling.jit(compute_next_item_scores)
    item_slots = [find_column(log, field) for field in pretraining.fitted.fields if field.on_candidate]

    def score_part(part: Int[np.ndarray, " rows"]) -> Float32[np.ndarray, "rows scores"]:
        def get_columns(positions: np.ndarray) -> Columns:
            return {name: log.impressions[name][part[positions]] for name in item_slots}

        histories, history_of_row = Histories.of_rows(log, part).deduplicate()
        users = encoder.encode_users(params, histories)[history_of_row]
        items = encoder.embed_items(params, len(part), get_columns)
        batches = split_into_batches(len(part), _ROWS_IN_A_BATCH)
        return np.concatenate([score_batch(users[batch], items[batch], anchors) for batch in batches])[: len(part)]

    if rows is None:
        rows = np.arange(len(log))
    rows = rows[log.impressions["time"][rows] >= pretraining.until]
    rows = rows[np.argsort(log.impressions["start"][rows], stable=True)]  # so that a user's rows share a part
    scores = np.full((len(log), len(NEXT_ITEM_SCORES)), np.nan, np.float32)
    for start in range(0, len(rows), _ROWS_IN_A_PART):
        part = rows[start : start + _ROWS_IN_A_PART]
        scores[part] = score_part(part)
    columns = {DERIVED[name]: column for name, column in zip(NEXT_ITEM_SCORES, scores.T, strict=True)}
    return dataclasses.replace(log, impressions=log.impressions | columns)
