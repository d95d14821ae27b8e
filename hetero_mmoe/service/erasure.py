"""Which of a log's events a tombstone hides. A model's log is never rewritten, and a later log may have them again."""

import time

import numpy as np

from hetero_mmoe.data.description import Description
from hetero_mmoe.inference.requests import Featurised


def tombstone_time(description: Description, logged: Featurised | None) -> int:
    """Returns the latest time that an event which has happened by now can have in a log."""
    rounding = description.clock.rounding if description.clock else {}
    coarsest = max((unit for grids in rounding.values() for unit, _ in grids), default=0)  # a date counts from its end
    return max(time.time_ns() // 1000 + coarsest, int(logged.time[-1]) if logged else 0)


def without_erased(description: Description, logged: Featurised | None, erased_until: int) -> Featurised | None:
    """Returns a user's logged events after the erasure, less the outcomes of impressions before it."""
    if not (logged and erased_until and description.history):
        return logged
    is_erased = logged.time <= erased_until
    erased_times = logged.time[is_erased]
    if description.history.from_impressions:
        for wait in {description.history.outcome_wait, *(label.window for label in description.labels)}:
            is_erased |= np.isin(logged.time - wait, erased_times)
    return None if is_erased.all() else logged.where(~is_erased)
