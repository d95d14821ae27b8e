"""Keeps times with a zone, such as epoch times, from being compared with local times whose zone nobody has named.

Taking those for UTC would move them by hours, and in the Americas that puts the future into every history.
"""

import dataclasses

import numpy as np
from jaxtyping import Bool

from hetero_mmoe.data.description import Description
from hetero_mmoe.tables.chunk import Chunk
from hetero_mmoe.tables.reader import Reader
from hetero_mmoe.tables.times import DAY, EARLIEST, HOUR, Microseconds, Times

_LAST_ZONE = 12 * HOUR  # behind UTC


def with_zone(
    description: Description, impressions: Reader | None = None, continued: Description | None = None
) -> Description:
    """Returns the description with `has_zone`: as the first impressions show it.

    They must agree with the times of a log that is `continued`, unless they are dates: those may follow any log.
    """
    if description.notation.timezone or not description.time:
        return description
    chunk = next((impressions or Reader(description.impressions)).read([description.time]), None)
    if chunk is None:
        return description
    times = chunk.times(description.time, required=False)
    has_zone, lacks_zone = _classify(chunk, times)
    are_dates = lacks_zone.any() and (times.span[times.span > 0] >= DAY).all()
    if continued and continued.has_zone is not None and not are_dates:
        return dataclasses.replace(description, has_zone=continued.has_zone)
    return dataclasses.replace(description, has_zone=bool(has_zone.any()) if (has_zone | lacks_zone).any() else None)


def check_zone(description: Description, chunk: Chunk, column: str, times: Times, dates_too: bool = False) -> None:
    """Refuses times that have a zone if the impressions' have none, and the other way round.

    A date with no zone may stand beside any times, unless `dates_too`: `wait_for_last_zone` makes it safe.
    """
    if description.has_zone is None or chunk.storage == "objects":
        return
    has_zone, lacks_zone = _classify(chunk, times)
    if description.has_zone:
        is_stray = lacks_zone & ((times.span < DAY) | dates_too)
        problem = "has no zone, and the log's other times have one, as epoch times do."
        otherwise = "add the offset to each time, such as -06:00 or Z"
    else:
        is_stray = has_zone
        problem = "has a zone, as epoch times do, and the log's other times have none."
        otherwise = "write these as local times too, such as 2024-03-10 18:30:00"
    if is_stray.any():
        advice = "Say where the local times are: add `timezone: America/Chicago` or `timezone: UTC` to the description."
        if description.clock:
            advice = (
                f"For a model that was trained with no `timezone`, {otherwise}. If these times are in UTC, "
                "a description may say `timezone: UTC` instead."
            )
        raise chunk.refuse(column, int(is_stray.argmax()), f"{problem} They may be hours apart. {advice}")


def wait_for_last_zone(description: Description, chunk: Chunk, times: Times) -> Microseconds:
    """Returns how much longer each time stays unknown. A date with no zone is over only when it is over everywhere."""
    _, lacks_zone = _classify(chunk, times)
    return np.where(lacks_zone & (times.span >= DAY) & bool(description.has_zone), _LAST_ZONE, 0)


def _classify(chunk: Chunk, times: Times) -> tuple[Bool[np.ndarray, " rows"], Bool[np.ndarray, " rows"]]:
    """Returns which times have a zone, and which lack one. A sequence number, or 1970 for "always", is neither."""
    is_real = times.earliest >= EARLIEST
    lacks_zone = (times.is_local > 0) & (chunk.notation.timezone is None)
    return is_real & ~lacks_zone, is_real & lacks_zone
