"""Tells copies from people who are equal by chance, as dormant customers with a few coarse columns are.

Where chance makes equal rows, it also makes rows that differ in just one column. A copy has few such neighbours.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int, UInt64

from hetero_mmoe.campaign.features import ColumnValues
from hetero_mmoe.clusters import NO_KEY, Keys
from hetero_mmoe.hashing import hash_rows, scramble

Hashes = UInt64[np.ndarray, "columns rows"]
Flags = Bool[np.ndarray, " rows"]

_FEWEST_COPIED = 10
_FEWEST_PAIRS, _MOST_PAIRS = 20, 1000  # of rows, to show that one column follows from another


class Repeats(NamedTuple):
    """Counts of the distinct rows that occur more than once."""

    found: int
    by_chance: float

    @property
    def surplus(self) -> float:
        return self.found - self.by_chance

    @property
    def are_copies(self) -> bool:
        return self.surplus >= max(_FEWEST_COPIED, self.found / 3)


def count_repeats(cells: ColumnValues) -> Repeats:
    _, first_rows, sizes = np.unique(hash_rows(cells), return_index=True, return_counts=True)
    salts = scramble(np.arange(len(cells)))[:, None]
    cell_hashes = _drop_dependent_columns(scramble(scramble(cells[:, first_rows]) ^ salts))
    row_hashes = cell_hashes.sum(axis=0)
    is_repeated = sizes > 1
    chance = np.zeros(len(sizes))
    for column in cell_hashes:
        # If the column is independent of the rest, a row's neighbours times the odds of its value are its equals.
        neighbours = _count_others(row_hashes - column)
        with_value = _count_others(column)
        odds = with_value / np.maximum(len(sizes) - 1 - with_value, 1)
        chance = np.maximum(chance, neighbours * odds)
        # Repeated rows that differ from each other in this column alone are as coarse as it is.
        repeated_neighbours = _count_others((row_hashes - column)[is_repeated])
        chance[is_repeated] = np.maximum(chance[is_repeated], repeated_neighbours / len(repeated_neighbours))
    return Repeats(int(is_repeated.sum()), float(np.minimum(chance, 1).sum()))


def find_extra_rows(twins: Keys) -> Flags:
    """Returns the rows that have the key of an earlier row."""
    is_extra = twins != NO_KEY
    is_extra[np.unique(twins, return_index=True)[1]] = False
    return is_extra


def find_oversampled_class(
    labels: Float[np.ndarray, " rows"], twins: Keys, count_among: Callable[[Flags], Repeats]
) -> Flags | None:
    """Returns the rows of the rarer class, if many of them were copied and next to none of the other class."""
    is_original = ~find_extra_rows(twins)
    rarer, commoner = sorted((labels == 0, labels == 1), key=lambda rows: (rows & is_original).sum())
    if 3 * np.count_nonzero(twins[rarer & is_original]) <= (rarer & is_original).sum():
        return None
    repeats = count_among(rarer)
    if repeats.are_copies and count_among(commoner).surplus <= repeats.surplus / 20:
        return rarer
    return None


def _drop_dependent_columns(cells: Hashes) -> Hashes:
    """A plan's price follows from the plan. Rows that differ in both differ in one thing only."""
    is_kept = np.ones(len(cells), bool)
    for column, values in enumerate(cells):
        _, first_rows, group = np.unique(values, return_index=True, return_inverse=True)
        later = np.flatnonzero(first_rows[group] != np.arange(len(values)))[:_MOST_PAIRS]
        if is_kept[column] and len(later) >= _FEWEST_PAIRS:
            is_kept &= (cells[:, later] != cells[:, first_rows[group[later]]]).any(axis=1)
            is_kept[column] = True
    return cells[is_kept]


def _count_others(hashes: Keys) -> Int[np.ndarray, " rows"]:
    _, group, sizes = np.unique(hashes, return_inverse=True, return_counts=True)
    return sizes[group] - 1
