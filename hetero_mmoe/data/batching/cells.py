"""Turns stored cells into those of a batch."""

import numpy as np

from hetero_mmoe.batch import Field
from hetero_mmoe.data import ids
from hetero_mmoe.data.fitted import Fitted, find_column
from hetero_mmoe.data.store import Log

Cells = dict[str, np.ndarray]
"""By field, an array with a row for each candidate or event."""


def to_device_cells(log: Log, fitted: Fitted, field: Field, stored: np.ndarray, most_ids: int) -> np.ndarray:
    """Returns a field's cells as the model takes them."""
    pool = log.pools.get(find_column(log, field))
    if pool:  # a cell of several values is stored as its place in the pool
        stored = pool.take(stored, most_ids if field.kind == "ids" else field.size)
    if field.kind in ("id", "ids"):
        return ids.halves(fitted.apply_vocabulary(field, stored))
    if field.kind == "index":
        return stored.astype(np.int32)
    return fitted.scale(field, stored)
