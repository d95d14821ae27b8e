"""Lifelong counts: how often, and how long ago, the user met each of the candidate's values.

A group is the events that share the candidate's value in one field; group 0 is all the user's events.
A channel is one kind of outcome, such as an order; channel 0 is any event. For each group and channel
there is a decayed sum for each half-life, and then the seconds since the latest event, or -1.
"""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float32, Int64, UInt64

from hetero_mmoe.batch import HALF_LIVES, Field
from hetero_mmoe.data.batching.cells import Cells
from hetero_mmoe.data.batching.totals import NEVER, NO_KEY, Totals
from hetero_mmoe.data.fitted import NUMBER_BINS, Fitted
from hetero_mmoe.hashing import scramble

Counts = Float32[np.ndarray, "rows groups channels scales_and_age"]


def compute_keys(field: Field, cells: np.ndarray) -> UInt64[np.ndarray, "rows K"]:
    """Returns the keys that cells are counted under: one for each bin of a number, and none for a missing value."""
    match field.kind:
        case "id" | "ids":
            ids_per_cell = max(cells[:1].size // 2, 1)
            return np.ascontiguousarray(cells).view("<u8").reshape(len(cells), ids_per_cell)
        case "index":
            keys = cells + 1
        case "number":
            keys = np.nan_to_num(np.rint(cells * (NUMBER_BINS - 1)) + 1)
        case "vector":
            hashes = scramble(scramble(cells) + np.arange(field.size, dtype=np.uint64)[None]).sum(axis=1)
            keys = np.where(np.isnan(cells[:, 0]), np.uint64(NO_KEY), hashes)
    return keys.astype(np.uint64)[:, None]


def compute_channels(fields: Sequence[Field], events: Cells, count: int) -> Float32[np.ndarray, "events channels"]:
    """Returns the events' outcomes: a channel for each common value of an id, and x and 1 - x for a number."""
    channels = [np.ones((count, 1), bool)]
    for field in fields:
        if field.on_candidate:
            continue
        if field.kind == "number":
            numbers = events[field.name][:, None]
            channels += [np.nan_to_num(numbers), np.nan_to_num(1 - numbers)]
        if field.common:
            channels.append(compute_keys(field, events[field.name])[:, :1] == np.array([field.common], np.uint64))
    return np.concatenate(channels, axis=1, dtype=np.float32)


def decay_to(totals: Totals, keys: UInt64[np.ndarray, "rows K"], time: Int64[np.ndarray, " rows"]) -> np.ndarray:
    """Returns one group's counts at each row's time. A cell of several ids gets their mean sums and least age."""
    ages = (time[:, None, None] - totals.latest) / 1e6
    sums = totals.sums * np.exp2(-ages[:, :, :1, None] / np.reshape(HALF_LIVES, (1, 1, 1, -1)))
    means = sums.sum(axis=1) / np.count_nonzero(keys, axis=1).clip(min=1)[:, None, None]
    least_age = np.where((totals.latest != NEVER).any(axis=1), ages.min(axis=1), -1)
    return np.concatenate([means, least_age[..., None]], axis=-1, dtype=np.float32)


def find_counts_shape(fitted: Fitted) -> tuple[int, int, int]:
    """Returns that of one candidate's counts."""
    channels = 1
    for field in fitted.counted:
        if not field.on_candidate:
            channels += 2 if field.kind == "number" else len(field.common)
    return 1 + len(fitted.shared), channels, len(HALF_LIVES) + 1
