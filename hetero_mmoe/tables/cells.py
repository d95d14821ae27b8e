"""Casts from a column, text or typed, to a declared kind. A cell that does not fit raises BadCell."""

import decimal
import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from jaxtyping import Float64

_WORDS = {"1": ["true", "yes"], "0": ["false", "no"]}
_FEW = 1000  # cells, as in a request. Arrow takes longer to set up its patterns than Python takes to look at them
_CANONICAL = re.compile(r"(?!(?i:true|false)$)[-\w:/@]+", re.ASCII)
_LOST_DIGITS = "is a float too large to be an exact id. Export the column as integers or text."
_ROUNDED = "was rounded by a spreadsheet. Export the column again, as text or with all its digits."


class BadCell(Exception):
    """`problem` continues a sentence that starts with the cell's value, and ends with a remedy."""

    def __init__(self, row: int, problem: str) -> None:
        self.row, self.problem = row, problem


def refuse(bad: Any, problem: str) -> None:
    """Raises for the first true cell of `bad`, if there is one."""
    flags = bad.fill_null(False).to_numpy(zero_copy_only=False) if isinstance(bad, pa.Array) else bad
    if np.count_nonzero(flags):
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


def has_any(column: pa.Array, pieces: Iterable[str]) -> bool:
    """A quick look at the bytes of a text column. It may also see those of null cells, or of a slice's neighbours."""
    buffer = column.buffers()[2] or pa.py_buffer(b"")
    if len(column) > _FEW:
        pieces = _keep_possible(pieces, _find_byte_range(column))
    data = buffer.to_pybytes() if pieces else b""
    return any(piece.encode() in data for piece in pieces)


def _find_byte_range(text: pa.Array) -> range:
    """Returns a range that holds all of a column's bytes. It is far quicker to find than any search of the cells."""
    data = np.frombuffer(text.buffers()[2] or b"", np.uint8)
    return range(int(data.min(initial=255)), int(data.max(initial=0)) + 1)


def _keep_possible(pieces: Iterable[str], byte_range: range) -> list[str]:
    return [piece for piece in pieces if all(byte in byte_range for byte in piece.encode())]


def each_distinct(text: pa.Array, rewrite: Callable[[str], str | None]) -> pa.Array:
    coded = text.dictionary_encode()
    return pa.array(map(rewrite, coded.dictionary.to_pylist()), text.type).take(coded.indices)


def as_text(column: pa.Array, missing: Sequence[str] = ()) -> pa.Array:
    """Text without outer spaces. Empty cells, and those that are spelled as `missing`, become null."""
    text = column if is_text(column) else convert(column, pa.string(), "is not a single value. Is its kind right?")
    if pa.types.is_decimal(column.type):  # Arrow writes 0E-18 and 7.000
        text = pc.replace_substring_regex(text, r"^(?:(0)E-\d+|(-?\d+)\.0+)$", r"\1\2")
    byte_range = _find_byte_range(text) if len(text) > _FEW else range(256)
    if byte_range.start <= ord(" ") or byte_range.stop > 128:
        text = pc.utf8_trim_whitespace(text)
    else:
        missing = _keep_possible(missing, byte_range)
    is_missing = pc.is_in(text, pa.array(["", *missing])) if missing else pc.equal(text, "")
    return pc.if_else(is_missing, None, text) if is_missing.true_count else text


def refuse_rounded(text: pa.Array) -> None:
    """Refuses what Excel makes of a number of twelve digits or more: it keeps only the first six."""
    if has_any(text, "+"):
        refuse(pc.match_substring_regex(text, r"^-?\d([.,]\d{1,5})?E\+(1[1-9]|[2-9]\d)$"), _ROUNDED)


