"""Times as int64 microseconds since the epoch, from numbers, text or typed columns."""

import contextlib
import datetime
import re
import zoneinfo
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from jaxtyping import Int64

from hetero_mmoe.tables.cells import as_number, as_text, convert, each_distinct, is_numeric, refuse, refuse_rounded

Microseconds = Int64[np.ndarray, " rows"]

SECOND, MINUTE, HOUR, DAY = 10**6, 60 * 10**6, 3600 * 10**6, 86400 * 10**6
EARLIEST = 10**8 * SECOND  # the year 1973: a smaller number counts something else than seconds since the epoch
ISO = r"^\d{4}-\d\d-\d\d([ T]\d|$)"
_LATEST = 10**11 * SECOND  # the year 5138: a larger number of seconds is taken for a finer unit
_NANOSECONDS = {"s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}
_EPOCHS_OF_REQUESTS = (1.6e9, 2e9)  # the seconds from 2020 to 2033
_DAYS_BEFORE_1970 = 25569  # as spreadsheets count
_DAY, _HOUR = r"\d\d(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])", r"([01]\d|2[0-3])"
_COMPACT = {
    "%Y%m%d": rf"^(19|20){_DAY}$",
    "%y%m%d%H": rf"^{_DAY}{_HOUR}$",
    **{f"%Y%m%d%H{'%M%S'[: 2 * n]}": rf"^(19|20){_DAY}{_HOUR}([0-5]\d){{{n}}}$" for n in range(3)},
}
_YEAR_LAST = r"^[0-3]?\d[0-3]\d(19|20)\d\d$"  # no pattern can read these, since a number loses its first zero
_ZONES = ("America/New_York", "America/Denver", "America/Los_Angeles", "Europe/Paris", "Europe/Athens", "Asia/Tokyo")
_NOT_A_TIME = (
    "is not an epoch time or a date such as 2024-03-10 18:30:00. "
    "Mend the cell, or set `time_format`, for example to '%d/%m/%y %H:%M'."
)


class Times(NamedTuple):
    """The two readings differ only for a local time that a change of the clocks repeats. All are 0 where missing."""

    earliest: Microseconds
    latest: Microseconds
    span: Microseconds  # of the last unit that is written: a day for 2024-03-10, a minute for 2024-03-10 18:30
    is_local: Int64[np.ndarray, " rows"]  # 1 where the cell names no zone, and is no epoch time

    @classmethod
    def missing(cls, rows: int) -> "Times":
        return cls(*np.zeros((len(cls._fields), rows), np.int64))


def find_ends(times: Microseconds) -> tuple[int, int]:
    """Returns the least and the greatest. For a few, `min` and `max` take several times as long."""
    return times.item(times.argmin()), times.item(times.argmax())


def is_pattern(time_format: str | None) -> bool:
    return time_format not in (None, "auto", "days", *_NANOSECONDS)


def as_times(column: pa.Array, timezone: str, time_format: str | None, is_request: bool = False) -> Times:
    """Returns a column's times.

    Times with no offset are local to `timezone`. `time_format` is a unit of numbers, or a strptime pattern.
    """
    if pa.types.is_date(column.type):
        return _from_timestamps(column.cast(pa.timestamp("s")), timezone, DAY)
    if pa.types.is_timestamp(column.type):
        return _from_timestamps(column, timezone, max(_NANOSECONDS[column.type.unit] // 1000, 1))
    if not is_numeric(column):
        refuse_rounded(column := as_text(column).cast(pa.string()))
    if time_format and is_pattern(time_format):
        return _from_pattern(as_text(column, ["nan"]), timezone, time_format)
    if is_numeric(column):
        return _from_numbers(column, timezone, time_format, is_request)
    numeric = pc.match_substring_regex(column, r"^-?\d+([.,]\d*)?([eE]\+?\d+)?$")
    if not pc.any(numeric).as_py():
        return _from_iso(column, timezone)
    try:
        numbers = (text := pc.if_else(numeric, column, None)).cast(pa.int64())
    except pa.ArrowInvalid:
        numbers = pa.array(as_number(pc.replace_substring(text, ",", ".")), from_pandas=True)
    found = _from_numbers(numbers, timezone, time_format, is_request)
    if pc.all(numeric).as_py():
        return found
    problem = "is too small for an epoch time, and stands among dates. Write it as a date."
    refuse((found.span > 0) & (np.abs(found.earliest) < EARLIEST) & (time_format not in _NANOSECONDS), problem)
    return Times(*np.add(found, _from_iso(pc.if_else(numeric, None, column), timezone)))


def _from_numbers(numbers: pa.Array, timezone: str, unit: str | None, is_request: bool) -> Times:
    if pa.types.is_int64(numbers.type) and len(numbers) and not numbers.null_count and unit in (None, "auto", "ms"):
        whole = numbers.to_numpy()
        least, greatest = find_ends(whole)
        if least >= 10**12 and greatest < 10**13:  # milliseconds, and too long or short for a compact date
            zeros = np.zeros(len(whole), np.int64)
            return Times(whole * 1000, whole * 1000, zeros + 1000, zeros)
    if pa.types.is_float32(numbers.type):
        refuse(pc.greater(pc.abs(numbers), 2**24), "is a 32-bit float, too coarse for a time. Store integers.")
    given = ~np.isnan(size := np.abs(numbers.to_numpy(zero_copy_only=False).astype(float)))
    values = numbers.to_numpy() if given.all() else pc.if_else(given, numbers, 0).to_numpy()
    size[~given] = 0
    if unit == "days" and size.max(initial=0) < 10**6:  # larger ones are another table's epoch times
        local = np.round((values.astype(float) - _DAYS_BEFORE_1970) * (DAY // 1000)).astype(np.int64)
        return _from_timestamps(pa.array(local, pa.timestamp("ms"), mask=~given), timezone, np.where(size % 1, 1, DAY))
    if unit not in _NANOSECONDS:
        # One epoch second in a hundred looks like %y%m%d%H, and a request may have no other time.
        if not (is_request and _EPOCHS_OF_REQUESTS[0] <= size.max(initial=0) < _EPOCHS_OF_REQUESTS[1]):
            _refuse_compact_dates(numbers, int(given.argmax()))
        if ((size[given] > 30_000) & (size[given] < 60_000)).all() and (size % 1).any():
            refuse(given, "looks like a spreadsheet's day number. Set `time_format` to days, or to s for seconds.")
    guessed = np.take([10**9, 10**6, 10**3, 1], np.searchsorted([1e11, 1e14, 1e17], size, "right"))
    nanoseconds = np.full(len(size), _NANOSECONDS[unit]) if unit in _NANOSECONDS else guessed
    refuse(
        ~(size < np.minimum(_LATEST * 1000.0 / nanoseconds, 2.0**63)), "is too large for a time. Check `time_format`."
    )
    span, whole = np.maximum(nanoseconds // 1000, 1), values.astype(np.int64)
    found = np.where(nanoseconds == 1, whole // 1000, whole * span)
    if pa.types.is_floating(numbers.type):
        found, span = (
            np.round(values.astype(float) * (nanoseconds / 1000)).astype(np.int64),
            np.where(size % 1, 1, span),
        )
    return Times(found, found, span * given, np.zeros_like(found))


def _refuse_compact_dates(numbers: pa.Array, first_row: int) -> None:
    first = str(numbers[first_row].as_py()).removesuffix(".0")
    for pattern, shape in _COMPACT.items():
        if re.match(shape, first) and pc.all(pc.match_substring_regex(numbers.cast(pa.string()), shape)).as_py():
            refuse(numbers.is_valid(), f"may be a date or an epoch time. Set `time_format` to '{pattern}' or 's'.")
    if re.match(_YEAR_LAST, first) and pc.all(pc.match_substring_regex(numbers.cast(pa.string()), _YEAR_LAST)).as_py():
        refuse(numbers.is_valid(), "may be a date or a count. Write it like 2024-04-26, or set `time_format` to 's'.")


def _from_iso(text: pa.Array, timezone: str, span: int | None = None) -> Times:
    text, zones = (text, pa.repeat("", len(text))) if (stamps := _parsed(text)) is not None else _local_and_zone(text)
    if stamps is None and (stamps := _parsed(text)) is None:
        text = pc.replace_substring_regex(text, r"([ T])(\d:\d\d)", r"\10\2")
        text = pc.replace_substring_regex(text, r"(:\d\d)[.,](\d{1,6})\d*", r"\1.\2")
        stamps = convert(text, pa.timestamp("us"), _NOT_A_TIME)
    written = np.searchsorted([10, 13, 16, 19, 23], pc.binary_length(text).fill_null(0).to_numpy())
    spans = span or np.take([DAY, HOUR, MINUTE, SECOND, 1000, 1], written)
    total = np.array(Times.missing(len(text)))
    for name in zones.unique().to_pylist():
        own, zone = pc.equal(zones, name), _zone(name, timezone)
        if zone is None:
            refuse(own, f"has the zone {name[:30]!r}, which is not known. Set `timezone` to one that uses that name.")
        found = _from_timestamps(pc.if_else(own, stamps, None), zone or "UTC", spans)
        total += found._replace(is_local=found.is_local * (name == ""))
    return Times(*total)


def _local_and_zone(text: pa.Array) -> tuple[pa.Array, pa.Array]:
    if pc.all(pc.match_substring_regex(text, r"\d[-+]\d\d:\d\d$")).as_py():  # the usual form, and quick to cut
        return pc.utf8_slice_codeunits(text, 0, -6), pc.utf8_slice_codeunits(text, -6).fill_null("")
    found = pc.extract_regex(text, r"(?s)^(?P<local>[-\d]{0,10}(?:[ T][\d:]+(?:[.,]\d+)?)?)\s*(?P<zone>.*)$")
    return pc.struct_field(found, "local"), pc.struct_field(found, "zone").fill_null("")


def _parsed(text: pa.Array) -> pa.Array | None:
    """Returns ISO text as timestamps, or None. Arrow is slow to fail, so the first cells are tried first."""
    with contextlib.suppress(pa.ArrowInvalid):
        return text[:9].cast(pa.timestamp("us")) and text.cast(pa.timestamp("us"))
    return None


def _zone(name: str, timezone: str) -> str | None:
    """Returns a zone as Arrow takes it, or None.

    CST and the like count only where `timezone` or a usual zone has it.
    """
    if offset := re.fullmatch(r"(?:UTC|GMT)?([-+])(\d\d?):?([0-5]\d)?(?:\[.*]| [A-Z]+)?", name):
        return f"{offset[1]}{int(offset[2]):02}:{offset[3] or '00'}" if int(offset[2]) < 24 else None
    if name.upper() in ("", "Z", "UTC", "GMT", "Z[UTC]"):
        return "UTC" if name else timezone
    seasons = (datetime.datetime(2024, x, 1, tzinfo=zoneinfo.ZoneInfo(z)) for z in (timezone, *_ZONES) for x in (1, 7))
    if season := next((season for season in seasons if season.tzname() == name), None):
        return season.isoformat()[-6:]
    try:
        return zoneinfo.ZoneInfo(name).key
    except (zoneinfo.ZoneInfoNotFoundError, ValueError, OSError):
        return None


def _from_pattern(text: pa.Array, timezone: str, pattern: str) -> Times:
    """Python's strptime, on the distinct cells: Arrow's has no fractions, and accepts 31 February."""

    def parse(cell: str) -> str | None:
        try:
            found = datetime.datetime.strptime(cell, pattern)
        except (ValueError, re.error):  # the latter for a pattern that repeats a directive
            return None
        return found.isoformat() + "Z" * ("%Z" in pattern and not found.tzinfo and bool(re.search("UTC|GMT", cell)))

    iso = each_distinct(text, parse)
    refuse(pc.and_(iso.is_null(), text.is_valid()), f"does not fit `time_format` {pattern!r}. Mend one of them.")
    spans = {"%f": 1, "%[ScX]": SECOND, "%M": MINUTE, "%[HI]": HOUR, "%[djawx]": DAY, "%[UWV]": 7 * DAY, "": 31 * DAY}
    return _from_iso(iso, timezone, next(span for part, span in spans.items() if re.search(part, pattern)))


def _from_timestamps(stamps: pa.Array, timezone: str, span: int | Microseconds) -> Times:
    def reading(which: str) -> Microseconds:
        aware = (
            stamps if stamps.type.tz else pc.assume_timezone(stamps, timezone, ambiguous=which, nonexistent="latest")
        )
        return aware.cast(pa.timestamp("us", "UTC"), safe=False).cast(pa.int64()).fill_null(0).to_numpy()

    is_given = stamps.is_valid().to_numpy(zero_copy_only=False).astype(np.int64)
    return Times(reading("earliest"), reading("latest"), span * is_given, is_given * (stamps.type.tz is None))
