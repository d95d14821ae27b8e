"""Casts from a column, text or typed, to a declared kind. A cell that does not fit raises BadCell."""

import decimal
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from jaxtyping import Float64, Int64

from hetero_mmoe import limits

MISSING = pa.array(["", "NA", "N/A", "n/a", "#N/A", "NULL", "null", "NaN", "nan", "\\N"])
_WORDS = {"1": ["true", "yes"], "0": ["false", "no"]}
_PRINTED_ITEM = re.compile(r"""'([^']*)'|"([^"]*)"|([^\s,]+)""")
_LOST_DIGITS = "is a float too large to be an exact id. Export the column as integers or text."


class BadCell(Exception):
    """`problem` continues a sentence that starts with the cell's value, and ends with a remedy."""

    def __init__(self, row: int, problem: str) -> None:
        self.row, self.problem = row, problem


def refuse(bad: Any, problem: str) -> None:
    """Raises for the first true cell of `bad`, if there is one."""
    flags = bad.fill_null(False).to_numpy(zero_copy_only=False) if isinstance(bad, pa.Array) else bad
    if flags.any():
        raise BadCell(int(flags.argmax()), problem)


def convert(column: pa.Array, target: pa.DataType, problem: str) -> pa.Array:
    """Arrow's cast, which does not say which cell failed, with a bisection that does."""
    try:
        return column.cast(target)
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
        low, high = 0, len(column)
        while high - low > 1:
            middle = (low + high) // 2
            try:
                column[low:middle].cast(target)
                low = middle
            except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
                high = middle
        raise BadCell(low, problem) from None


def is_numeric(column: pa.Array) -> bool:
    return pa.types.is_integer(column.type) or pa.types.is_floating(column.type)


def is_text(column: pa.Array) -> bool:
    return pa.types.is_string(column.type) or pa.types.is_large_string(column.type)


def has_any(column: pa.Array, characters: str) -> bool:
    """A quick look at the bytes of a text column. For a slice, it may see its neighbours too."""
    data = (column.buffers()[2] or pa.py_buffer(b"")).to_pybytes()
    return any(character.encode() in data for character in characters)


def as_text(column: pa.Array) -> pa.Array:
    """Text without outer spaces. The usual spellings of a missing value become null."""
    if column.type == pa.uuid():
        column = pa.array([cell and str(cell) for cell in column.to_pylist()], pa.string())
    text = pc.utf8_trim_whitespace(convert(column, pa.string(), "is not a single value. Is its kind right?"))
    return pc.if_else(pc.is_in(text, MISSING), None, text)


def refuse_rounded(text: pa.Array) -> None:
    """Excel saves a number of twelve digits or more with only the first six."""
    if has_any(text, "+"):
        problem = "was rounded by a spreadsheet. Export the column again, as text or with all its digits."
        refuse(pc.match_substring_regex(text, r"^-?\d([.,]\d{1,5})?E\+(1[1-9]|[2-9]\d)$"), problem)


def as_id(column: pa.Array) -> pa.Array:
    """An id's canonical text: 7, "7" and 7.0 give "7", while "007" and "7,000" stay as they are."""
    if pa.types.is_integer(column.type):
        return column.cast(pa.string())
    if pa.types.is_floating(column.type):
        values = column.to_numpy(zero_copy_only=False)
        refuse(np.abs(values) >= 2.0 ** (np.finfo(values.dtype).nmant + 1), _LOST_DIGITS)
        whole = values == np.floor(values)
        return pc.if_else(whole, as_id(pa.array(np.where(whole, values, 0).astype(np.int64))), as_text(column))
    refuse_rounded(text := as_text(column))
    if not pc.all(pc.string_is_ascii(text)).as_py():  # systems differ in how they write "é", and in their spaces
        text = pc.replace_substring(pc.utf8_normalize(text, "NFC"), "\N{NO-BREAK SPACE}", " ")
    if pc.any(booleans := pc.is_in(text, pa.array(["True", "TRUE", "False", "FALSE"]))).as_py():
        text = pc.if_else(booleans, pc.ascii_lower(text), text)  # as a typed boolean reads
    # An exponent needs a sign or a point beside it to count: "12e345" may well be hexadecimal.
    pattern = r"^-?\d+(\.0+|,(0|00|0000+)|\.\d+[eE]\+?\d{1,3}|[eE]\+\d{1,3})$"
    written_as_float = pc.match_substring_regex(text, pattern)
    if not pc.any(written_as_float).as_py():
        return text
    spellings = pc.if_else(written_as_float, text, None).dictionary_encode()
    whole_numbers = [_whole_number(spelling) for spelling in spellings.dictionary.to_pylist()]
    canonical = pa.array(whole_numbers, pa.string()).take(spellings.indices)
    refuse(pc.and_(written_as_float, canonical.is_null()), _LOST_DIGITS)
    return pc.coalesce(canonical, text)


def _whole_number(spelling: str) -> str | None:
    value = decimal.Decimal(spelling.replace(",", "."))
    if abs(value) >= 2**53:
        return None
    if "e" not in spelling.lower():
        return spelling.rstrip("0")[:-1]
    return str(int(value)) if value == int(value) else spelling


def as_number(column: pa.Array) -> Float64[np.ndarray, " rows"]:
    """NaN where missing. Text has a decimal point and no grouping: the rewriter sees to that."""
    if not (is_numeric(column) or pa.types.is_boolean(column.type)):
        column = convert(as_text(column), pa.float64(), "is not a number. Mend the cell, or declare the column an id.")
    return column.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)


