"""A feature of any kind as plain columns of numbers or categories, which is what the tests for leaks take."""

import numpy as np
from jaxtyping import Int64, UInt64

from hetero_mmoe.data import ids
from hetero_mmoe.data.store import Log
from hetero_mmoe.data.tally import count_ids
from hetero_mmoe.leaks.columns import Column

_IDS_OF_A_CELL = 16
_FLAGGED_IDS = 16
_NUMBERS_OF_A_VECTOR = 4


def as_category(fingerprints: UInt64[np.ndarray, " rows"]) -> Column:
    return Column(np.where(fingerprints == ids.MISSING, np.nan, fingerprints >> 12), True)  # 52 bits fit a float


def plain_columns(log: Log, name: str, rows: Int64[np.ndarray, " rows"]) -> list[Column]:
    """Returns an id or a number as one column, a vector as its first numbers, and `ids` as their count and flags."""
    slot = log.description.slot(name)
    cells = log.impressions[slot][rows]
    match log.description.kinds[name]:
        case "number":
            return [Column(cells, False)]
        case "id":
            return [as_category(cells)]
        case "vector":
            numbers = log.pools[slot].take(cells, _NUMBERS_OF_A_VECTOR)
            return [Column(column.astype(float), False) for column in numbers.T]
    pool = log.pools[slot]
    lists = pool.take(cells, min(max(pool.longest, 1), _IDS_OF_A_CELL))
    counts = Column(np.where(cells > 0, pool.lengths(cells), np.nan), False)
    commonest = count_ids([lists]).most_common(_FLAGGED_IDS)
    return [counts, *(Column(1.0 * (lists == np.uint64(common)).any(axis=1), True) for common in commonest)]
