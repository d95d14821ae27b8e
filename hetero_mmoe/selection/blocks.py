"""A table as blocks of floats, and what an engine does with them. All statistics are written against this."""

import functools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np
from jaxtyping import Bool, Float, Int64, UInt64

from hetero_mmoe.hashing import scramble
from hetero_mmoe.tables.amounts import distinct_units

TARGET = -1  # as a column's number
ROW_BITS = 40  # of a row's id. The higher ones number its file or partition
MOST_SPELLINGS = 1000  # that are kept of a treatment. Only a wrong column has more
_LARGEST = 1e38
_FIRST_ROWS, _FEW_VALUES = 256, 16
_TILE_CELLS, _FEWEST_TILE_ROWS = 1 << 17, 64
_COLUMNS_IN_A_CACHE_LINE = 16
NO_ARMS = np.zeros(0, np.int8)
NO_WEIGHTS = np.zeros(0)
PerRow = Float[np.ndarray, " rows"]
Result = TypeVar("Result")
Counts = tuple[Float[np.ndarray, " distinct"], Int64[np.ndarray, " distinct"]]


class Reading(NamedTuple):
    """What was noticed while cells were read. It is about columns by their number."""

    numbers: frozenset[int] = frozenset()  # or times
    categories: frozenset[int] = frozenset()
    nested: frozenset[int] = frozenset()
    doubtful: frozenset[int] = frozenset()  # categories of which most distinct cells look like numbers or dates
    flags: frozenset[int] = frozenset()  # true and false, read as 1 and 0
    amounts: frozenset[int] = frozenset()  # numbers that are not all 1 and 0
    blanks: frozenset[int] = frozenset()  # gaps in a column of numbers, but ids such as NA among categories
    times: frozenset[int] = frozenset()
    quantities: frozenset[int] = frozenset()  # `amounts` that are no times
    padded: frozenset[int] = frozenset()  # digits with leading zeros
    totals: frozenset[int] = frozenset()  # not columns, but the `Block.ids` of the rows of totals that were left out
    date_orders: frozenset[str] = frozenset()
    units: frozenset[tuple[int, str]] = frozenset()
    strays: tuple[tuple[int, int, str], ...] = ()  # how many cells among numbers were read as gaps, and the commonest
    words: tuple[tuple[int, str], ...] = ()  # for each column that might have been numbers, a cell that is none
    spellings: tuple[tuple[str, int], ...] = ()  # the treatment's values as written, with their rows
    unlabelled: int = 0  # rows that were left out
    decimal_commas: bool = False

    @property
    def mixed(self) -> frozenset[int]:
        """Numbers in one block and words or dates in another. Only 1 and 0 go with true and false."""
        return self.numbers & self.categories | self.amounts & self.flags | self.quantities & self.times

    @property
    def units_by_column(self) -> dict[int, list[str]]:
        columns = {column for column, _ in self.units}
        return {i: distinct_units(unit for column, unit in self.units if column == i) for i in columns}

    def merged(self, other: "Reading") -> "Reading":
        strays = {stray[0]: stray for stray in self.strays}
        for column, count, word in other.strays:
            _, before, first = strays.get(column, (column, 0, word))
            strays[column] = column, before + count, first if before >= count else word
        return Reading(
            self.numbers | other.numbers,
            self.categories | other.categories,
            self.nested | other.nested,
            self.doubtful | other.doubtful,
            self.flags | other.flags,
            self.amounts | other.amounts,
            self.blanks | other.blanks,
            self.times | other.times,
            self.quantities | other.quantities,
            self.padded | other.padded,
            self.totals | other.totals,
            self.date_orders | other.date_orders,
            self.units | other.units,
            tuple(strays.values()),
            tuple((dict(other.words) | dict(self.words)).items()),
            tuple((Counter(dict(self.spellings)) + Counter(dict(other.spellings))).most_common(MOST_SPELLINGS)),
            self.unlabelled + other.unlabelled,
            self.decimal_commas or other.decimal_commas,
        )


