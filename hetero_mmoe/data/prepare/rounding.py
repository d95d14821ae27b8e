"""Finds times that were rounded down but are written in full, such as dates that pandas saved as midnights."""

from collections.abc import Iterable, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from jaxtyping import Bool

from hetero_mmoe.data.clock import UNITS, wall_clock
from hetero_mmoe.tables.times import DAY, HOUR, MINUTE, Microseconds, Times

Grid = Sequence[int]
"""A unit, and the offset of its multiples from midnight: [DAY, 5 * HOUR] are New York's dates in UTC."""

_CONVINCING = 50  # so many times are not on the hour by chance, nor written so by hand
_CONVINCING_DAYS = 3  # nor do all the times of so many days share their time of day
_SAMPLE_ROWS = 1000


def sample(parts: Iterable[Times]) -> Microseconds:
    """The first times of a table: as many as show their rounding, which in a sorted table may be far apart."""
    taken, distinct = list[np.ndarray](), set[int]()
    for times in parts:
        taken.append((given := times.latest[times.span > 0])[:: len(given) // _SAMPLE_ROWS // 10 + 1])
        distinct.update(np.unique(taken[-1])[:_CONVINCING].tolist())
        if len(distinct) >= _CONVINCING and sum(map(len, taken)) >= _SAMPLE_ROWS:
            break
    return np.concatenate(taken)


def grids(instants: Microseconds, timezone: str) -> list[Grid]:
    """Returns the grids on which far more times lie than a finer grid explains. Some times may still be exact."""
    local = wall_clock(instants, timezone)
    counts = {unit: int(_lie_on((unit, 0), instants, local).sum()) for unit in UNITS}
    found: list[Grid] = [(DAY, 0)] if 0 < counts[DAY] == len(instants) else []
    for unit in UNITS[:-1]:
        by_chance = max(counts[finer] * finer / unit for finer in UNITS if finer < unit and unit % finer == 0)
        if counts[unit] >= max(_CONVINCING, len(instants) / 20, 1.5 * by_chance):
            found.append((unit, 0))
    return found + ([] if (DAY, 0) in found else _other_zones_midnights(instants))


def _other_zones_midnights(instants: Microseconds) -> list[Grid]:
    """Returns the grids of dates that were stored in another zone, in winter and in summer, if the times are such."""
    if not len(round_ones := instants[instants % (15 * MINUTE) == 0]):
        return []
    offset = int(np.bincount(round_ones % DAY // MINUTE).argmax()) * MINUTE
    nearby: list[Grid] = [(DAY, offset + shift) for shift in (-HOUR, 0, HOUR)]
    dates = round_ones[np.any([(round_ones - start) % DAY == 0 for _, start in nearby], axis=0)]
    are_many = len(dates) >= max(_CONVINCING, len(instants) / 20) and len(dates) > 0.95 * len(round_ones)
    are_all = len(dates) == len(instants) and len(np.unique((dates - offset + HOUR) // DAY)) >= _CONVINCING_DAYS
    return nearby if (are_many or are_all) and np.ptp(dates) >= DAY - HOUR else []


def known_from(times: Times, rounded_to: Iterable[Grid], timezone: str) -> Microseconds:
    """The end of each time's span. Writers drop trailing zeros, so below a day the finest spelling holds for all."""
    local, spelled = wall_clock(times.latest, timezone), times.span[times.span > 0].min(initial=DAY)
    span = np.where(times.span >= DAY, times.span, spelled)
    for grid in rounded_to:
        span = np.maximum(span, grid[0] * _lie_on(grid, times.latest, local))
    until = times.latest + span
    for written in (local, times.latest):  # a local date may be stored as its own midnight, or as UTC's
        if (is_date := (span >= DAY) & (written % DAY == 0)).any():
            ends = pa.array(written + span, pa.timestamp("us"))  # a day may have 23 hours, or 25
            ends = pc.assume_timezone(ends, timezone, ambiguous="latest", nonexistent="latest").cast(pa.int64())
            until = np.where(is_date, np.maximum(ends.to_numpy(), until * (written is not local)), until)
    return until


def _lie_on(grid: Grid, instants: Microseconds, local: Microseconds) -> Bool[np.ndarray, " rows"]:
    unit, offset = grid
    return ((instants - offset) % unit == 0) | ((local % unit == 0) & (offset == 0))
