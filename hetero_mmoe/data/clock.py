"""A log's times: how finely they tick, the period that they cover, and their local hours."""

import functools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from jaxtyping import UInt8

from hetero_mmoe.tables.chunk import Chunk
from hetero_mmoe.tables.times import DAY, EARLIEST, HOUR, MINUTE, SECOND, Microseconds, Times, find_ends

UNITS = (
    DAY,
    HOUR,
    *(minutes * MINUTE for minutes in (30, 20, 15, 10, 5, 3, 2, 1)),
    *(seconds * SECOND for seconds in (30, 20, 15, 10, 5, 1)),
    1000,
    1,
)
_SURELY_A_DATE = 6 * EARLIEST  # the year 1989
# For each hour of the week that began on 1 January 1970, a Thursday.
_HOURS = np.tile(np.arange(24, dtype=np.uint8), 7)
_WEEKDAYS = np.array([3, 4, 5, 6, 0, 1, 2], np.uint8).repeat(24)
_JUMP = 5  # a time that has lost a digit is ten times smaller


@dataclass(frozen=True)
class Clock:
    """What the training log showed of its times. A model keeps it, to treat later rows alike."""

    first: int  # impression
    last: int
    tick: int  # the largest unit of which all impressions' times are whole multiples
    rounding: dict[str, Any]  # for each column of times, the grids of rounding.py that its values showed

    def last_tick(self, latest: Microseconds, until: Microseconds) -> Microseconds:
        """The time to give a thing that is known from `until` on: only impressions from then on are later than it."""
        return np.maximum(latest, until - 1 - (until - 1 - self.first) % self.tick)

    @property
    def last_tick_in_sql(self) -> str:
        return f"greatest(time, until - 1 - ((until - 1 - ({self.first})) % {self.tick} + {self.tick}) % {self.tick})"


def tick(first: int, step: int, timezone: str) -> int:
    """Returns the largest unit that fits impressions which start at `first` and differ by multiples of `step`."""
    local = int(wall_clock(np.array([first]), timezone)[0])
    return next(unit for unit in UNITS if math.gcd(step, local) % unit == 0)


class Period:
    """The range of the times met so far. One that is out of all proportion to it is in another unit, or cut short."""

    def __init__(self, ends: tuple[int, int] | None = None) -> None:
        self.ends = ends

    def add(self, chunk: Chunk, column: str, times: Times) -> None:
        if not len(given := times.earliest[times.span > 0]):
            return
        low, high = self.ends or (int(np.partition(given, len(given) // 2)[len(given) // 2]),) * 2
        least, greatest = find_ends(given)
        self.ends = min(low, least), max(high, greatest)
        if not disagree(*self.ends):
            return
        for outwards in (np.r_[low, np.sort(given[given < low])[::-1]], np.r_[high, np.sort(given[given > high])]):
            if (jumps := disagree(outwards[:-1], outwards[1:])).any():
                usual, stray = outwards[jumps.argmax() :][:2].tolist()
                row = int(((times.earliest == stray) & (times.span > 0)).argmax())
                raise chunk.refuse(column, row, far_apart(stray, usual))


def disagree(a: Any, b: Any) -> Any:
    """Returns whether one is a date, and the other far too small for one. They are times, or arrays of times."""
    return ((a >= _SURELY_A_DATE) & (b < a // _JUMP)) | ((b >= _SURELY_A_DATE) & (a < b // _JUMP))


def far_apart(stray: int, usual: int) -> str:
    return (
        f"is read as {format_time(stray, 'UTC')}, and the log's other times are near {format_time(usual, 'UTC')[:10]}. "
        "If the row is cut short, mend it. If a table has a spreadsheet's day numbers, set `time_format` to days. "
        "Write any other count as a date."
    )


def wall_clock(times: Microseconds, timezone: str) -> Microseconds:
    """Returns the times as a clock in `timezone` shows them."""
    if timezone == "UTC":
        return times
    if len(times):
        first, last = find_ends(times)
        offset = _find_offset_of_day(first // DAY, timezone) if first // DAY == last // DAY else None
        if offset is not None:
            return times + offset
    return _convert_to_local(times, timezone)


@functools.lru_cache(maxsize=64)
def _find_offset_of_day(day: int, timezone: str) -> int | None:
    """Returns a zone's offset throughout a day of UTC, or None if it changes. Nearly all requests are of today."""
    ends = np.array([day * DAY, (day + 1) * DAY - 1])
    at_start, at_end = (_convert_to_local(ends, timezone) - ends).tolist()
    return at_start if at_start == at_end else None


def _convert_to_local(times: Microseconds, timezone: str) -> Microseconds:
    return pc.local_timestamp(pa.array(times, pa.timestamp("us", timezone))).cast(pa.int64()).to_numpy()


def hour_and_weekday(times: Microseconds, timezone: str) -> tuple[UInt8[np.ndarray, " rows"], ...]:
    """Returns the local hours and weekdays. Monday is 0."""
    hour_of_week = wall_clock(times, timezone) // HOUR % len(_HOURS)
    return _HOURS[hour_of_week], _WEEKDAYS[hour_of_week]


def format_time(time: int, timezone: str) -> str:
    return pc.strftime(pa.scalar(time // SECOND, pa.timestamp("s", timezone)), "%Y-%m-%d %H:%M:%S").as_py()
