"""Which of their users' events some rows attended to."""

import functools
from typing import Any, NamedTuple

import jax
import numpy as np
from flax.traverse_util import unflatten_dict
from jaxtyping import Float, Int

from hetero_mmoe import compiling
from hetero_mmoe.batch import Batch
from hetero_mmoe.data.batching.batches import Batcher
from hetero_mmoe.data.batching.plain import iterate_rows
from hetero_mmoe.data.store import Log
from hetero_mmoe.model.ranker import Ranker
from hetero_mmoe.storage.saved_model import Params

_MOST_ROWS = 256
_MOST_PAIRS = 2**15  # of a row and an event of its window. Every head has a weight for each


class AttentionWeights(NamedTuple):
    """An entry for each event that a row's encoder weighed: row by row, and within a row the oldest event first."""

    row: Int[np.ndarray, " entries"]
    event: Int[np.ndarray, " entries"]  # its position among the log's events
    weight: Float[np.ndarray, " entries"]  # the mean over the heads


def compute_attention_weights(
    model: Ranker, params: Params, batcher: Batcher, log: Log, rows: Int[np.ndarray, " rows"]
) -> AttentionWeights | None:
    """Returns None if the model reads no events, or if its encoder gives no weights. `batcher` is that of `log`."""
    if not batcher.length:
        return None
    variables = jax.device_put({"params": unflatten_dict(params, sep="/")})
    attend = compiling.jit(functools.partial(_attend, model))
    parts = []
    window = model.config.window if batcher.keeps_state else batcher.length
    for chosen, batch in iterate_rows(batcher, log, rows, int(np.clip(_MOST_PAIRS // window, 1, _MOST_ROWS))):
        weights = attend(variables, batch)
        if weights is None:
            return None
        parts.append(_match_events(log, chosen, batch, np.asarray(weights, float), batcher.keeps_state))
    return AttentionWeights(*(np.concatenate(columns) for columns in zip(*parts, strict=True)))


def _attend(model: Ranker, variables: dict, batch: Batch) -> Float[jax.Array, "B N"] | None:
    """Returns the mean weights over the heads."""
    output: Any = model.apply(variables, batch, explain=True)
    return None if output.attention is None else output.attention.astype(np.float32).mean(axis=1)


def _match_events(
    log: Log, rows: Int[np.ndarray, " B"], batch: Batch, weights: Float[np.ndarray, "B N"], has_state: bool
) -> AttentionWeights:
    """The weights are those of a timeline's positions. With a state, they are those of the latest N events."""
    start = log.impressions["start"][rows]
    end = log.impressions["end"][rows]
    first_event = end - weights.shape[1] if has_state else end - batch.impressions.cutoff
    events = first_event[:, None] + np.arange(weights.shape[1])
    is_in_history = (events >= start[:, None]) & (events < end[:, None])
    row_of_entry = np.broadcast_to(rows[:, None], events.shape)
    return AttentionWeights(row_of_entry[is_in_history], events[is_in_history], weights[is_in_history])
