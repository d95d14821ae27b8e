"""Finds times that were rounded down but are written in full, such as dates that pandas saved as midnights."""

from collections.abc import Iterable, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from jaxtyping import Bool
from scipy import special

from hetero_mmoe.data.clock import UNITS, wall_clock
from hetero_mmoe.tables.times import DAY, EARLIEST, HOUR, MINUTE, SECOND, Microseconds, Times

Grid = tuple[int, int]
"""A unit, and the offset of its multiples from midnight: (DAY, 5 * HOUR) are New York's dates in UTC."""

_PARTS_OF_A_DAY = tuple(hours * HOUR for hours in (12, 8, 6, 4, 3, 2))
_FEWEST_TIMES = 50  # fewer may have been typed by hand, and people type round times
_FEWEST_DAYS = 3  # the times of so many days do not all share their time of day by chance
_FEWEST_PERIODS = 4
_WEEK = 7 * DAY
_MONTH = 31 * DAY  # stands for the calendar's months
_CHANCE = 1e-6
_PEAK = 4  # midnight in UTC may be the busiest hour, and so many times as busy as the average one
_QUARTER = 15 * MINUTE  # every zone's midnight is a multiple of it


def find_grids(groups: Sequence[Microseconds], timezone: str) -> set[Grid]:
    """Returns the grids to which some of a column's times were rounded.

    The times come in `groups` that may have been logged apart, such as orders and views. A few rounded orders are
    lost among many exact views, but stand out in a group of their own.
    """
    if not groups:
        return set()
    times = np.concatenate(groups)
    resolution = _find_resolution(times, timezone)
    if resolution == DAY:
        return {(DAY, 0)}
    grids = _find_other_midnights(times, resolution, is_whole_column=True)
    if len(times) < _FEWEST_TIMES:
        return grids
    grids.add((resolution, 0))
    if times.max() < EARLIEST:  # they only give an order
        return grids
    for group in [times, *groups] if len(groups) > 1 else [times]:
        # In made-up logs all users start at one round time. So a slight excess, or one in a unit of a few seconds,
        # must show among the distinct times.
        among_all = _find_units(group, resolution, timezone, least_excess=1.5)
        among_distinct = _find_units(np.unique(group), resolution, timezone, least_excess=1)
        units = {unit for unit in among_all if unit in among_distinct or not SECOND < unit < MINUTE}
        units |= among_distinct & {SECOND, MINUTE, HOUR}
        grids |= {(unit, 0) for unit in units}
        if max([resolution, *units]) >= _QUARTER:
            grids |= _find_other_midnights(group, resolution, is_whole_column=False)
            grids |= _find_parts_of_days(group, resolution, timezone)
    # Among exact times only one in 60,000 is a whole minute, so that needs no evidence. Nor does a lone midnight.
    if np.mean(times % SECOND == 0) < 0.1:
        grids |= {(MINUTE, 0), (DAY, 0)} if max(grids)[0] <= SECOND else {(MINUTE, 0)}
    return grids


def find_weeks_and_months(groups: Sequence[Microseconds], timezone: str) -> set[Grid]:
    """Returns the grids of the groups whose times are all dates on one weekday, or all the first of a month."""
    grids = set()
    for times in groups:
        distinct = np.unique(times)
        if len(times) < _FEWEST_TIMES or len(distinct) < _FEWEST_PERIODS:
            continue
        if _lie_on((_MONTH, 0), distinct, timezone).all():
            grids.add((_MONTH, 0))
        elif _lie_on((DAY, 0), distinct, timezone).all() and not (np.round(np.diff(distinct) / DAY) % 7).any():
            grids |= {(_WEEK, offset) for offset in np.unique(distinct % _WEEK).tolist()}
    return grids


def _find_resolution(times: Microseconds, timezone: str) -> int:
    """Returns the largest unit of which all times are multiples."""
    for unit in UNITS:
        if all(_lie_on((unit, 0), some, timezone).all() for some in (times[:10], times)):
            return unit
    return 1


def _find_units(times: Microseconds, resolution: int, timezone: str, least_excess: float) -> set[int]:
    """Returns the units of which more times are multiples than any finer unit explains."""
    counts = {resolution: len(times)}
    round_times = times
    for unit in (unit for unit in reversed(UNITS) if unit > resolution):
        is_on = _lie_on((unit, 0), round_times, timezone)
        counts[unit] = int(np.count_nonzero(is_on))
        if unit in (1000, SECOND, MINUTE):  # all larger units are multiples of it
            round_times = round_times[is_on]
    units = set()
    for unit in (unit for unit in counts if unit > resolution):
        # Of the times on a finer grid, those that miss this one say how many would hit it by chance.
        finer_units = [finer for finer in counts if finer < unit and unit % finer == 0]
        misses = np.array([counts[finer] - counts[unit] for finer in finer_units])
        by_chance = (misses + 2 * np.sqrt(misses)) / (unit / np.array(finer_units) - 1)
        expected = max([*by_chance, len(times) * resolution / np.lcm(unit, resolution)])
        if unit == DAY:
            expected *= _PEAK
        if counts[unit] >= least_excess * expected and _is_improbable(counts[unit], expected):
            units.add(unit)
    return units


