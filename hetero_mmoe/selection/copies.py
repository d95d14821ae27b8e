"""Finds the columns that are a linear function of an earlier one, without comparing all pairs."""

import functools
from collections.abc import Sequence

import numpy as np
from jaxtyping import Float, Int64

from hetero_mmoe.selection.blocks import Block, Blocks, is_present
from hetero_mmoe.selection.levels import Levels
from hetero_mmoe.selection.survey import Survey

_TOLERANCE, _ROUNDS, _FIRST_ROWS = 1e-5, 3, 100


def find_copies(
    blocks: Blocks, survey: Survey, probes: Float[np.ndarray, "columns probes"], columns: Sequence[int]
) -> dict[int, int]:
    """Returns each copied column's original. `probes` are the standardised columns times random vectors.

    A copy has its original's probes, but so have two columns that share a huge outlier, such as a code for
    "unknown". So a pass confirms that they also put the rows in one order, which no rounding upsets.
    """
    levels, found = {column: survey.tallies[column].levels for column in survey.categorical}, dict[int, int]()
    for _ in range(_ROUNDS):
        if not (suspects := _suspects(probes, columns)):
            break
        pairs = [(copy, first, np.sign(probes[copy] @ probes[first])) for copy, first in suspects.items()]
        upsets = blocks.reduce(functools.partial(_out_of_order, pairs, levels))
        found |= {copy: first for (copy, first, _), upset in zip(pairs, upsets, strict=True) if not upset}
        columns = [column for column in columns if column in suspects and column not in found]
    return found


def _suspects(probes: Float[np.ndarray, "columns probes"], columns: Sequence[int]) -> dict[int, int]:
    probes = probes[columns] * np.sign(probes[columns, :1])
    order = np.argsort(probes[:, 0])
    close = np.diff(probes[order, 0]) < _TOLERANCE
    starts, ends = np.flatnonzero(np.diff(np.r_[False, close, False])).reshape(-1, 2).T
    may_match = (ends > starts + 1) | (np.abs(probes[order[starts], 1] - probes[order[ends], 1]) < _TOLERANCE)
    found: dict[int, int] = {}
    for start, end in zip(starts[may_match], ends[may_match], strict=True):
        run = np.sort(order[start : end + 1])
        while len(run) > 1:
            same = np.abs(probes[run[1:]] - probes[run[0]]).max(axis=1) < _TOLERANCE
            found |= {columns[i]: columns[run[0]] for i in run[1:][same]}
            run = run[1:][~same]
    return found


def _out_of_order(
    pairs: list[tuple[int, int, float]], levels: dict[int, Levels], block: Block
) -> Int64[np.ndarray, " pairs"]:
    def differ(copy: int, first: int, sign: float, rows: slice) -> bool:
        a, b = (
            levels[i].codes(block.values[i, rows]) * 1.0 if i in levels else block.values[i, rows]
            for i in (first, copy)
        )
        a, b = a[known := is_present(a) & is_present(b)], sign * b[known]
        return bool((np.diff(b[np.lexsort((b, a))]) < 0).any())

    return np.array([differ(*pair, slice(_FIRST_ROWS)) or differ(*pair, slice(None)) for pair in pairs], np.int64)
