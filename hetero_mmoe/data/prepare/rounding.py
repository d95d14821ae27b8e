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
    if (15 * MINUTE, 0) in found and (DAY, 0) not in found:  # the midnights of another zone, in winter and in summer
        offset = int(np.bincount(instants % DAY // MINUTE).argmax()) * MINUTE
        nearby = [(DAY, offset + shift) for shift in (-HOUR, 0, HOUR)]
        share = np.mean(np.any([(instants - start) % DAY == 0 for _, start in nearby], axis=0))
        found += nearby if share > 0.95 and np.ptp(instants) > 1.5 * DAY else []
    return found


def known_from(times: Times, rounded_to: Iterable[Grid], timezone: str) -> Microseconds:
    """The end of each time's span. Writers drop trailing zeros, so below a day the finest spelling holds for all."""
    local, spelled = wall_clock(times.latest, timezone), times.span[times.span > 0].min(initial=DAY)
    span = np.where(times.span >= DAY, times.span, spelled)
    for grid in rounded_to:
        span = np.maximum(span, grid[0] * _lie_on(grid, times.latest, local))
    if not (is_date := (span >= DAY) & (local % DAY == 0)).any():
        return times.latest + span
    ends = pa.array(local + span, pa.timestamp("us"))  # a day may have 23 hours, or 25
    midnights = pc.assume_timezone(ends, timezone, ambiguous="latest", nonexistent="latest").cast(pa.int64())
    return np.where(is_date, midnights.to_numpy(), times.latest + span)


def _lie_on(grid: Grid, instants: Microseconds, local: Microseconds) -> Bool[np.ndarray, " rows"]:
    unit, offset = grid
    return ((instants - offset) % unit == 0) | ((local % unit == 0) & (offset == 0))
