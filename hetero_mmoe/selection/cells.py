"""Cells of any type to the floats of a block. Text is numbers or dates only if all of it is."""

import re
from collections.abc import Collection, Sequence
from typing import Literal, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from jaxtyping import Float

from hetero_mmoe.data.ids import MISSING, fingerprint
from hetero_mmoe.selection.blocks import TARGET, Block, Reading, is_binary, labelled
from hetero_mmoe.tables import cells, times
from hetero_mmoe.tables.notation import Notation
from hetero_mmoe.tables.reader import Chunk
from hetero_mmoe.tables.rewriter import ANY_NUMBER

# These two are not read, but are enough like numbers and dates to be worth a warning.
_AMOUNT = (
    r"^[-+(\x{2212}]?\p{Sc}? ?[-+]?\p{Nd}[\p{Nd}\p{Z}.,'\x{FF0E}]*[%\p{Sc})]?$"
    r"|^([A-Z]{3} )?-?[\d.,]+[.,]\d\d( [A-Z]{3})?$"  # with a currency's code
)
_OTHER_DATE = r"^(\d{1,4}([-/.]\d{1,2}[-/.]|[- ]\pL{3,9}[- ])|\pL{3,9}\.? \d{1,2}, )\d{2,4}\b"

_DATE = r"^\d{4}-\d\d-\d\d([ T]\d|$)"
_FLAG = r"^(?i:true|false|[01](\.0+)?)$"
_LABEL = rf"{_FLAG}|^(?i:yes|no|y|n)$"


class Column(NamedTuple):
    values: Float[np.ndarray, " rows"]
    kind: Literal["empty", "numbers", "times", "flags", "categories", "doubtful", "nested"]  # as in `Reading`
    word: int | None = None  # the row that showed text to be no numbers


def as_floats(column: pa.Array, categorical: bool) -> Column:
    kind = column.type
    if pa.types.is_nested(kind):
        return Column(np.full(len(column), np.nan), "nested")
    if pa.types.is_dictionary(kind):
        names = column.dictionary
        if pa.types.is_nested(names.type) or isinstance(names.type, pa.ExtensionType):  # pandas' intervals
            names = pa.array(map(str, names.to_pylist()))
        return as_floats(names.take(column.indices), True)
    if categorical:
        return Column(as_category(cells.as_id(column)), "categories")
    if cells.is_numeric(column):
        return Column(column.to_numpy(zero_copy_only=False), "numbers")
    if pa.types.is_boolean(kind):
        return Column(cells.as_number(column), "flags")
    if pa.types.is_timestamp(kind) or pa.types.is_date(kind):
        return Column(_seconds(column), "times")
    if pa.types.is_duration(kind):
        return Column(cells.as_number(column.cast(pa.duration("us"), safe=False).cast(pa.int64())) / 1e6, "numbers")
    return _from_text(cells.as_text(column))


def as_category(ids: pa.Array) -> Float[np.ndarray, " rows"]:
    """53 bits of each id's fingerprint, which a float holds exactly."""
    prints = fingerprint(ids)
    return np.where(prints == MISSING, np.nan, prints >> np.uint64(11))


def _target(column: pa.Array, categorical: bool) -> Column:
    """`Yes`, `yes` and `true` are one class. So is `y`, unless it may be one class of many."""
    found = as_floats(column, categorical)
    is_text = cells.is_text(column.dictionary if pa.types.is_dictionary(column.type) else column)
    if is_text and found.kind in ("categories", "doubtful"):
        if not categorical and _all_match(cells.as_text(column), _LABEL):
            return Column(cells.as_label(column), "flags")
        return found._replace(values=as_category(cells.words_as_digits(cells.as_id(column), initials=False)))
    return found


def _from_text(text: pa.Array) -> Column:
    if text.null_count == len(text):
        return Column(np.full(len(text), np.nan), "empty")
    try:
        if _all_match(text, _DATE):
            return Column(_seconds(text), "times")
        return Column(cells.as_number(text), "numbers")
    except cells.BadCell as bad:
        if _all_match(text, _FLAG):
            return Column(cells.as_label(text), "flags")
        fits = pc.match_substring_regex(text, _DATE if re.match(_DATE, _first(text)) else f"{ANY_NUMBER}|{_LABEL}")
        is_mixed = pc.any(fits).as_py() and not pc.all(fits).as_py()
        word = pc.index(fits, False).as_py() if is_mixed else bad.row
    known, pattern = text.drop_null(), f"{ANY_NUMBER}|{_AMOUNT}|{_OTHER_DATE}"
    share = max(pc.mean(pc.match_substring_regex(some[:1000], pattern)).as_py() for some in (known, known.unique()))
    return Column(as_category(cells.as_id(text)), "doubtful" if share > 0.5 else "categories", word)


def _first(text: pa.Array) -> str:
    return text[pc.index(text.is_valid(), True).as_py()].as_py() if text.null_count < len(text) else ""


def _all_match(text: pa.Array, pattern: str) -> bool:
    """Most columns fail at their first cell, which is quick."""
    return bool(re.match(pattern, _first(text)) and pc.all(pc.match_substring_regex(text, pattern)).as_py())


def _seconds(dates: pa.Array) -> Float[np.ndarray, " rows"]:
    seconds, known = np.full(len(dates), np.nan), dates.is_valid().to_numpy(zero_copy_only=False)
    try:
        seconds[known] = times.as_time(dates.drop_null()) / times.SECOND
    except cells.BadCell as bad:
        raise cells.BadCell(int(np.flatnonzero(known)[bad.row]), bad.problem) from None
    return seconds


def read_columns(
    chunk: Chunk, wanted: dict[int, str], categorical: Collection[int], notation: Notation
) -> tuple[dict[int, Column], Reading]:
    chunk = chunk.plain({name: "any" for i, name in wanted.items() if i not in categorical}, notation)
    columns = {
        i: chunk.cast(name, _target if i == TARGET else as_floats, i in categorical) for i, name in wanted.items()
    }

    def having(*kinds: str) -> frozenset[int]:
        return frozenset(i for i, column in columns.items() if column.kind in kinds)

    words = tuple(
        (i, f"{chunk.origin}, row {chunk.offset + row + 1}: {str(chunk.cells.column(wanted[i])[row])[:40]!r}")
        for i, column in columns.items()
        if (row := column.word) is not None
    )
    numbers = having("numbers", "times")
    return columns, Reading(
        numbers=numbers,
        categories=having("categories", "doubtful"),
        nested=having("nested"),
        doubtful=having("doubtful"),
        flags=having("flags"),
        amounts=frozenset(i for i in numbers if not is_binary(columns[i].values)),
        words=words,
    )


def as_block(
    chunk: Chunk,
    names: Sequence[str],
    target: str | np.ndarray,
    categorical: Collection[int],
    notation: Notation,
    part: int,
) -> Block:
    """`target` is a column of the chunk, or a number for each row of its file."""
    wanted = dict(enumerate(names)) | ({TARGET: target} if isinstance(target, str) else {})
    columns, reading = read_columns(chunk, wanted, categorical, notation)
    labels = columns.pop(TARGET).values if isinstance(target, str) else target[chunk.offset :][: len(chunk)]
    dtype = np.result_type(np.float32, *{column.values.dtype for column in columns.values()})
    values = np.stack([column.values for column in columns.values()], dtype=dtype)
    return labelled(values, labels.astype(float), part, chunk.offset, reading)
