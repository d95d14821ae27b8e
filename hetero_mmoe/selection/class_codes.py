"""Whether a target of many whole numbers holds class codes or a quantity, by what the other columns show.

Neighbouring values of a quantity, such as the ages 40 and 41, have similar rows. Neighbouring codes do not.
"""

import functools

import numpy as np
from jaxtyping import Float

from hetero_mmoe.selection.blocks import TARGET, Block, Blocks, is_present, summed_over_tiles
from hetero_mmoe.selection.survey import MOST_CLASSES, MOST_NUMBERED_CLASSES, Extent

_FEWEST_ROWS, _CHANCE, _MAJORITY = 5, 1e-4, 2


def settle_task(blocks: Blocks, extent: Extent) -> tuple[str, str | None]:
    """Returns the task and a notice for a target that its own values leave open. Otherwise `auto` and None."""
    if not extent.rows or TARGET in extent.reading.categories | extent.reading.times:
        return "auto", None
    codes, counts = blocks.by_column([TARGET], _few_counts)[TARGET]
    if len(codes) <= MOST_NUMBERED_CLASSES or (codes % 1).any():
        return "auto", None
    opening = f"The target has {len(codes)} whole numbers, and is read as"
    if _are_unordered(blocks, extent, codes, counts):
        return "classification", (
            f"{opening} classes, since rows with neighbouring values are no more alike than others. "
            "If it is a quantity, set `task` to regression (--task=regression)."
        )
    return "regression", (
        f"{opening} continuous. If they are class codes, set `task` to classification (--task=classification)."
    )


def _few_counts(_: int, found: tuple[np.ndarray, np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    values, counts = found
    return found if len(values) <= MOST_CLASSES else (values[:0], counts[:0])


def _are_unordered(blocks: Blocks, extent: Extent, codes: np.ndarray, counts: np.ndarray) -> bool:
    """Compares the differences between neighbours' means with those between all means: von Neumann's ratio.

    Each column that differs between the values has one vote, whatever its strength. Codes need a clear majority,
    since a quantity too can have a column that marks some of its values, such as round ages.
    """
    from scipy.special import chdtrc  # slow to import, and seldom needed

    is_common = counts >= _FEWEST_ROWS
    if counts[is_common].sum() < 0.9 * counts.sum() or is_common.sum() < MOST_NUMBERED_CLASSES / 2:
        return False
    statistic = functools.partial(_sums_by_code, codes, extent.total / np.maximum(extent.present, 1))
    sums, squares = blocks.reduce(functools.partial(summed_over_tiles, statistic, len(extent.total)))
    deviations = np.sqrt(squares / extent.rows)
    sizes = counts[is_common]
    means = sums[np.ix_(deviations > 0, is_common)] / sizes[None] / deviations[deviations > 0, None]
    between = means**2 @ sizes
    between_neighbours = np.diff(means) ** 2 @ (1 / (1 / sizes[1:] + 1 / sizes[:-1]))
    freedom = len(sizes) - 1
    is_telling = (chdtrc(freedom, between) < _CHANCE / max(len(between), 1)) & (between > 2.5 * freedom)
    is_unordered = between_neighbours - freedom > (between - freedom) / 2
    # In a table that is sorted by its codes, the rows' numbers follow the order of the codes.
    numbers_the_rows = (extent.high - extent.low + 1 == extent.rows)[deviations > 0]
    is_ordered = ~is_unordered & ~numbers_the_rows
    return bool((is_telling & is_unordered).sum() > _MAJORITY * (is_telling & is_ordered).sum())


def _sums_by_code(
    codes: np.ndarray, means: Float[np.ndarray, " columns"], block: Block
) -> tuple[Float[np.ndarray, "columns codes"], Float[np.ndarray, " columns"]]:
    """A category's fingerprint serves as a number: its mean too differs between codes only if its shares do."""
    centred = np.where(is_present(block.values), block.values - means[:, None], 0)
    return centred @ (block.target[:, None] == codes[None]), (centred**2).sum(axis=1)
