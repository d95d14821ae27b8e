"""Hashes of rows by their content. Stores depend on the values, so these must never change."""

from collections.abc import Callable, Iterable, Mapping

import numpy as np
from jaxtyping import Int64, UInt64

from hetero_mmoe.data.arrays import Columns, Pool
from hetero_mmoe.hashing import hash_rows, scramble

_VALUES_OF_A_LIST = 4  # a list or a vector is hashed by its first few values

Hashes = UInt64[np.ndarray, " rows"]
ListHasher = Callable[[Pool, Int64[np.ndarray, " rows"]], Hashes]


def hash_ordered_lists(pool: Pool, cells: Int64[np.ndarray, " rows"]) -> Hashes:
    return hash_rows(pool.take(cells, _VALUES_OF_A_LIST).T)


def hash_unordered_lists(pool: Pool, cells: Int64[np.ndarray, " rows"]) -> Hashes:
    return scramble(pool.take(cells, _VALUES_OF_A_LIST)).sum(axis=1)


def hash_content(rows: Columns, slots: Iterable[str], pools: Mapping[str, Pool], hash_lists: ListHasher) -> Hashes:
    """Returns one hash for all rows that have the same user, the same time and the same values in the `slots`.

    A cell of a list or a vector is only a position in its pool, so it is hashed by the values that it points to.
    """
    columns = (
        hash_lists(pools[slot], rows[slot]) if slot in pools else rows[slot] for slot in ["user", "time", *slots]
    )
    return hash_rows(columns)