def as_id(column: pa.Array, missing: Sequence[str] = ()) -> pa.Array:
    """An id's canonical text: 7, "7" and 7.0 give "7", while "007" and "7,000" stay as they are."""
    if pa.types.is_integer(column.type):
        return column.cast(pa.string())
    if pa.types.is_floating(column.type):
        values = column.to_numpy(zero_copy_only=False)
        refuse(np.abs(values) >= 2.0 ** (np.finfo(values.dtype).nmant + 1), _LOST_DIGITS)
        whole = values == np.floor(values)
        return pc.if_else(whole, as_id(pa.array(np.where(whole, values, 0).astype(np.int64))), as_text(column, ["nan"]))
    if is_text(column) and len(column) <= _FEW:
        distinct = set(column.to_pylist()) - {None}
        if distinct.isdisjoint(missing) and all(map(_CANONICAL.fullmatch, distinct)):
            return column
    refuse_rounded(text := as_text(column, missing))
    if not pc.all(pc.string_is_ascii(text)).as_py():  # systems differ in how they write "é", and in their spaces
        # Arrow's own NFC gives different results in different versions.
        text = each_distinct(text, lambda cell: unicodedata.normalize("NFC", cell).replace("\N{NO-BREAK SPACE}", " "))
    if pc.any(booleans := pc.is_in(text, pa.array(["True", "TRUE", "False", "FALSE"]))).as_py():
        text = pc.if_else(booleans, pc.ascii_lower(text), text)  # as a typed boolean reads
    # An exponent needs a sign or a point beside it to count: "12e345" may well be hexadecimal.
    pattern = r"^-?\d+(\.0+|,(0|00|0000+)|\.\d+[eE]\+?\d{1,3}|[eE]\+\d{1,3})$"
    written_as_float = pc.match_substring_regex(text, pattern)
    if not pc.any(written_as_float).as_py():
        return text
    canonical = each_distinct(pc.if_else(written_as_float, text, None), _whole_number)
    refuse(pc.and_(written_as_float, canonical.is_null()), _LOST_DIGITS)
    _refuse_rounded_ids(text)
    return pc.coalesce(canonical, text)


def _refuse_rounded_ids(text: pa.Array) -> None:
    """Refuses an id with fewer digits than its exponent calls for, as a spreadsheet or printf's %g writes it.

    R writes a round number as 1.2e+07, with nothing lost, so a small e counts only with five decimals or more.
    """
    pattern = r"^-?\d\.(?P<decimals>\d+)(?P<letter>[eE])\+(?P<exponent>\d\d)$"
    decimals, letter, exponent = pc.extract_regex(text, pattern).flatten()
    digits = pc.binary_length(decimals)
    lacks_digits = pc.less(digits, exponent.cast(pa.int32()))
    is_cut = pc.or_(pc.equal(letter, "E"), pc.greater_equal(digits, 5))
    refuse(pc.and_(lacks_digits, is_cut), _ROUNDED)


def _whole_number(spelling: str) -> str | None:
    value = decimal.Decimal(spelling.replace(",", "."))
    if abs(value) >= 2**53:
        return None
    if "e" not in spelling.lower():
        return spelling.rstrip("0")[:-1]
    return str(int(value)) if value == int(value) else spelling


def as_number(column: pa.Array) -> Float64[np.ndarray, " rows"]:
    """NaN where missing. Text has a decimal point and no grouping: the survey sees to that."""
    if pa.types.is_float64(column.type):
        return column.to_numpy(zero_copy_only=False)
    if not (is_numeric(column) or pa.types.is_boolean(column.type)):
        problem = "is not a number. Mend the cell, list it under `missing`, or declare the column an id."
        column = convert(column if is_text(column) else as_text(column), pa.float64(), problem)
    return column.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)


def as_label(column: pa.Array, missing: Sequence[str] = ()) -> Float64[np.ndarray, " rows"]:
    """1, 0, or NaN where missing."""
    problem = "is not 0/1, true/false or yes/no. Mend it, or give the task `positive` or `at_least`."
    if not is_numeric(column):
        text = words_as_digits(as_text(column, missing), initials=True)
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


def folded_categories(ids: pa.Array) -> pa.Array:
    """Returns one spelling for all that differ in case, width, spaces or a last full stop. Yes and true become 1."""
    coded = ids.dictionary_encode()
    if not pc.all(pc.string_is_ascii(text := coded.dictionary), min_count=0).as_py():
        text = each_distinct(text, lambda cell: unicodedata.normalize("NFKC", cell).casefold())
    text = pc.replace_substring_regex(pc.ascii_lower(text), r"\s{2,}", " ")
    text = words_as_digits(pc.replace_substring_regex(text, r"([^.])\.$", r"\1"), initials=False)
    for initial, digit in {"y": "1", "n": "0"}.items():
        text = pc.if_else(pc.equal(text, initial), digit, text)
    return text.take(coded.indices)


def is_among(classes: pa.Array, values: pa.Array) -> pa.Array:
    """Returns which of a label's `classes` are among the `values`, in any letter case."""
    return pc.is_in(pc.utf8_lower(as_id(classes)), pc.utf8_lower(as_id(values)))


def unmet(classes: pa.Array, positive: Sequence[str]) -> list[str]:
    """The `positive` values that none of a label's `classes` is."""
    is_met = is_among(pa.array(positive, pa.string()), classes.unique()).to_pylist()
    return [value for value, met in zip(positive, is_met, strict=True) if not met]