def as_label(
    column: pa.Array, positive: Sequence[str] = (), at_least: float | None = None
) -> Float64[np.ndarray, " rows"]:
    """1, 0, or NaN where missing: from 1/0, true/false or yes/no, unless a rule says what is positive."""
    if at_least is not None:
        values = as_number(column)
        return np.where(np.isnan(values), np.nan, values >= at_least)
    if positive:
        text = as_id(column)
        return as_number(pc.if_else(text.is_null(), None, pc.is_in(text, as_id(pa.array(positive)))))
    problem = "is not 0/1, true/false or yes/no. Mend it, or give the task `positive` or `at_least`."
    if not is_numeric(column):
        text = words_as_digits(as_text(column), initials=True)
        column = convert(pc.replace_substring_regex(text, ",0{1,2}$", ""), pa.float64(), problem)
    values = as_number(column)
    refuse(~np.isin(values, (0, 1)) & ~np.isnan(values), problem)
    return values


def words_as_digits(text: pa.Array, *, initials: bool) -> pa.Array:
    """Yes and true, in any case, become 1, and their opposites 0. With `initials`, so do y, t, n and f."""
    lower = pc.utf8_lower(text)
    for digit, words in _WORDS.items():
        spellings = words + [word[0] for word in words if initials]
        text = pc.if_else(pc.is_in(lower, pa.array(spellings)), digit, text)
    return text


def not_in(column: pa.Array, values: Sequence[str]) -> list[str]:
    """Those of a label's `positive` values that no cell has, as happens to a misspelt one."""
    if not values:
        return []
    is_met = pc.is_in(as_id(pa.array(values)), as_id(column).unique(), skip_nulls=True)
    return [value for value, met in zip(values, is_met.to_pylist(), strict=True) if not met]


def other_cases(column: pa.Array, values: Sequence[str]) -> list[str]:
    """The cells that are negative, but would be among a label's `positive` values in another letter case."""
    if not values:
        return []
    met, positive = as_id(column).unique().drop_null(), as_id(pa.array(values))
    is_like = pc.is_in(pc.utf8_lower(met), pc.utf8_lower(positive))
    return sorted(met.filter(pc.and_not(is_like, pc.is_in(met, positive))).to_pylist())


def as_ids(column: pa.Array) -> tuple[pa.Array, Int64[np.ndarray, " rows"]]:
    """All the cells' ids, and how many each cell has. In text, `,` `|` or `;` separates them."""
    items, rows = _items(column, _split_ids, limits.IDS_IN_A_CELL)
    try:
        ids = as_id(items)
    except BadCell as bad:
        raise BadCell(int(rows[bad.row]), f"has an item that {bad.problem}") from None
    valid = ids.is_valid().to_numpy(zero_copy_only=False)
    return ids.drop_null(), np.bincount(rows[valid], minlength=len(column))


def as_vector(column: pa.Array) -> tuple[Float64[np.ndarray, " items"], Int64[np.ndarray, " rows"]]:
    """All the cells' numbers, and how many each cell has. In text, spaces separate them too."""
    items, rows = _items(column, _split_numbers, limits.VECTOR_WIDTH)
    try:
        values = as_number(items)
        refuse(~(np.abs(values) <= np.finfo(np.float32).max), "is not finite.")
    except BadCell as bad:
        raise BadCell(
            int(rows[bad.row]), "has an item that is not a finite number. A missing vector is an empty cell."
        ) from None
    return values, np.bincount(rows, minlength=len(column))


def _items(
    column: pa.Array, split: Callable[[pa.Array], pa.Array], most: int
) -> tuple[pa.Array, Int64[np.ndarray, " items"]]:
    """The items of all cells, and the row of each. A cell is a list, a single number, or text to `split`."""
    if is_numeric(column):
        rows = np.flatnonzero(~np.isnan(as_number(column)))
        return column.take(rows), rows
    if not isinstance(column, pa.ListArray | pa.LargeListArray | pa.FixedSizeListArray):
        column = split(as_text(column))
    counts = pc.list_value_length(column).fill_null(0).to_numpy()
    refuse(counts > most, f"has more than {most:,} items, which is the limit. Shorten it.")
    return column.flatten(), np.repeat(np.arange(len(column)), counts)


def _without_brackets(text: pa.Array) -> pa.Array:
    return as_text(pc.replace_substring_regex(text, r"(?s)^[\[{(](.*)[\]})]$", r"\1"))


def _split_numbers(text: pa.Array) -> pa.Array:
    """Where something else separates the numbers, a comma inside one is a decimal comma."""
    text = _without_brackets(text)
    is_decimal = pc.match_substring_regex(text, r"^-?\d+(,\d+)?([\s|;]+-?\d+(,\d+)?)+$")
    return pc.split_pattern_regex(
        pc.if_else(is_decimal, pc.replace_substring(text, ",", "."), text), r"\s*[,|;]\s*|\s+"
    )


def _split_ids(text: pa.Array) -> pa.Array:
    """Arrow splits most cells. Lists as Python and NumPy print them, `['a, b' 'c']` or `[1 2]`, need a scan."""
    printed = pc.match_substring_regex(text, r"""(?s)^[\[{(](\s*['"].*|[-\d\s.]+|.*,\s*['"].*)[\]})]$""")
    distinct = pc.if_else(printed, text, None).dictionary_encode()
    scanned = [
        ["".join(item) for item in _PRINTED_ITEM.findall(cell[1:-1])] for cell in distinct.dictionary.to_pylist()
    ]
    lists = pa.array(scanned, pa.list_(pa.string())).take(distinct.indices)
    return pc.coalesce(lists, pc.split_pattern_regex(_without_brackets(text), "[,|;]"))
