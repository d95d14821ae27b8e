"""Counts, for each column, the ids of new input that training never met."""

from collections import Counter
from collections.abc import Iterator, Mapping

import numpy as np
from jaxtyping import UInt64

from hetero_mmoe.data import ids
from hetero_mmoe.data.arrays import Columns, Pool
from hetero_mmoe.data.description import Description
from hetero_mmoe.data.known_ids import KnownIds, id_columns, stored_ids
from hetero_mmoe.data.store import Log
from hetero_mmoe.data.tally import tally


def count_unknown(description: Description, known: KnownIds, rows: Columns, pools: Mapping[str, Pool]) -> Counter[str]:
    """Returns how often each column has an unknown id. Columns with none are left out."""
    counts = Counter[str]()
    for name, slot in id_columns(description).items():
        counts[name] = sum(map(len, _unknown(known, name, stored_ids(rows, slot, pools))))
    return +counts


def describe_unknown(
    description: Description, known: KnownIds, rows: Columns, pools: Mapping[str, Pool], what: str
) -> list[str]:
    """Returns a notice of the unknown ids among some rows, which are called `what`, if they have any."""
    parts = []
    for name, slot in id_columns(description).items():
        unknown = tally(_unknown(known, name, stored_ids(rows, slot, pools)))
        if len(unknown.ids):
            cells = sum(map(len, stored_ids(rows, slot, pools)))
            parts.append(f"{name} {unknown.counts.sum():,} of {cells:,} ({len(unknown.ids):,} distinct)")
    return [f"Unknown ids in the {what}, which training never met: {', '.join(parts)}."] if parts else []


def describe_log(log: Log, known: KnownIds) -> list[str]:
    """Returns the notices for a whole log. With a `next_item` task, its impressions are among its events."""
    notices = []
    if not log.description.next_item:
        notices += describe_unknown(log.description, known, log.impressions, log.pools, "rows")
    return notices + describe_unknown(log.description, known, log.events, log.pools, "events")


def _unknown(
    known: KnownIds, name: str, parts: Iterator[UInt64[np.ndarray, " ids"]]
) -> Iterator[UInt64[np.ndarray, " ids"]]:
    met = known[name].ids if name in known else None
    if met is not None:
        for part in parts:
            yield part[ids.positions(met, part) < 0] if len(met) else part
