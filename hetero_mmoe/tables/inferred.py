"""The kind of a column that nobody has declared, for selection: numbers, dates, flags or categories."""

import contextlib
import re
import unicodedata
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hetero_mmoe.tables import amounts, cells, column_names, digits, times
from hetero_mmoe.tables.survey import ANY_DATE, ANY_NUMBER, NoSuchDay, Place, Survey, is_day

# It is not read, but is enough like a date to be worth a notice.
_OTHER_DATE = r"^(\d{1,4}([-/.]\d{1,2}[-/.]|[- ]\pL{3,9}[- ])|\pL{3,9}\.? \d{1,2}, )\d{2,4}\b"
_PLACEHOLDER = (
    r"(?i)^(\p{Sc}? ?[\p{Pd}?.*_]+ ?\p{Sc}?|#[\pL/0]+[!?]|#+|#nv|n[./]?[ad]\.?|k\.? ?a\.?|unk(nown)?|none|nil|null|nat"
    r"|missing|\(?blank\)?|undefined|tb[acd]|not (available|applicable|known|provided)|0000-00-00.*)$"
)
_FLAG = r"^(?i:true|false|[01](\.0+)?)$"
_LABEL = rf"{_FLAG}|^(?i:yes|no|y|n)$"
_FIRST_CELLS, _LOOKED_AT, _FEW_VALUES, _MOST_STRAYS, _RARE_UNIT = 64, 1000, 10, 0.02, 0.005
_MOST_WORDS_AS_GAPS = 0.05  # of the rows


class Strays(NamedTuple):
    """The cells among numbers or dates that are neither, and are read as gaps."""

    cells: int = 0
    commonest: str = ""
    words: tuple[tuple[str, int], ...] = ()  # those that are no usual sign of a gap, with their counts

    def are_too_many(self, rows: int, allowed: int = 1) -> bool:
        """Returns whether a column that must be numbers or dates has too many words to take them for gaps."""
        return sum(count for _, count in self.words) > max(_MOST_WORDS_AS_GAPS * rows, allowed)


class Inferred(NamedTuple):
    """`doubtful` categories look like numbers or dates. A `blank` column has only gaps, or ids such as NA."""

    values: Any  # floats, with times in seconds; for categories, Arrow's text in one spelling
    kind: Literal["empty", "blank", "numbers", "times", "flags", "categories", "doubtful", "nested"]
    word: int | None = None  # the row that showed text to be no numbers
    units: tuple[str, ...] = ()  # as `amounts` names them
    strays: Strays = Strays()
    is_digits: bool = False  # compact dates, or numbers or categories with leading zeros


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
        return cells.folded_categories(cells.as_id(column, missing_ids))

    if pa.types.is_nested(kind):
        return Inferred(gaps, "nested")
    if categorical:
        return Inferred(categories(), "categories")
    is_declared = place.notation.is_numeric(place.column)
    if cells.is_numeric(column):
        if not (is_target or is_declared) and digits.find_compact_format(column):
            return _compact_dates(column, survey, place)
        return Inferred(column.to_numpy(zero_copy_only=False), "numbers")
    if pa.types.is_boolean(kind):
        return Inferred(cells.as_number(column), "flags")
    if pa.types.is_timestamp(kind) or pa.types.is_date(kind):
        return _seconds(column)
    if pa.types.is_duration(kind):
        return Inferred(cells.as_number(column.cast(pa.duration("us"), safe=False).cast(pa.int64())) / 1e6, "numbers")
    if (written := cells.as_text(column, missing)).null_count == len(written):
        return Inferred(gaps, "empty" if categories().null_count == len(written) else "blank")
    if is_declared:
        return tolerantly(written, False, survey, place)
    if not is_target and digits.find_compact_format(written):
        return _compact_dates(written, survey, place)
    is_padded = not is_target and digits.are_padded(written)
    if is_padded and column_names.names_a_code(place.column):
        return Inferred(categories(), "categories", is_digits=True)
    found = _infer_text(column, written, categories, is_target, survey, place)
    return found._replace(is_digits=is_padded and found.kind == "numbers")


def _infer_text(
    column: pa.Array,
    written: pa.Array,
    categories: Callable[[], pa.Array],
    is_target: bool,
    survey: Survey,
    place: Place,
) -> Inferred:
    text, plain = written, not cells.is_text(column) or survey.is_plain(written, place)
    with contextlib.suppress(NoSuchDay):  # codes such as 40-50-6000 only look like dates
        text = survey.dates(text, place) if _all_match(text, ANY_DATE) else text
    text = survey.numbers(text, place) if not plain and _all_match(text, ANY_NUMBER) else text
    try:
        if _all_match(text, times.ISO):
            return _seconds(text)
        cells.as_number(text[:_FIRST_CELLS])  # Arrow is slow to fail on a whole column of words
        return Inferred(cells.as_number(text), "numbers")
    except cells.BadCell as bad:
        if _all_match(text, _LABEL if is_target else _FLAG):
            return Inferred(cells.as_label(text), "flags")
        word = bad.row
    distinct = written.drop_null().unique()
    if not len(meant := distinct.filter(pc.invert(pc.match_substring_regex(distinct, _PLACEHOLDER)))):
        return Inferred(np.full(len(column), np.nan), "blank")
    looked_at = _in_ascii_digits(meant[:_LOOKED_AT])
    if _share(looked_at, r"\d") <= 0.5:  # the patterns below are slow to compile
        return Inferred(categories(), "categories", word)
    of_dates = _share(looked_at, ANY_DATE)
    if of_dates <= 0.5 and amounts.measure_share(looked_at) <= 0.5 and _share(looked_at, _OTHER_DATE) <= 0.5:
        return Inferred(categories(), "categories", word)
    with contextlib.suppress(NoSuchDay):
        found = tolerantly(written, of_dates > 0.5, survey, place)
        if _is_convincing(found, len(meant), len(written) - written.null_count) and not (
            is_target and found.strays.words
        ):
            return found
    fits = pc.match_substring_regex(written, ANY_DATE if of_dates > 0.5 else ANY_NUMBER)
    return Inferred(categories(), "doubtful", max(pc.index(fits, False).as_py(), 0))


