"""What a newer copy of a side table has lost. One whose export broke off, or whose query went wrong, is still valid."""

from typing import NamedTuple

import numpy as np

from hetero_mmoe.data.arrays import Columns
from hetero_mmoe.data.description import Description
from hetero_mmoe.data.prepare.sides import later_keys
from hetero_mmoe.tables.header import folded

_MOST_LOST_SHARE = 0.1  # of the table
_FEW = 2  # rows, keys or cells, which even the smallest table may lose


class Contents(NamedTuple):
    rows: int
    keys: np.ndarray  # distinct
    filled: dict[str, int]  # cells, by folded column


def count_contents(description: Description, number: int, side: Columns) -> Contents:
    columns = {description.slot(name): name for name in description.kinds} | later_keys(description, number)
    filled = {folded(name): _count_filled(side[slot]) for slot, name in columns.items() if slot in side}
    return Contents(len(side["key"]), np.unique(side["key"]), filled)


def describe_losses(before: Contents, now: Contents) -> list[str]:
    """Returns a phrase for each large loss: of rows, of keys, or of a column's cells."""
    losses = []
    if _is_large_loss(before.rows, now.rows, before.rows):
        losses.append(f"has {now.rows:,} rows, down from {before.rows:,}")
    kept = len(np.intersect1d(before.keys, now.keys, assume_unique=True))
    if _is_large_loss(len(before.keys), kept, len(before.keys)):
        losses.append(f"has lost {len(before.keys) - kept:,} of {len(before.keys):,} keys")
    return losses + describe_emptied_columns(before, now)


def describe_emptied_columns(before: Contents, now: Contents) -> list[str]:
    """Shares are compared, so that a table may grow or shrink."""
    losses = []
    for name, filled in now.filled.items():
        earlier = before.filled.get(name, 0)
        expected = earlier * now.rows // max(before.rows, 1)
        if _is_large_loss(expected, filled, now.rows):
            losses.append(f"has {name!r} in {filled:,} of {now.rows:,} rows, down from {earlier:,} of {before.rows:,}")
    return losses


def _is_large_loss(before: int, now: int, size: int) -> bool:
    return now == 0 < before or before - now > max(_MOST_LOST_SHARE * size, _FEW)


def _count_filled(cells: np.ndarray) -> int:
    """A missing number is NaN, and any other missing cell is 0."""
    return int(np.count_nonzero(~np.isnan(cells) if cells.dtype.kind == "f" else cells))
