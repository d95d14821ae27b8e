"""What the side tables say of an item by itself, with no user or impression to join on."""

from collections import Counter
from typing import Protocol

import numpy as np
from jaxtyping import UInt64

from hetero_mmoe.data import ids
from hetero_mmoe.data.arrays import Columns, Pool
from hetero_mmoe.data.description import Description
from hetero_mmoe.data.prepare.join import Join

LATEST = 2**62  # a time after all others, at which dated side tables give their last rows


class Tables(Protocol):
    """A store, or a model's featuriser."""

    @property
    def description(self) -> Description: ...
    @property
    def sides(self) -> list[Columns]: ...
    @property
    def pools(self) -> dict[str, Pool]: ...


def item_columns(tables: Tables, items: UInt64[np.ndarray, " items"], time: int) -> Columns:
    """Returns, by slot, the items' ids and the features that the side tables give them at `time`."""
    description = tables.description

    def find_keys(column: str) -> np.ndarray | None:
        return items if description.is_item(column) else None

    join = Join(description.tables, tables.sides, find_keys, np.full(len(items), time), Counter())
    columns = {}
    for slot in map(description.slot, description.features):
        column = join.column(slot)
        if column is not None:
            columns[slot] = column
    return columns | {item_slot(description): items}


def item_slot(description: Description) -> str:
    """Returns the name of the stored column that has the items' ids."""
    return description.slot(str(description.item))


def hide_unknown_ids(columns: Columns, slot: str, is_known: np.ndarray) -> Columns:
    """Returns the columns with a missing id for the items that are not known. Only their other fields describe them."""
    return columns | {slot: np.where(is_known, columns[slot], np.uint64(ids.MISSING))}
