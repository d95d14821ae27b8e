"""Turns stored cells into those of a batch."""

import numpy as np

from hetero_mmoe.batch import Field
from hetero_mmoe.data import ids
from hetero_mmoe.data.fitted import Fitted, slot
from hetero_mmoe.data.store import Log


def to_device_cells(log: Log, fitted: Fitted, field: Field, stored: np.ndarray, most_ids: int) -> np.ndarray:
    """Returns a field's cells as the model takes them."""
    pool = log.pools.get(slot(log, field))
    if pool:  # a cell of several values is stored as its place in the pool
        stored = pool.take(stored, most_ids if field.kind == "ids" else field.size)
    if field.kind in ("id", "ids"):
        return ids.halves(fitted.numbered(field, stored))
    if field.kind == "index":
        return stored.astype(np.int32)
    return fitted.scale(field, stored)
