"""F and Pearson, from sums of products of centred columns.

A number is one centred row of a design matrix, with its gaps at the mean. A category is an indicator row for each
level. With rows scaled to unit length, the squared products between two columns sum to Pillai's trace V. For s the
smaller of their degrees of freedom, V / s is the square of Pearson's r, the correlation ratio or Cramér's V.
"""

import functools

import numpy as np
from jaxtyping import Float, Int

from hetero_mmoe.selection.blocks import Block, Blocks, is_present, summed_over_tiles
from hetero_mmoe.selection.greedy import Between
from hetero_mmoe.selection.survey import Survey

_PROBES = 4
_LEAST_UNEXPLAINED = 1e-12  # keeps a perfect predictor's F finite
_GUESSES = {True: 24, False: 128}  # design rows, by whether the blocks are in memory


class Design:
    """Row j is column j, for a category as its codes. The indicators follow."""

    def __init__(self, survey: Survey) -> None:
        extent, self.target = survey.extent, survey.target
        self._tallies = {column: survey.tallies[column] for column in survey.categorical}
        self.mean, self._gaps = extent.total / np.maximum(extent.present, 1), extent.present < extent.rows
        self.is_plain = not self._tallies and not self._gaps.any()
        # Then centring the sums, in place of every cell, loses next to no digits.
        self._is_near_zero = self.is_plain and bool((np.abs(self.mean) <= extent.high - extent.low).all())
        self.freedom, owners, sizes = np.ones(len(self.mean), int), [np.arange(len(self.mean))], []
        for column, (_, counts, *_) in self._tallies.items():
            self.mean[column] = np.average(np.arange(len(counts)), weights=counts)
            self.freedom[column] = max(np.count_nonzero(counts) - 1, 1)
            owners.append(np.full(np.count_nonzero(counts), column))
            sizes.append(counts[counts > 0])
        self.owner, self.indicator_sizes = np.concatenate(owners), np.concatenate([[], *sizes])

    def rows(self, values: Float[np.ndarray, "columns n"]) -> Float[np.ndarray, "width n"]:
        with np.errstate(invalid="ignore"):
            centred, indicators = values - self.mean[:, None], []
        if self._gaps.any():
            centred[self._gaps] = np.where(is_present(values[self._gaps]), centred[self._gaps], 0)
        for column, (levels, counts, *_) in self._tallies.items():
            codes, used = levels.codes(values[column]), np.flatnonzero(counts)[:, None]
            centred[column] = codes - self.mean[column]
            indicators.append((codes[None] == used) - counts[used] / counts.sum())
        return np.concatenate([centred, *indicators]) if indicators else centred

    def moments(self, block: Block) -> tuple[Float[np.ndarray, " width"], Float[np.ndarray, "width others"]]:
        """Returns each row's squares, and its products with random probes and with the target's own unit rows."""
        levels, counts, mean, target_squares = self.target
        if levels.binned:
            target = (block.target[None] - mean) / np.sqrt(target_squares)
        else:
            target = (block.target[None] == levels.marks[:, None]) / np.sqrt(counts[:-2, None])
        others = np.concatenate([[block.lots(seed) - 0.5 for seed in range(_PROBES)], target])
        squares = np.zeros(len(self.owner))
        products = np.zeros((len(self.owner), len(others)))
        start = 0
        for tile in block.tiles(len(self.owner)):
            rows = tile.values.astype(float, copy=False) if self._is_near_zero else self.rows(tile.values)
            squares += np.einsum("ij,ij->i", rows, rows)
            products += rows @ others[:, start : start + len(tile.ids)].T
            start += len(tile.ids)
        if self._is_near_zero:  # each block has its share of these terms, so they hold for the sum of all blocks
            squares -= len(block.ids) * self.mean**2
            products -= np.outer(self.mean, others.sum(axis=1))
        return squares, products