class Block(NamedTuple):
    """Some rows. A category is the fingerprint of its text, so no vocabulary has to be agreed on first."""

    values: Float[np.ndarray, "columns rows"]
    target: Float[np.ndarray, " rows"]
    ids: UInt64[np.ndarray, " rows"]  # the file or partition, and the row in it
    reading: Reading = Reading()
    arms: np.ndarray = NO_ARMS  # in an experiment, each row's: first as a category, and once loaded as a number
    weights: np.ndarray = NO_WEIGHTS  # once an experiment's rows are adjusted

    def rows(self, chosen: slice | np.ndarray) -> "Block":
        arms = self.arms[chosen] if len(self.arms) else self.arms
        weights = self.weights[chosen] if len(self.weights) else self.weights
        return Block(self.values[:, chosen], self.target[chosen], self.ids[chosen], self.reading, arms, weights)

    def columns(self, numbers: Sequence[int]) -> Float[np.ndarray, "chosen rows"]:
        """Returns the features at the positions `numbers`, or the target for `TARGET` alone."""
        return self.target[None] if numbers[0] == TARGET else self.values[list(numbers)]

    def tiles(self, width: int) -> Iterator["Block"]:
        """Parts that fit a core's cache at `width` numbers to a row. An empty block is one part."""
        size = max(_TILE_CELLS // max(width, 1), _FEWEST_TILE_ROWS)
        return (self.rows(slice(start, start + size)) for start in range(0, max(len(self.ids), 1), size))

    def lots(self, seed: int) -> Float[np.ndarray, " rows"]:
        """A random number in [0, 1) for each row."""
        return (scramble(self.ids ^ scramble(np.array([seed]))) >> np.uint64(11)) / 2.0**53


def add(first: Any, second: Any) -> Any:
    return tuple(map(add, first, second)) if isinstance(first, tuple) else first + second


class Blocks(Protocol):
    """There is one block at least, though it may have no rows."""

    in_memory: bool

    def reduce(self, statistic: Callable[[Block], Result], merge: Callable[[Result, Result], Result] = add) -> Result:
        """Returns the `statistic` of all blocks, merged, in one pass over the rows."""

    def map(self, change: Callable[[Block], Block]) -> "Blocks":
        """The changed blocks, kept for many passes."""

    def by_column(self, columns: Sequence[int], summary: Callable[[int, Counts], Result]) -> dict[int, Result]:
        """A summary of each column's `value_counts` over all rows. Those are exact, whatever the blocks."""


def labelled(
    values: np.ndarray,
    target: np.ndarray,
    part: int,
    offset: int,
    reading: Reading,
    is_total: np.ndarray | None = None,
    arms: np.ndarray = NO_ARMS,
) -> Block:
    """The block of those rows that have a target, and are no totals."""
    ids = np.arange(offset, offset + len(target), dtype=np.uint64) + np.uint64(part << ROW_BITS)
    is_total = np.zeros(len(target), bool) if is_total is None else is_total
    is_used = is_present(target) & ~is_total
    reading = reading._replace(unlabelled=int((~is_used & ~is_total).sum()), totals=frozenset(ids[is_total].tolist()))
    block = Block(values, target.astype(float), ids, reading, arms)
    return block if is_used.all() else block.rows(is_used)


def iterate_columns(values: Float[np.ndarray, "columns rows"]) -> Iterator[PerRow]:
    """Yields each column in one piece. A matrix that is stored by rows is read a cache line at a time."""
    for start in range(0, len(values), _COLUMNS_IN_A_CACHE_LINE):
        columns = values[start : start + _COLUMNS_IN_A_CACHE_LINE]
        yield from np.ascontiguousarray(columns if columns.flags.c_contiguous else columns.copy(order="F"))


def summed_over_tiles(statistic: Callable[[Block], Result], width: int, block: Block) -> Result:
    return functools.reduce(add, map(statistic, block.tiles(width)))


def is_binary(values: Float[np.ndarray, " rows"]) -> bool:
    """Whether all cells are 1, 0 or missing. For most columns, the first few settle it."""
    return all(((some == 0) | (some == 1) | np.isnan(some)).all() for some in (values[:16], values))


def is_present(values: Float[np.ndarray, "*shape"]) -> Bool[np.ndarray, "*shape"]:
    """Returns which cells have a value. One that is infinite, or too large to square and sum, has none."""
    return np.abs(values) < _LARGEST


def value_counts(values: Float[np.ndarray, " rows"]) -> Counts:
    """Where the first rows have few values, counting each is faster than sorting. Only the other rows are sorted."""
    if len(values) <= 16 * _FIRST_ROWS:
        return _sorted_counts(values)
    common = np.unique(values[:_FIRST_ROWS])
    if len(common) > _FEW_VALUES:
        return _sorted_counts(values)
    common = common[is_present(common)]
    is_value = values[None] == common[:, None]
    found = common.astype(float), np.array([np.count_nonzero(row) for row in is_value], np.int64)
    if found[1].sum() == len(values):
        return found
    return merged_counts([found, _sorted_counts(values[~is_value.any(axis=0)])])


def _sorted_counts(values: Float[np.ndarray, " rows"]) -> Counts:
    distinct, counts = np.unique(values, return_counts=True)
    present = is_present(distinct)
    return distinct[present].astype(float), counts[present]


def merged_counts(parts: Sequence[Counts]) -> Counts:
    distinct, index = np.unique(np.concatenate([values for values, _ in parts]), return_inverse=True)
    return distinct, np.bincount(index, np.concatenate([counts for _, counts in parts])).astype(np.int64)
