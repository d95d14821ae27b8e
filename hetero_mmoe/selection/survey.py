"""The first look at a table: what its columns hold, what kind the target is, and what cannot be a feature."""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int64

from hetero_mmoe.errors import InputError
from hetero_mmoe.selection.blocks import TARGET, Block, Blocks, Counts, Reading, is_present
from hetero_mmoe.selection.levels import MOST_LEVELS, Levels, categories, quantile_bins

MOST_CLASSES, MOST_NUMBERED_CLASSES = 250, 20
_FEWEST_IDS, _MOST_REPEATS, _CONVINCING_REPEATS = 30, 0.01, 7


class Extent(NamedTuple):
    rows: int
    present: Int64[np.ndarray, " columns"]
    total: Float[np.ndarray, " columns"]
    low: Float[np.ndarray, " columns"]
    high: Float[np.ndarray, " columns"]
    reading: Reading


class Tally(NamedTuple):
    levels: Levels
    counts: Int64[np.ndarray, " levels"]
    is_pooled: bool = False
    is_distinct: bool = False  # categories or integers that hardly ever repeat
    is_id: bool = False


class Target(NamedTuple):
    """A continuous one is binned."""

    levels: Levels
    counts: Int64[np.ndarray, " levels"]
    mean: float
    squares: float  # around the mean


@dataclass(frozen=True)
class Survey:
    extent: Extent
    target: Target
    tallies: dict[int, Tally]
    categorical: list[int]
    distinct: frozenset[int]
    ids: dict[int, str]  # why a column is taken for one
    empty: dict[int, str]  # why it says nothing

    @property
    def has_classes(self) -> bool:
        return not self.target.levels.binned


def extent_of(blocks: Blocks) -> Extent:
    return blocks.reduce(_extent, _merged)


def survey(blocks: Blocks, extent: Extent, task: str, bins: int, bin_all: bool) -> Survey:
    """Returns what each column holds. Numbers get their levels only with `bin_all`, since that sorts them."""
    rows, present, _, low, high, reading = extent
    if not rows:
        raise InputError("No row has a value for the target.")
    flags = np.flatnonzero((low == high) & (present < rows)).tolist()  # one value, or a gap
    categorical = sorted({*flags, *reading.categories} - {TARGET})
    ends = np.nan_to_num([low, high], posinf=0.5, neginf=0.5)
    may_be_ids = (present >= _FEWEST_IDS) & (high - low + 1 >= (1 - _MOST_REPEATS) * present) & ~(ends % 1).any(axis=0)
    counted = range(len(low)) if bin_all else {*categorical, *np.flatnonzero(may_be_ids).tolist()}
    summary = functools.partial(_summary, rows, task, bins, frozenset(categorical), reading.categories)
    tallies: dict[int, Any] = blocks.by_column([TARGET, *sorted(counted)], summary)
    if isinstance(target := tallies.pop(TARGET), str):
        raise InputError(target)

    empty = dict.fromkeys(np.flatnonzero((low == high) & (present == rows)).tolist(), "It is constant.")
    empty |= dict.fromkeys(np.flatnonzero(present == 0).tolist(), "All its cells are missing.")
    empty |= dict.fromkeys(reading.nested, "Its cells are lists or records, not single values.")
    ids, distinct = {}, frozenset(column for column, tally in tallies.items() if tally.is_distinct)
    for column, tally in tallies.items():
        if tally.is_id:
            kind = "categories" if column in reading.categories else "integers that lie close together"
            ids[column] = f"It looks like an id: its cells are distinct {kind}."
        elif column not in empty and (tally.counts > 0).sum() < 2:
            empty[column] = "All its categories are too rare to judge."
    return Survey(extent, target, tallies, categorical, distinct, ids, empty)


def _extent(block: Block) -> Extent:
    parts = (_tile_extent(tile.values) for tile in block.tiles(len(block.values) // 2))
    return functools.reduce(_merged, parts)._replace(reading=block.reading)


def _tile_extent(values: Float[np.ndarray, "columns rows"]) -> Extent:
    low, high = values.min(axis=1, initial=np.inf).astype(float), values.max(axis=1, initial=-np.inf).astype(float)
    with np.errstate(invalid="ignore", over="ignore"):
        total = values @ np.ones(values.shape[1]) if values.dtype == float else values.sum(axis=1, dtype=float)
    present = np.full(len(values), values.shape[1])
    if len(gaps := np.flatnonzero(~(is_present(low) & is_present(high)))):
        known = is_present(some := values[gaps])
        present[gaps], total[gaps] = known.sum(axis=1), np.where(known, some, 0).sum(axis=1, dtype=float)
        low[gaps] = np.where(known, some, np.inf).min(axis=1, initial=np.inf)
        high[gaps] = np.where(known, some, -np.inf).max(axis=1, initial=-np.inf)
    return Extent(values.shape[1], present, total, low, high, Reading())


def _merged(a: Extent, b: Extent) -> Extent:
    ends = np.minimum(a.low, b.low), np.maximum(a.high, b.high)
    return Extent(a.rows + b.rows, a.present + b.present, a.total + b.total, *ends, a.reading.merged(b.reading))


def _summary(
    rows: int,
    task: str,
    bins: int,
    categorical: frozenset[int],
    texts: frozenset[int],
    column: int,
    found: Counts,
) -> "Tally | Target | str":
    if column == TARGET:
        return _target(found, task, bins, TARGET in texts)
    values, counts = found
    levels = categories(found) if column in categorical else quantile_bins(found, bins)
    repeats, is_text = counts.sum() - len(values), column in texts
    is_distinct = len(values) >= _FEWEST_IDS and repeats <= _MOST_REPEATS * len(values)
    is_id = is_distinct = bool(is_distinct and (is_text or not (values % 1).any()))
    if is_id and not is_text:  # a measured number would repeat at least as often as a uniform one
        by_chance = float(counts.sum()) ** 2 / 2 / np.ptp(values)
        is_id = bool(by_chance >= max(_CONVINCING_REPEATS, 10 * repeats))
    is_pooled = column in categorical and len(values) > MOST_LEVELS
    return Tally(levels, levels.tally(found, rows), is_pooled, is_distinct, is_id)


def _target(found: Counts, task: str, bins: int, is_text: bool) -> Target | str:
    """Returns the target's description, or what is wrong with it, for the driver to raise."""
    values, counts = found
    if len(values) < 2:
        return "The target has one class only, so nothing can predict it. Check the column."
    if is_text and task == "regression":
        return "The target has text, so it cannot be continuous. Mend its cells, or choose classification."
    few_numbers = len(values) == 2 or (len(values) <= MOST_NUMBERED_CLASSES and not (values % 1).any())
    has_classes = is_text or task == "classification" or (task == "auto" and few_numbers)
    if has_classes and len(values) > MOST_CLASSES:
        return f"The target has {len(values):,} classes, and {MOST_CLASSES} is the most. Is it the right column?"
    levels = Levels(values, binned=False) if has_classes else quantile_bins(found, bins)
    mean = np.average(values, weights=counts)
    return Target(levels, levels.tally(found, counts.sum()), mean, counts @ (values - mean) ** 2)