class Linear:
    def __init__(self, blocks: Blocks, survey: Survey) -> None:
        self._blocks, self._design = blocks, (design := Design(survey))
        self._columns, self._rows = len(design.mean), survey.extent.rows
        squares, products = blocks.reduce(design.moments)
        lengths = np.sqrt(np.r_[squares[: self._columns].clip(min=0), design.indicator_sizes])
        self._scale = np.divide(1, lengths, out=np.zeros_like(lengths), where=lengths > 0)
        self.probes = products[: self._columns, :_PROBES] * self._scale[: self._columns, None]
        spread = lengths[: self._columns] / np.sqrt(self._rows)
        self._needs_no_centring = design.is_plain and bool((np.abs(design.mean) <= 100 * spread)[spread > 0].all())
        self._scale[survey.categorical] = 0  # their codes are for finding copies only
        self._trace = np.bincount(design.owner, (products[:, _PROBES:] ** 2).sum(axis=1) * self._scale**2)
        self._target_freedom = len(survey.target.levels.marks) - 1 if survey.has_classes else 1
        self._known: dict[int, Float[np.ndarray, " columns"]] = {}

    def explained(self) -> Float[np.ndarray, " columns"]:
        """V / s against the target: R² where that is binary or continuous."""
        return np.minimum(self._trace / np.minimum(self._design.freedom, self._target_freedom), 1)

    def f_statistic(self) -> Float[np.ndarray, " columns"]:
        """Returns each column's F: ANOVA's for a number, and near 1 for noise, however many levels it has."""
        larger, explained = np.maximum(self._design.freedom, self._target_freedom), self.explained()
        return (
            explained / np.maximum(1 - explained, _LEAST_UNEXPLAINED) * np.maximum(self._rows - 1 - larger, 1) / larger
        )

    def is_significant(self, column: int, level: float) -> bool:
        from scipy.special import fdtrc  # slow to import, and seldom needed

        small, large = sorted([self._design.freedom[column], self._target_freedom])
        return fdtrc(small * large, small * max(self._rows - 1 - large, 1), self.f_statistic()[column]) < level

    def correlation(
        self, picks: Int[np.ndarray, " pairs"], others: Int[np.ndarray, " pairs"]
    ) -> Float[np.ndarray, " pairs"]:
        """A pass costs little more for many columns than for one. So it also takes the first `others`, on a guess."""
        distinct = np.flatnonzero(np.bincount(picks))
        if wanted := [pick for pick in distinct.tolist() if pick not in self._known]:
            room = _GUESSES[self._blocks.in_memory]
            guesses = [other for other in others[: room + len(self._known)].tolist() if other not in self._known]
            fit = np.searchsorted(self._design.freedom[guesses].cumsum(), room, "right")
            self._correlate(sorted({*wanted, *guesses[:fit]}))
        known = np.array([self._known[pick] for pick in distinct.tolist()])
        return np.minimum(known[np.searchsorted(distinct, picks), others], 1)

    def shortlisted(self, columns: Int[np.ndarray, " columns"]) -> Between | None:
        """Returns `correlation` from one pass for all pairs of `columns`, or None if two guesses cost less."""
        design, room = self._design, _GUESSES[self._blocks.in_memory]
        if len(columns) ** 2 > 4 * room * len(design.owner) or np.isin(columns, design.owner[self._columns :]).any():
            return None
        gram = functools.partial(summed_over_tiles, functools.partial(_gram, design, columns), len(design.owner) // 2)
        scale, place = self._scale[columns], np.full(self._columns, -1)
        known = np.minimum(np.abs(self._blocks.reduce(gram)) * scale[None] * scale[:, None], 1)
        place[columns] = np.arange(len(columns))

        def between(picks: np.ndarray, others: np.ndarray) -> np.ndarray:
            found = known[place[picks], place[others]]
            if (outside := (place[picks] < 0) | (place[others] < 0)).any():
                found[outside] = self.correlation(picks[outside], others[outside])
            return found

        return between

    def _correlate(self, columns: list[int]) -> None:
        design, owner = self._design, self._design.owner
        chosen = np.flatnonzero(np.isin(owner, columns))
        products = self._blocks.reduce(functools.partial(_products, design, chosen, self._needs_no_centring))
        products *= self._scale[None]
        products *= self._scale[chosen, None]
        if len(owner) > self._columns:  # the indicators of a category are summed up
            squares = [np.bincount(owner, (products[owner[chosen] == i] ** 2).sum(axis=0)) for i in columns]
            products = np.sqrt(squares / np.minimum(design.freedom[None], design.freedom[columns, None]))
        self._known.update(zip(columns, np.abs(products, out=products), strict=True))


def _gram(design: Design, numbers: np.ndarray, tile: Block) -> Float[np.ndarray, "numbers numbers"]:
    if design.is_plain:
        rows = tile.values[numbers].astype(float, copy=False)
        rows -= design.mean[numbers, None]
    else:
        rows = design.rows(tile.values)[numbers]
    return rows @ rows.T


def _products(design: Design, chosen: np.ndarray, one_side: bool, block: Block) -> Float[np.ndarray, "chosen width"]:
    """Returns the centred products of two sets of columns.

    Centring `one_side` is enough in exact arithmetic, and in floats unless a mean dwarfs its spread.
    """
    if one_side and block.values.dtype == float:
        return (block.values[chosen] - design.mean[chosen, None]) @ block.values.T

    def product(tile: Block) -> np.ndarray:
        return (rows := design.rows(tile.values))[chosen] @ rows.T

    return summed_over_tiles(product, len(design.owner) // 4, block)
