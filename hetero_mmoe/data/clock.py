"""When a thing became known: at the end of the span that its written time stands for. docs/data.md has the rules."""

import math
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from jaxtyping import UInt8

from hetero_mmoe.tables.chunk import Chunk
from hetero_mmoe.tables.times import DAY, EARLIEST, HOUR, MINUTE, SECOND, Microseconds, Times

_UNITS = (DAY, HOUR, MINUTE, SECOND, 1000, 1)
_CONVINCING = 50  # so many distinct times, all on the hour, were rounded to it
_SURELY_A_DATE = 6 * EARLIEST  # the year 1989
_JUMP = 5  # a time that has lost a digit is ten times smaller


@dataclass(frozen=True)
class Clock:
    """What the training log showed of its times. A model keeps it, to treat later rows alike."""

    first: int  # impression
    last: int
    tick: int  # the largest unit of which all impressions' times are whole multiples
    rounding: dict[str, int]  # for each column of times, the unit that its values showed

    def last_tick(self, latest: Microseconds, until: Microseconds) -> Microseconds:
        """The time to give a thing that is known from `until` on: only impressions from then on are later than it."""
        return np.maximum(latest, until - 1 - (until - 1 - self.first) % self.tick)

    @property
    def last_tick_in_sql(self) -> str:
        return f"greatest(time, until - 1 - ((until - 1 - ({self.first})) % {self.tick} + {self.tick}) % {self.tick})"


def tick(first: int, step: int, timezone: str) -> int:
    """For impressions that start at `first`, and whose differences are all multiples of `step`."""
    local = int(_local(np.array([first]), timezone)[0])
    return next(unit for unit in _UNITS if math.gcd(step, local) % unit == 0)


def rounding(times: Times, timezone: str) -> int:
    """The unit that the times were rounded down to, as their values show: pandas saves a date as a midnight."""
    instants = times.latest[times.span > 0]
    local = _local(instants, timezone)
    if not ((local % DAY).any() and (instants % DAY).any()):
        return DAY
    unit = next(unit for unit in _UNITS if not (local % unit).any())
    return unit if unit > 1 and len(np.unique(instants[: 1 << 14])) >= _CONVINCING else 1


def known_from(times: Times, rounded_to: int, timezone: str) -> Microseconds:
    """The end of each time's span. Writers drop trailing zeros, so below a day the finest spelling holds for all."""
    local, spelled = _local(times.latest, timezone), times.span[times.span > 0].min(initial=DAY)
    is_rounded = (local % rounded_to == 0) | (times.latest % rounded_to == 0)
    span = np.maximum(np.where(times.span >= DAY, times.span, spelled), np.where(is_rounded, rounded_to, 1))
    if not (is_date := (span >= DAY) & (local % DAY == 0)).any():
        return times.latest + span
    ends = pa.array(local + span, pa.timestamp("us"))  # a day may have 23 hours, or 25
    midnights = pc.assume_timezone(ends, timezone, ambiguous="latest", nonexistent="latest").cast(pa.int64())
    return np.where(is_date, midnights.to_numpy(), times.latest + span)


class Period:
    """The range of the times met so far. One that is out of all proportion to it is in another unit, or cut short."""

    def __init__(self, ends: tuple[int, int] | None = None) -> None:
        self._ends = ends

    def add(self, chunk: Chunk, column: str, times: Times) -> None:
        if not len(given := times.earliest[times.span > 0]):
            return
        low, high = self._ends or (int(np.partition(given, len(given) // 2)[len(given) // 2]),) * 2
        self._ends = min(low, int(given.min())), max(high, int(given.max()))
        if not disagree(*np.array(self._ends)):
            return
        for outwards in (np.r_[low, np.sort(given[given < low])[::-1]], np.r_[high, np.sort(given[given > high])]):
            if (jumps := disagree(outwards[:-1], outwards[1:])).any():
                usual, stray = outwards[jumps.argmax() :][:2].tolist()
                row = int(((times.earliest == stray) & (times.span > 0)).argmax())
                raise chunk.refuse(column, row, far_apart(stray, usual))


def disagree(a: Microseconds, b: Microseconds) -> np.ndarray:
    return (np.maximum(a, b) >= _SURELY_A_DATE) & (np.minimum(a, b) < np.maximum(a, b) // _JUMP)


def far_apart(stray: int, usual: int) -> str:
    return (
        f"is read as {format_time(stray, 'UTC')}, and the log's other times are near {format_time(usual, 'UTC')[:10]}. "
        "If the row is cut short, mend it. If a table has a spreadsheet's day numbers, set `time_format` to days."
    )


def _local(times: Microseconds, timezone: str) -> Microseconds:
    """As the wall clock shows them."""
    if timezone == "UTC":
        return times
    return pc.local_timestamp(pa.array(times, pa.timestamp("us", timezone))).cast(pa.int64()).to_numpy()


def hour_and_weekday(times: Microseconds, timezone: str) -> tuple[UInt8[np.ndarray, " rows"], ...]:
    """In local time. Monday is 0, and 1 January 1970 was a Thursday."""
    local = _local(times, timezone)
    return (local // HOUR % 24).astype(np.uint8), ((local // DAY + 3) % 7).astype(np.uint8)


def format_time(time: int, timezone: str) -> str:
    return pc.strftime(pa.scalar(time // SECOND, pa.timestamp("s", timezone)), "%Y-%m-%d %H:%M:%S").as_py()