def _compact_dates(column: pa.Array, survey: Survey, place: Place) -> Inferred:
    return tolerantly(digits.separate_dates(column), True, survey, place)._replace(is_digits=True)


def _is_convincing(found: Inferred, distinct: int, filled: int) -> bool:
    """One word, such as `never`, may stand for any number of gaps. A few values, as in `1, 2, many`, are categories."""
    counts = [count for _, count in found.strays.words]
    if distinct <= _FEW_VALUES:
        return not counts and len(amounts.distinct_units(found.units)) < 2
    return sum(counts[1:]) <= max(_MOST_STRAYS * filled, 2)


def tolerantly(written: pa.Array, are_dates: bool, survey: Survey, place: Place) -> Inferred:
    text = _in_ascii_digits(written)
    if are_dates:
        text = digits.separate_dates(text)
        date = pc.struct_field(pc.extract_regex(text, ANY_DATE), "date")
        days = pa.array([day for day in date.unique().drop_null().to_pylist() if is_day(day)], date.type)
        found = _seconds(survey.dates(pc.if_else(pc.is_in(date, days), text, None), place))
    else:
        found = _amounts(text, survey, place)
    tally = written.filter(np.isnan(found.values)).drop_null().value_counts()
    if not len(tally := tally.take(np.argsort(-tally.field("counts").to_numpy(), kind="stable"))):
        return found
    words = tally.filter(pc.invert(pc.match_substring_regex(tally.field("values"), _PLACEHOLDER))).to_pylist()
    count, commonest = pc.sum(tally.field("counts")).as_py(), tally.field("values")[0].as_py()
    return found._replace(strays=Strays(count, commonest, tuple((x["values"], x["counts"]) for x in words)))


def _amounts(text: pa.Array, survey: Survey, place: Place) -> Inferred:
    """A word that is no known unit counts as one only if most cells have it. A very rare unit is a slip."""
    parts = amounts.split(text)
    is_number = pc.match_substring_regex(parts.digits, ANY_NUMBER)
    counts = {x["values"]: x["counts"] for x in parts.units.filter(is_number).value_counts().to_pylist()}
    total, usual = sum(counts.values()), max(counts, key=counts.__getitem__, default="")
    alike = [unit for unit in counts if unit and len(amounts.distinct_units([usual, unit])) == bool(usual)]
    alike = alike if amounts.is_known(usual) or sum(map(counts.__getitem__, alike)) > total / 2 else []
    if usual in alike and usual.isalpha():  # an unknown word that only 1 has is the singular, as in "1 child"
        of_others = set(parts.units.filter(pc.not_equal(parts.digits, "1")).unique().to_pylist())
        singular = [x for x in counts if x and x not in of_others and x[0] == usual[0] and not amounts.is_known(x)]
        parts = parts._replace(
            units=pc.if_else(pc.is_in(parts.units, pa.array(singular, pa.string())), usual, parts.units)
        )
    units = alike + [x for x, count in counts.items() if (amounts.is_known(x) or not x) and count > _RARE_UNIT * total]
    is_read = pc.and_(
        is_number, pc.or_(pc.is_in(parts.units, pa.array(units, pa.string())), pc.equal(parts.digits, "0"))
    )
    parts = parts._replace(digits=pc.if_else(is_read, parts.digits, None), units=pc.if_else(is_read, parts.units, None))
    values = survey.amount_values(parts, place)
    return Inferred(values, "numbers", units=tuple(parts.units.filter(values != 0).unique().drop_null().to_pylist()))


def _in_ascii_digits(text: pa.Array) -> pa.Array:
    if pc.all(pc.string_is_ascii(text), min_count=0).as_py():
        return text
    if not pc.any(pc.match_substring_regex(text, r"[\x{FF00}-\x{FFEF}\x{B2}\x{B3}]")).as_py():
        return text
    return cells.each_distinct(text, lambda cell: unicodedata.normalize("NFKC", cell))


def _share(text: pa.Array, pattern: str) -> float:
    return pc.mean(pc.match_substring_regex(text, pattern)).as_py()


def _all_match(text: pa.Array, pattern: str) -> bool:
    """Most columns fail at their first cell, which is quick."""
    first = text[0].as_py() or text[pc.index(text.is_valid(), True).as_py()].as_py()
    return bool(re.match(pattern, first) and pc.all(pc.match_substring_regex(text, pattern)).as_py())


def _seconds(dates: pa.Array) -> Inferred:
    found = times.as_times(dates, "UTC", None)
    return Inferred(np.where(found.span > 0, found.earliest / times.SECOND, np.nan), "times")