def _find_parts_of_days(times: Microseconds, resolution: int, timezone: str) -> set[Grid]:
    """Returns the grids of several hours, in winter and in summer, on which nearly all whole hours lie.

    A mere excess would not do, since some hours are busier than others.
    """
    hours = np.unique(times[_lie_on((HOUR, 0), times, timezone)])
    by_chance = len(times) * resolution / HOUR if resolution <= SECOND else 0
    for unit in _PARTS_OF_A_DAY if len(hours) else ():
        for clock in (hours, wall_clock(hours, timezone)):
            residues, counts = np.unique(clock % unit, return_counts=True)
            on_grid = hours[clock % unit == residues[counts.argmax()]]
            are_most = len(on_grid) >= max(0.9 * (len(hours) - 2 * by_chance), 3 * by_chance * HOUR / unit)
            _, by_time_of_day = np.unique(wall_clock(on_grid, timezone) % DAY // (2 * HOUR), return_counts=True)
            are_dates = by_time_of_day.max() > 0.8 * len(on_grid)
            if are_most and not are_dates and special.bdtrc(len(on_grid) - 1, len(hours), HOUR / unit) < _CHANCE:
                return {(unit, offset) for offset in np.unique(on_grid % unit).tolist()}
    return set()


def _find_other_midnights(times: Microseconds, resolution: int, is_whole_column: bool) -> set[Grid]:
    """Returns the grids of dates that were stored in another zone, in winter and in summer, if there are such."""
    round_times = times[times % _QUARTER == 0]
    if not len(round_times):
        return set()
    offset = int(np.bincount(round_times % DAY // MINUTE).argmax()) * MINUTE
    grids = {(DAY, offset + shift) for shift in (-HOUR, 0, HOUR)}
    dates = round_times[np.any([(round_times - start) % DAY == 0 for _, start in grids], axis=0)]
    days = len(np.unique((dates - offset + HOUR) // DAY))
    if (dates % DAY == 0).all() or days < (2 if len(dates) >= _FEWEST_TIMES else _FEWEST_DAYS):
        return set()
    if is_whole_column:
        return grids if len(dates) == len(times) else set()
    by_chance = len(times) * resolution / _QUARTER if resolution <= SECOND else 0
    are_most = len(dates) + 2 * by_chance + 3 * by_chance**0.5 > 0.95 * len(round_times)
    return grids if are_most and _is_improbable(len(dates), len(times) * len(grids) * resolution / DAY) else set()


def _is_improbable(count: int, expected: float) -> bool:
    return count > 0 and special.pdtrc(count - 1, expected) < _CHANCE


def widen_spans(times: Times, grids: Iterable[Grid], timezone: str) -> Microseconds:
    """Returns each time's span: that of its own spelling, or the largest unit of the grids that it lies on."""
    spans = times.span
    for grid in grids:
        length = _find_month_lengths(times.latest) if grid[0] == _MONTH else grid[0]
        spans = np.maximum(spans, length * _lie_on(grid, times.latest, timezone))
    return spans * (times.span > 0)


def _find_month_lengths(starts: Microseconds) -> Microseconds:
    months = (starts + DAY).astype("datetime64[us]").astype("datetime64[M]")  # a day on, it is that month in any zone
    return ((months + np.timedelta64(1, "M")).astype("datetime64[us]") - months).astype(np.int64)


def end_spans(starts: Microseconds, spans: Microseconds, timezone: str) -> Microseconds:
    """Returns when the spans end. A date ends with its local day, which may have 23 hours, or 25."""
    ends = starts + spans
    is_day = spans >= DAY
    if not is_day.any():
        return ends

    def end_of_day(midnights: Microseconds) -> Microseconds:
        naive = pa.array(midnights + spans, pa.timestamp("us"))
        return pc.assume_timezone(naive, timezone, ambiguous="latest", nonexistent="latest").cast(pa.int64()).to_numpy()

    local = wall_clock(starts, timezone)
    ends = np.where(is_day & (local % DAY == 0), end_of_day(local), ends)
    # A local date may also be stored as UTC's midnight.
    return np.where(is_day & (starts % DAY == 0), np.maximum(end_of_day(starts), ends), ends)


def _lie_on(grid: Grid, times: Microseconds, timezone: str) -> Bool[np.ndarray, " rows"]:
    """Returns which times are multiples of a grid's unit, in UTC or on the local clock."""
    unit, offset = grid
    if unit == _MONTH:
        clocks = (clock.astype("datetime64[us]") for clock in (times, wall_clock(times, timezone)))
        return np.any([clock == clock.astype("datetime64[M]") for clock in clocks], axis=0)
    is_on = (times - offset) % unit == 0
    if not offset and _QUARTER % unit and unit not in (_WEEK, *_PARTS_OF_A_DAY):
        is_round = times % MINUTE == 0
        is_on[is_round] |= wall_clock(times[is_round], timezone) % unit == 0
    return is_on
