"""Times as int64 microseconds since the epoch, from numbers, text or typed columns."""

import datetime
import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from jaxtyping import Int64, UInt8

from hetero_mmoe.tables.cells import as_number, as_text, convert, is_numeric, refuse, refuse_rounded

Times = Int64[np.ndarray, " rows"]

SECOND = 1_000_000
_NANOSECONDS = {"s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}
_EARLIEST = 10**8 * SECOND  # the year 1973
_LATEST = 10**11 * SECOND  # the year 5138: a larger number of seconds is taken for a finer unit
_NOT_A_TIME = (
    "is not an epoch time or a date such as 2024-03-10 18:30:00. "
    "Mend the cell, or set `time_format`, for example to '%d/%m/%y %H:%M'."
)


def as_time(column: pa.Array, timezone: str = "UTC", time_format: str | None = None) -> Times:
    """Times with no offset are local to `timezone`. `time_format` is an epoch unit or a strptime pattern."""
    if pa.types.is_date(column.type):
        column = column.cast(pa.timestamp("s"))
    if not (pa.types.is_timestamp(column.type) or is_numeric(column)):
        refuse_rounded(column := as_text(column))
    refuse(column.is_null(nan_is_null=True), "is not a time. Every row needs one.")
    if pa.types.is_timestamp(column.type):
        return _from_timestamps(column, timezone)
    if time_format is not None and time_format not in _NANOSECONDS:
        return _from_pattern(column.cast(pa.string()), timezone, time_format)
    if is_numeric(column):
        return _from_epoch(column, time_format)

    times = np.empty(len(column), np.int64)
    numeric = pc.match_substring_regex(column, r"^-?\d+([.,]\d*)?([eE]\+?\d+)?$")
    for chosen, parse in (
        (numeric, lambda text: _from_epoch(_as_epoch_number(text), time_format)),
        (pc.invert(numeric), lambda text: _from_iso(text, timezone)),
    ):
        if (rows := chosen.to_numpy(zero_copy_only=False)).any():
            times[rows] = parse(pc.if_else(chosen, column, None))[rows]
    if time_format is None and not pc.all(numeric).as_py():
        problem = "is too small for an epoch time, and stands among dates. Write it as a date."
        refuse(pc.and_(numeric, pa.array(np.abs(times) < _EARLIEST)), problem)
    return times


def _as_epoch_number(text: pa.Array) -> pa.Array:
    try:
        return text.cast(pa.int64())
    except pa.ArrowInvalid:
        return pa.array(as_number(pc.replace_substring(text, ",", ".")), from_pandas=True)


def _from_epoch(numbers: pa.Array, unit: str | None) -> Times:
    if pa.types.is_float32(numbers.type):
        refuse(pc.greater(pc.abs(numbers), 2**24), "is a 32-bit float, too coarse for a time. Store integers.")
    values = numbers.fill_null(0).to_numpy()
    size = np.abs(values.astype(float))
    if unit is None:
        _refuse_compact_dates(numbers)
        if ((size > 30_000) & (size < 60_000)).all() and (size % 1).any():
            refuse(size > 0, "looks like a spreadsheet's day number. Save dates as text, or set `time_format` to 's'.")
        nanoseconds = np.select([size < 1e11, size < 1e14, size < 1e17], [10**9, 10**6, 10**3], 1)
    else:
        nanoseconds = np.full(len(values), _NANOSECONDS[unit])
    refuse(~(size * nanoseconds / 1000 < _LATEST), "is too large for a time. Check `time_format`.")
    if pa.types.is_floating(numbers.type):
        return np.round(values.astype(float) * (nanoseconds / 1000)).astype(np.int64)
    whole = values.astype(np.int64)
    return np.where(nanoseconds == 1, whole // 1000, whole * (nanoseconds // 1000))


def _refuse_compact_dates(numbers: pa.Array) -> None:
    day, hour = r"\d\d(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])", r"([01]\d|2[0-3])"
    pattern = rf"^((19|20){day}({hour}([0-5]\d){{0,2}})?|{day}{hour})$"
    for sample in (numbers[:100], numbers):
        looks_like_date = pc.match_substring_regex(sample.cast(pa.string()), pattern)
        if not pc.all(looks_like_date).as_py():
            return
    refuse(looks_like_date, "may be a date or an epoch time. Set `time_format` to a pattern ('%Y%m%d') or 's'.")


def _from_iso(text: pa.Array, timezone: str) -> Times:
    for pattern, replacement in (
        (r"([ T])(\d:\d\d)", r"\10\2"),
        (r"(:\d\d)[.,](\d{1,6})\d*", r"\1.\2"),
        (r" ?(UTC|GMT|Z)$", "Z"),
        (r" ([-+]\d\d:?\d\d)$", r"\1"),
    ):
        text = pc.replace_substring_regex(text, pattern, replacement)
    has_offset = pc.match_substring_regex(text, r":\d\d(\.\d+)?(Z|[-+]\d\d(:?\d\d)?)$")
    aware = convert(pc.if_else(has_offset, text, None), pa.timestamp("us", "UTC"), _NOT_A_TIME)
    local = convert(pc.if_else(has_offset, None, text), pa.timestamp("us"), _NOT_A_TIME)
    return _from_timestamps(aware, timezone) + _from_timestamps(local, timezone)  # the other one is zero


def _from_pattern(text: pa.Array, timezone: str, pattern: str) -> Times:
    """Python's strptime, on the distinct cells: Arrow's has no fractions, and accepts 31 February."""

    def parse(cell: str) -> str | None:
        try:
            return datetime.datetime.strptime(cell, pattern).isoformat()
        except (ValueError, re.error):  # the latter for a pattern that repeats a directive
            return None

    distinct = text.dictionary_encode()
    iso = pa.array(map(parse, distinct.dictionary.to_pylist()), pa.string()).take(distinct.indices)
    refuse(iso.is_null(), f"does not fit `time_format` {pattern!r}. Mend the cell or the format.")
    return _from_iso(iso, timezone)


def _from_timestamps(stamps: pa.Array, timezone: str) -> Times:
    if stamps.type.tz is None:
        stamps = pc.assume_timezone(stamps, timezone, ambiguous="earliest", nonexistent="latest")
    return stamps.cast(pa.timestamp("us", "UTC"), safe=False).cast(pa.int64()).fill_null(0).to_numpy()


def hour_and_weekday(times: Times, timezone: str) -> tuple[UInt8[np.ndarray, " rows"], UInt8[np.ndarray, " rows"]]:
    """In local time. Monday is 0."""
    local = pc.local_timestamp(pa.array(times, pa.timestamp("us", timezone)))
    return pc.hour(local).to_numpy().astype(np.uint8), pc.day_of_week(local).to_numpy().astype(np.uint8)


def format_time(time: int, timezone: str) -> str:
    return pc.strftime(pa.scalar(time // SECOND, pa.timestamp("s", timezone)), "%Y-%m-%d %H:%M:%S").as_py()
