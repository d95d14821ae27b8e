"""Counts, for each column, the ids of new input that training never met."""

from collections import Counter
from collections.abc import Iterator, Mapping

import numpy as np
from jaxtyping import UInt64

from hetero_mmoe.data import ids
from hetero_mmoe.data.arrays import Columns, Pool
from hetero_mmoe.data.description import Description
from hetero_mmoe.data.known_ids import KnownIds, id_columns, stored_ids
from hetero_mmoe.data.prepare.row_source import find_row_source
from hetero_mmoe.data.store import Log
from hetero_mmoe.data.tally import count_ids


def count_unknown(description: Description, known: KnownIds, rows: Columns, pools: Mapping[str, Pool]) -> Counter[str]:
    """Returns how often each column has an unknown id. Columns with none are left out."""
    counts = Counter[str]()
    for name, slot in id_columns(description).items():
        count = sum(map(len, _select_unknown(known, name, stored_ids(rows, slot, pools))))
        if count:
            counts[name] = count
    return counts


def describe_unknown(
    description: Description, known: KnownIds, rows: Columns, pools: Mapping[str, Pool], what: str
) -> list[str]:
    """Returns a notice of the unknown ids among some rows, which are called `what`, if they have any."""
    findings = []
    for name, slot in id_columns(description).items():
        unknown = count_ids(_select_unknown(known, name, stored_ids(rows, slot, pools)))
        if len(unknown.ids):
            total = sum(map(len, stored_ids(rows, slot, pools)))
            findings.append(f"{name} {unknown.counts.sum():,} of {total:,} ({len(unknown.ids):,} distinct)")
    if not findings:
        return []
    return [f"Unknown ids in the {what}, which training never met: {', '.join(findings)}."]


def describe_log(log: Log, known: KnownIds) -> list[str]:
    """Returns the notices for a whole log. Rows that are themselves events are not counted twice."""
    of_events = describe_unknown(log.description, known, log.events, log.pools, "events")
    if find_row_source(log.description).is_events:
        return of_events
    return describe_unknown(log.description, known, log.impressions, log.pools, "rows") + of_events


def _select_unknown(
    known: KnownIds, name: str, chunks: Iterator[UInt64[np.ndarray, " ids"]]
) -> Iterator[UInt64[np.ndarray, " ids"]]:
    """Yields the unknown ids of each chunk, or nothing if the model has no list of the column's ids."""
    known_ids = known[name].ids if name in known else None
    if known_ids is None:
        return
    for chunk in chunks:
        yield chunk[ids.positions(known_ids, chunk) < 0] if len(known_ids) else chunk
