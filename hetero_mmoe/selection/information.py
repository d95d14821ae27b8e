"""Mutual information in bits, by the plug-in estimate on levels. Counts are integers, so they merge exactly."""

import functools
import math

import numpy as np
from jaxtyping import Float, Int, Int64

from hetero_mmoe.selection.blocks import Block, Blocks
from hetero_mmoe.selection.levels import Levels
from hetero_mmoe.selection.survey import Survey, Tally

_CELLS_AT_A_TIME, _COUNTS_IN_A_PASS = 1 << 16, 1 << 21


class Information:
    """Keeps a byte for each cell. The target's are the last column."""

    def __init__(self, blocks: Blocks, survey: Survey) -> None:
        tallies = [*(survey.tallies[i] for i in range(len(survey.tallies))), Tally(*survey.target[:2])]
        self._sizes = np.array([np.flatnonzero(tally.counts)[-1] + 1 for tally in tallies])
        self._codes = blocks.map(functools.partial(_coded, [tally.levels for tally in tallies]))

    def with_target(self, columns: Int[np.ndarray, " columns"]) -> Float[np.ndarray, " columns"]:
        return self.between(np.full(len(columns), -1), columns)

    def between(
        self, first: Int[np.ndarray, " pairs"], second: Int[np.ndarray, " pairs"]
    ) -> Float[np.ndarray, " pairs"]:
        shape = int(self._sizes[first].max()), int(self._sizes[second].max())
        size = max(_COUNTS_IN_A_PASS // (shape[0] * shape[1]), 1)
        passes = (slice(start, start + size) for start in range(0, len(first), size))
        tables = (self._codes.reduce(functools.partial(_joint, first[at], second[at], shape)) for at in passes)
        return np.concatenate([_bits(counts) for counts in tables])


def _coded(levels: list[Levels], block: Block) -> Block:
    codes = np.empty((len(levels), len(block.ids)), np.uint8)
    for start in range(0, len(block.values), 16):  # a matrix that is stored by rows is read a cache line at a time
        for i, values in enumerate(np.ascontiguousarray(block.values[start : start + 16]), start):
            codes[i] = levels[i].codes(values)
    codes[-1] = levels[-1].codes(block.target)
    return block._replace(values=codes)


def _joint(
    first: np.ndarray, second: np.ndarray, shape: tuple[int, int], block: Block
) -> Int64[np.ndarray, "pairs A B"]:
    """Returns each pair's joint counts. With rows enough, two pairs are counted as a triple, at half the work."""
    if shape[0] * shape[1] ** 2 > min(len(block.ids) // 8, _CELLS_AT_A_TIME):
        return _counted(block.values, [first, second], shape)
    order = np.argsort(first, kind="stable")
    at = np.flatnonzero((np.arange(len(order)) - np.searchsorted(first[order], first[order])) % 2 == 0)
    leads, mates = order[at], order[np.r_[at[1:], len(order)] - 1]  # one without a mate is its own
    triples = _counted(block.values, [first[leads], second[leads], second[mates]], (*shape, shape[1]))
    counts = np.empty((len(first), *shape), np.int64)
    counts[leads], counts[mates] = triples.sum(axis=3), triples.sum(axis=2)
    return counts


def _counted(codes: np.ndarray, columns: list[np.ndarray], shape: tuple[int, ...]) -> Int64[np.ndarray, "tables ..."]:
    cells = math.prod(shape)
    size = max(_CELLS_AT_A_TIME // max(codes.shape[1], cells), 1)  # so that 16 bits hold every index
    numbers, counts = np.arange(size, dtype=np.uint16)[:, None], []
    for start in range(0, len(columns[0]), size):
        index = codes[columns[0][start : start + size]] + numbers[: len(columns[0]) - start] * np.uint16(shape[0])
        for chosen, levels in zip(columns[1:], shape[1:], strict=True):
            index *= np.uint16(levels)
            index += codes[chosen[start : start + size]]
        counts.append(np.bincount(index.ravel(), minlength=len(index) * cells))
    return np.concatenate(counts).reshape(-1, *shape)


def _bits(counts: Int64[np.ndarray, "pairs A B"]) -> Float[np.ndarray, " pairs"]:
    def spread(x: np.ndarray) -> np.ndarray:
        return (x * np.log2(np.maximum(x, 1))).reshape(len(x), -1).sum(axis=1)

    rows = counts.sum(axis=(1, 2))
    return np.maximum((spread(counts) + spread(rows) - spread(counts.sum(1)) - spread(counts.sum(2))) / rows, 0)
