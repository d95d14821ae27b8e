"""Mutual information in bits, by the plug-in estimate on levels. Counts are integers, so they merge exactly."""

import functools
import itertools

import numpy as np
from jaxtyping import Float, Int, Int64

from hetero_mmoe.selection.blocks import Block, Blocks, iterate_columns
from hetero_mmoe.selection.levels import Levels
from hetero_mmoe.selection.survey import Survey, Tally

_COUNTS_IN_A_PASS = 1 << 21


class Information:
    """Keeps each level of each column as a bit set of the rows. The target is the last column."""

    def __init__(self, blocks: Blocks, survey: Survey) -> None:
        tallies = [*(survey.tallies[i] for i in range(len(survey.tallies))), Tally(*survey.target[:2])]
        used_codes = [np.flatnonzero(tally.counts).astype(np.uint8) for tally in tallies]
        self._sizes = np.array([len(codes) for codes in used_codes])
        ends = self._sizes.cumsum()
        self._level_ranges = np.stack([ends - self._sizes, ends], axis=1)
        self._bit_sets = blocks.map(functools.partial(_to_bit_sets, [tally.levels for tally in tallies], used_codes))

    def with_target(self, columns: Int[np.ndarray, " columns"]) -> Float[np.ndarray, " columns"]:
        return self.between(np.full(len(columns), -1), columns)

    def between(
        self, first: Int[np.ndarray, " pairs"], second: Int[np.ndarray, " pairs"]
    ) -> Float[np.ndarray, " pairs"]:
        shape = int(self._sizes[first].max()), int(self._sizes[second].max())
        size = max(_COUNTS_IN_A_PASS // (shape[0] * shape[1]), 1)
        found = []
        for start in range(0, len(first), size):
            ranges = (self._level_ranges[columns[start : start + size]] for columns in (first, second))
            found.append(_bits(self._bit_sets.reduce(functools.partial(_count_pairs, shape, *ranges))))
        return np.concatenate(found)


def _to_bit_sets(levels: list[Levels], used_codes: list[np.ndarray], block: Block) -> Block:
    bit_sets = np.zeros((sum(map(len, used_codes)), -(-len(block.ids) // 64)), np.uint64)
    filled = 0
    columns = itertools.chain(iterate_columns(block.values), [block.target])
    for column_levels, codes, values in zip(levels, used_codes, columns, strict=True):
        packed = np.packbits(column_levels.codes(values)[None] == codes[:, None], axis=1)
        bit_sets.view(np.uint8)[filled : filled + len(codes), : packed.shape[1]] = packed
        filled += len(codes)
    return block._replace(values=bit_sets)


def _count_pairs(
    shape: tuple[int, int], first: Int64[np.ndarray, "pairs 2"], second: Int64[np.ndarray, "pairs 2"], block: Block
) -> Int64[np.ndarray, "pairs A B"]:
    from hetero_mmoe.selection.joint_counts import count_jointly  # the other measures do without Numba

    counts = np.zeros((len(first), *shape), np.int64)
    bit_sets = block.values.view()
    bit_sets.flags.writeable = False  # as those of a scratch file are, so that Numba compiles one version
    count_jointly(bit_sets, first, second, counts)
    return counts


def _bits(counts: Int64[np.ndarray, "pairs A B"]) -> Float[np.ndarray, " pairs"]:
    def spread(x: np.ndarray) -> np.ndarray:
        return (x * np.log2(np.maximum(x, 1))).reshape(len(x), -1).sum(axis=1)

    rows = counts.sum(axis=(1, 2))
    return np.maximum((spread(counts) + spread(rows) - spread(counts.sum(1)) - spread(counts.sum(2))) / rows, 0)
