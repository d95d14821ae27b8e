"""Finds the rows of totals that spreadsheets and reports add to a table, by their caption or by their sums."""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterable, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from jaxtyping import Bool, Float

from hetero_mmoe.errors import InputError
from hetero_mmoe.tables import cells
from hetero_mmoe.tables.chunk import Chunk

Flags = Bool[np.ndarray, " rows"]
Numbers = Float[np.ndarray, "columns rows"]

_COLUMNS_CHECKED = 16
_WORD = (
    r"(grand |sub-? ?)?total[es]?( g[eé]n[eé]ral)?|sum|(gesamt|zwischen)?(summe|ergebnis)|(ins)?gesamt|(eind)?totaal"
    r"|итого|[合总總小][计計]"
)
_CAPTION = rf"(?i)^\s*({_WORD})\s*(\(.*\))?:?\s*$"
_SUBTOTAL = rf"(?i)^\s*({_WORD})([\s:]|$)|\s({_WORD})\s*$"
_CAPTION_COLUMNS, _FOOTER_ROWS, _FEWEST_TERMS, _TOLERANCE, _MANY_ROWS = 4, 3, 10, 1e-3, 1000


def find_totals(chunk: Chunk, numbers: Iterable[Float[np.ndarray, " rows"]]) -> Flags:
    """Returns the rows of totals. `numbers` are the chunk's columns of numbers, of which the first few are enough.

    A caption alone counts only at an end of the table, since `Total` may also be a category or a customer.
    """
    values = np.array(list(itertools.islice(numbers, _COLUMNS_CHECKED)), float).reshape(-1, len(chunk))
    values[~(np.abs(values) < 1e38)] = 0
    is_total = np.zeros(len(chunk), bool)
    may_be_subtotal = _has_caption(chunk, _SUBTOTAL)
    if may_be_subtotal.any():
        if _are_subtotals(values, np.flatnonzero(may_be_subtotal)):
            return may_be_subtotal
        has_caption = _has_caption(chunk, _CAPTION)
        if has_caption.sum() <= 2:
            is_total[0] = has_caption[0]
            is_total[-_FOOTER_ROWS:] = has_caption[-_FOOTER_ROWS:]
    values[:, is_total] = 0
    is_partial = chunk.offset > 0 or len(chunk) >= _MANY_ROWS
    return is_total | _is_sum(values, may_be_subtotal, is_partial)


def with_first_columns(columns: Sequence[str], wanted: Sequence[str]) -> list[str]:
    """Returns the columns to read so that totals can be found: the table's first, and the `wanted` ones."""
    return list(dict.fromkeys([*columns[:_CAPTION_COLUMNS], *wanted, *columns[:_COLUMNS_CHECKED]]))


def find_totals_in_cells(chunk: Chunk) -> Flags:
    """Returns the rows of totals in a chunk whose numbers have not been read yet."""
    numbers = []
    for name in itertools.islice(chunk.cells, _COLUMNS_CHECKED):
        with contextlib.suppress(InputError):  # a bad cell is reported if its column is used
            column = chunk.inferred(name, False)
            if column.kind == "numbers":
                numbers.append(column.values)
    return find_totals(chunk, numbers)


def blank_rows(chunk: Chunk, is_blanked: Flags) -> Chunk:
    """Returns the chunk with some rows emptied. The others keep their numbers, by which errors name them."""
    if not is_blanked.any():
        return chunk
    rows = pa.array(np.arange(len(chunk)), mask=is_blanked)
    return dataclasses.replace(chunk, cells={name: column.take(rows) for name, column in chunk.cells.items()})


def describe_totals(count: int, first_row: int) -> str:
    if count == 1:
        return f"Row {first_row + 1:,} is a row of totals, and is left out."
    return f"{count:,} rows of totals are left out, the first of them row {first_row + 1:,}."


def _has_caption(chunk: Chunk, pattern: str) -> Flags:
    found = np.zeros(len(chunk), bool)
    for column in itertools.islice(chunk.cells.values(), _CAPTION_COLUMNS):
        text = column.dictionary_decode() if pa.types.is_dictionary(column.type) else column
        if cells.is_text(text):
            found |= pc.match_substring_regex(text, pattern).fill_null(False).to_numpy(zero_copy_only=False)
    return found


def _are_subtotals(values: Numbers, rows: np.ndarray) -> bool:
    """Returns whether, in some column, these rows mostly hold the sum of the rows since the one before."""
    starts = np.r_[0, rows[:-1] + 1]
    ends_a_run = rows - starts >= 2
    if ends_a_run.sum() < max(len(rows) / 2, 2):
        return False
    running = np.pad(values.cumsum(axis=1), ((0, 0), (1, 0)))
    sums = running[:, rows] - running[:, starts]
    matches = np.isclose(values[:, rows], sums, rtol=_TOLERANCE) & (np.abs(sums) > 1)
    return bool((matches[:, ends_a_run].mean(axis=1) >= 0.75).any())


def _is_sum(values: Numbers, has_caption: Flags, is_partial: bool) -> Flags:
    """Returns the row that holds the sum of all others. If the chunk `is_partial`, its last row may hold more."""
    is_sum = np.zeros(values.shape[1], bool)
    values = values[np.count_nonzero(values, axis=1) > _FEWEST_TERMS]
    largest_rows = np.abs(values).argmax(axis=1)
    largest = values[np.arange(len(values)), largest_rows]
    others = values.sum(axis=1) - largest
    is_last = largest_rows == len(is_sum) - 1
    matches = np.isclose(largest, others, rtol=_TOLERANCE, atol=0)
    matches &= np.count_nonzero(values == largest[:, None], axis=1) == 1
    exceeds = is_last & (largest > others) & (values.min(axis=1) >= 0)
    for row in np.unique(largest_rows[matches]):
        needed = 1 if has_caption[row] or row == len(is_sum) - 1 else max(np.count_nonzero(values[:, row]) / 3, 2)
        is_sum[row] = (matches & (largest_rows == row)).sum() >= needed
    if is_partial and exceeds.sum() >= max(np.count_nonzero(values[:, -1]) / 2, 2):
        is_sum[-1] = True
    return is_sum
