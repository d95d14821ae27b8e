"""Finds the rows of totals that spreadsheets and reports add to a table, by their caption or by their sums."""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from jaxtyping import Bool, Float

from hetero_mmoe.errors import InputError
from hetero_mmoe.tables import cells
from hetero_mmoe.tables.chunk import Chunk
from hetero_mmoe.tables.subtotals import TOLERANCE, Flags, Numbers, find_subtotals

_COLUMNS_CHECKED = 16
_WORD = (
    r"(grand |sub-? ?)?total[es]?( g[eé]n[eé]ral)?|sum|(gesamt|zwischen)?(summe|ergebnis)|(ins)?gesamt|(eind)?totaal"
    r"|итого|[合总總小][计計]"
)
_STATISTIC = (
    r"all|overall|average|avg|mean|median|max(imum)?|min(imum)?|count|n|std|st(andard)?\.? ?dev(iation)?|variance"
    r"|mittelwert|durchschnitt|anzahl|moyenne|promedio"
)
_TOTAL_CAPTION = rf"(?i)^\s*({_WORD})([\s:]|$)|\s({_WORD})\s*$"
_STATISTIC_CAPTION = rf"(?i)^\s*({_STATISTIC})([\s:.]|$)"
_CAPTION_COLUMNS, _FOOTER_ROWS, _FEWEST_TERMS, _MANY_ROWS, _FAR_ABOVE_MEAN = 4, 12, 10, 1000, 3


def find_totals(chunk: Chunk, numbers: Iterable[Float[np.ndarray, " rows"]]) -> Flags:
    """Returns the rows of totals. `numbers` are the chunk's columns of numbers, of which the first few are enough.

    One such row can hide another, so the search is repeated on the rows that are left.
    """
    values = np.array(list(itertools.islice(numbers, _COLUMNS_CHECKED)), float).reshape(-1, len(chunk))
    values[~(np.abs(values) < 1e38)] = 0
    signs = _read_signs(chunk)
    is_partial = chunk.offset > 0 or len(chunk) >= _MANY_ROWS
    is_total = np.zeros(len(chunk), bool)
    rows = np.arange(len(chunk))
    while len(rows):
        found = next((found for found in _search(values, signs, is_partial) if found.any()), None)
        if found is None:
            break
        is_total[rows[found]] = True
        rows = rows[~found]
        values = values[:, ~found]
        signs = _Signs._make(sign[..., ~found] for sign in signs)
    return is_total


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


class _Signs(NamedTuple):
    """What sets a row apart besides its numbers."""

    says_total: Flags
    says_statistic: Flags  # such as Average or Max
    is_blank: Bool[np.ndarray, "columns rows"]


def _read_signs(chunk: Chunk) -> _Signs:
    signs = _Signs(np.zeros(len(chunk), bool), np.zeros(len(chunk), bool), np.empty((0, len(chunk)), bool))
    blanks = []
    for at, column in enumerate(itertools.islice(chunk.cells.values(), _COLUMNS_CHECKED)):
        column = column.dictionary_decode() if pa.types.is_dictionary(column.type) else column
        blanks.append(_as_flags(column.is_null(nan_is_null=True)))
        if cells.is_text(column):
            blanks[-1] = blanks[-1] | _as_flags(pc.equal(column, ""))
            if at < _CAPTION_COLUMNS:
                signs.says_total[_as_flags(pc.match_substring_regex(column, _TOTAL_CAPTION))] = True
                signs.says_statistic[_as_flags(pc.match_substring_regex(column, _STATISTIC_CAPTION))] = True
    return signs._replace(is_blank=np.array(blanks))


def _as_flags(found: pa.Array) -> Flags:
    return found.fill_null(False).to_numpy(zero_copy_only=False)


def _search(values: Numbers, signs: _Signs, is_partial: bool) -> Iterator[Flags]:
    """Yields what each test finds, the surest test first."""
    yield find_subtotals(values, signs.says_total, True, is_partial)
    is_large = (values > _FAR_ABOVE_MEAN * values.mean(axis=1, keepdims=True)).sum(axis=0) > len(values) / 2
    for is_likely in (*signs.is_blank[:_CAPTION_COLUMNS], signs.says_statistic, is_large):
        yield find_subtotals(values, is_likely | signs.says_total, False, is_partial)
    yield _find_captioned_ends(values, signs)
    yield _find_sums(values, signs.says_total, is_partial)


def _find_captioned_ends(values: Numbers, signs: _Signs) -> Flags:
    """Returns the footer, and its like at the top: a block of captioned rows, of which one at least is no record."""
    has_caption = signs.says_total | signs.says_statistic
    rows = np.arange(len(has_caption))
    blocks = []
    for from_end in (rows[::-1][:_FOOTER_ROWS], rows[:_FOOTER_ROWS]):
        run = itertools.takewhile(lambda row: has_caption[row] or not values[:, row].any(), from_end)  # or a note
        blocks.append(list(run))
    is_record = ~np.isin(rows, [*blocks[0], *blocks[1]])
    found = np.zeros(len(rows), bool)
    for block in blocks:
        captioned = [row for row in block if has_caption[row]]
        unlike = [row for row in captioned if _is_unlike_records(values, signs, row, is_record)]
        if any(signs.says_total[row] for row in unlike) or (unlike and len(captioned) > 1):
            found[unlike] = True
            found[[row for row in captioned if not signs.says_total[row]]] = True  # a Max looks like any record
    return found


def _is_unlike_records(values: Numbers, signs: _Signs, row: int, is_record: Flags) -> bool:
    """A firm may be called Total. But it has the cells that all others have, and numbers like theirs."""
    if not is_record.any():
        return bool(signs.is_blank[:, row].any() or len(is_record) == 1)
    records = values[:, is_record]
    lacks_a_cell = signs.is_blank[:, row] & ~signs.is_blank[:, is_record].any(axis=1)
    is_a_mean = (values[:, row] % 1 != 0) & ~(records % 1).any(axis=1)
    has_terms = np.count_nonzero(records, axis=1) >= min(_FEWEST_TERMS, records.shape[1] / 2)
    is_a_sum = has_terms & (np.abs(values[:, row]) >= 0.9 * np.abs(records).sum(axis=1))
    return bool(lacks_a_cell.any() or is_a_mean.any() or is_a_sum.sum() >= max(has_terms.sum() / 2, 1))


def _find_sums(values: Numbers, has_caption: Flags, is_partial: bool) -> Flags:
    """Returns the row that holds the sum of all others, and its copy. If `is_partial`, the last may hold more."""
    values = values[np.count_nonzero(values, axis=1) > _FEWEST_TERMS]
    largest = values[np.arange(len(values)), np.abs(values).argmax(axis=1)]
    is_largest = values == largest[:, None]
    copies = is_largest.sum(axis=1)
    others = values.sum(axis=1) - copies * largest
    matches = np.isclose(largest, others, rtol=TOLERANCE, atol=0) & (copies <= 2)
    needed = np.maximum(np.count_nonzero(values, axis=0) / 3, 2)
    needed[has_caption] = 1
    is_sum = is_largest[matches].sum(axis=0) >= needed
    is_sum[-1] |= (matches & is_largest[:, -1] & (copies == 1)).any()
    exceeds = is_largest[:, -1] & (copies == 1) & (largest > others) & (values.min(axis=1) >= 0)
    if is_partial and exceeds.sum() >= max(np.count_nonzero(values[:, -1]) / 2, 2):
        is_sum[-1] = True
    return is_sum
