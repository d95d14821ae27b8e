"""The kind of a column that nobody has declared, for selection. Text is numbers or dates only if all of it is."""

import contextlib
import re
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hetero_mmoe.tables import cells, times
from hetero_mmoe.tables.survey import ANY_DATE, ANY_NUMBER, NoSuchDay, Place, Survey

# These two are not read, but are enough like numbers and dates to be worth a warning.
_AMOUNT = (
    r"^[-+(\x{2212}]?\p{Sc}? ?[-+]?\p{Nd}[\p{Nd}\p{Z}.,'\x{FF0E}]*[%\p{Sc})]?$"
    r"|^([A-Z]{3} )?-?[\d.,]+[.,]\d\d( [A-Z]{3})?$"  # with a currency's code
)
_OTHER_DATE = r"^(\d{1,4}([-/.]\d{1,2}[-/.]|[- ]\pL{3,9}[- ])|\pL{3,9}\.? \d{1,2}, )\d{2,4}\b"
_FLAG = r"^(?i:true|false|[01](\.0+)?)$"
_LABEL = rf"{_FLAG}|^(?i:yes|no|y|n)$"


class Inferred(NamedTuple):
    """`doubtful` categories look like numbers or dates. A `blank` column has only gaps, or ids such as NA."""

    values: Any  # floats, with times in seconds; for categories, Arrow's canonical text
    kind: Literal["empty", "blank", "numbers", "times", "flags", "categories", "doubtful", "nested"]
    word: int | None = None  # the row that showed text to be no numbers


def infer(
    column: pa.Array,
    categorical: bool,
    is_target: bool,
    missing: Sequence[str],
    missing_ids: Sequence[str],
    survey: Survey,
    place: Place,
) -> Inferred:
    kind, gaps = column.type, np.full(len(column), np.nan)

    def categories() -> pa.Array:
        """Returns the column as ids. In a target, `Yes`, `yes` and `true` are one class."""
        ids = cells.as_id(column, missing_ids)
        return cells.words_as_digits(ids, initials=False) if is_target and cells.is_text(column) else ids

    if pa.types.is_nested(kind):
        return Inferred(gaps, "nested")
    if categorical:
        return Inferred(categories(), "categories")
    if cells.is_numeric(column):
        return Inferred(column.to_numpy(zero_copy_only=False), "numbers")
    if pa.types.is_boolean(kind):
        return Inferred(cells.as_number(column), "flags")
    if pa.types.is_timestamp(kind) or pa.types.is_date(kind):
        return _seconds(column)
    if pa.types.is_duration(kind):
        return Inferred(cells.as_number(column.cast(pa.duration("us"), safe=False).cast(pa.int64())) / 1e6, "numbers")
    if (text := cells.as_text(column, missing)).null_count == len(text):
        return Inferred(gaps, "empty" if categories().null_count == len(text) else "blank")
    plain = not cells.is_text(column) or survey.is_plain(text, place)
    with contextlib.suppress(NoSuchDay):  # codes such as 40-50-6000 only look like dates
        text = survey.dates(text, place) if _all_match(text, ANY_DATE) else text
    text = survey.numbers(text, place) if not plain and _all_match(text, ANY_NUMBER) else text
    try:
        return _seconds(text) if _all_match(text, times.ISO) else Inferred(cells.as_number(text), "numbers")
    except cells.BadCell as bad:
        if _all_match(text, _LABEL if is_target else _FLAG):
            return Inferred(cells.as_label(text), "flags")
        fits = pc.match_substring_regex(text, times.ISO if _starts(text, times.ISO) else f"{ANY_NUMBER}|{_LABEL}")
        word = pc.index(fits, False).as_py() if pc.any(fits).as_py() and not pc.all(fits).as_py() else bad.row
    known, pattern = text.drop_null(), f"{ANY_NUMBER}|{_AMOUNT}|{_OTHER_DATE}"
    share = max(pc.mean(pc.match_substring_regex(some[:1000], pattern)).as_py() for some in (known, known.unique()))
    return Inferred(categories(), "doubtful" if share > 0.5 else "categories", word)


def _starts(text: pa.Array, pattern: str) -> bool:
    return bool(re.match(pattern, text[pc.index(text.is_valid(), True).as_py()].as_py()))


def _all_match(text: pa.Array, pattern: str) -> bool:
    """Most columns fail at their first cell, which is quick."""
    return _starts(text, pattern) and bool(pc.all(pc.match_substring_regex(text, pattern)).as_py())


def _seconds(dates: pa.Array) -> Inferred:
    found = times.as_times(dates, "UTC", None)
    return Inferred(np.where(found.span > 0, found.earliest / times.SECOND, np.nan), "times")
