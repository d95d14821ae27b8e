"""Which of a log's events a tombstone hides. A model's log is never rewritten, and a later log may have them again."""

import time

import numpy as np
from jaxtyping import Bool

from hetero_mmoe.data.clock import UNITS, wall_clock
from hetero_mmoe.data.description import Description
from hetero_mmoe.serving.featuriser import Featurised
from hetero_mmoe.tables.times import Microseconds


def tombstone_time(logged: Featurised | None) -> int:
    """Returns the present, or the time of the user's last logged event if that is later."""
    return max(time.time_ns() // 1000, int(logged.time[-1]) if logged else 0)


def without_erased(description: Description, logged: Featurised | None, erased_until: int) -> Featurised | None:
    """Returns a user's logged events after the erasure, less the outcomes of impressions before it."""
    if not (logged and erased_until and description.history):
        return logged
    is_erased = (logged.time <= erased_until) | _may_be_rounded_up(description, logged.time, erased_until)
    erased_times = logged.time[is_erased]
    if description.history.from_impressions:
        for wait in {description.history.outcome_wait, *(label.window for label in description.labels)}:
            is_erased |= np.isin(logged.time - wait, erased_times)
    return None if is_erased.all() else logged.select(~is_erased)


def _may_be_rounded_up(description: Description, times: Microseconds, moment: int) -> Bool[np.ndarray, " events"]:
    """A log dates a rounded time at the last tick of its minute or day, which may be after a `moment` within that."""
    may_be_rounded = np.zeros(len(times), bool)
    clock = description.clock
    if clock is None:
        return may_be_rounded
    grids = [(unit, 0) for unit in UNITS] + [grid for grids in clock.rounding.values() for grid in grids]
    for ends in (times + clock.tick, wall_clock(times + clock.tick, description.timezone)):
        for unit, offset in grids:
            may_be_rounded |= ((ends - offset) % unit < clock.tick) & (times < moment + unit)
    return may_be_rounded
