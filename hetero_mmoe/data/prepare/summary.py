"""What `prepare` found, as plain numbers for the manifest."""

from collections import Counter
from typing import Any

import numpy as np

from hetero_mmoe.data import ids
from hetero_mmoe.data.arrays import Columns
from hetero_mmoe.data.clock import format_time
from hetero_mmoe.data.event_copies import find_event_copies
from hetero_mmoe.data.labels import defined
from hetero_mmoe.data.store import Log


def summarise(
    log: Log, splits: dict[str, list[int]], unmatched: dict[str, Counter[int]], anonymous_events: int
) -> dict[str, Any]:
    description, users = log.description, log.impressions["user"]
    missing = {
        "impressions": _missing(log, log.impressions, slice(None)),
        "events": _missing(log, log.events, slice(1, None)),
    }
    return {
        "events": len(log.events["user"]) - 1 if log.events else 0,
        "anonymous_events": anonymous_events,
        "copied_events": _count_event_copies(log),
        "anonymous_impressions": int((users == ids.MISSING).sum()) if description.user else 0,
        "splits": {name: split_summary(log, slice(*rows)) for name, rows in splits.items() if rows[1] > rows[0]},
        "missing": missing,
        "unmatched": [{rows: counts[i] for rows, counts in unmatched.items()} for i in range(len(description.tables))],
    }


def split_summary(log: Log, rows: slice) -> dict[str, Any]:
    description = log.description
    users, time, labels, final, weight = (
        log.impressions[name][rows] for name in ("user", "time", "labels", "final", "weight")
    )
    is_defined, lengths = defined(description.tasks, labels), log.history_lengths(rows)
    tasks, outcomes = {}, log.outcomes(rows)
    for i, task in enumerate(description.tasks):
        is_counted = is_defined[:, i] & final[:, i]
        total = weight[is_counted].sum(dtype=float)
        tasks[task.name] = {
            "rows": int(is_counted.sum()),
            "rate": float(weight[is_counted].astype(float) @ outcomes[is_counted, i] / total) if total else None,
            "too_recent": int((is_defined[:, i] & ~final[:, i]).sum()),
            "orphans": int((labels[:, i] & ~is_defined[:, i]).sum()),
        }
    median, p90, longest = np.quantile(lengths, [0.5, 0.9, 1], method="nearest").tolist()
    return {
        "rows": len(users),
        "users": int((users[1:] != users[:-1]).sum() + (users[0] != ids.MISSING)),  # they are sorted
        "period": [format_time(int(t), description.timezone) for t in (time.min(), time.max()) if description.time],
        "history": {"empty": float((lengths == 0).mean()), "median": median, "p90": p90, "longest": longest},
        "tasks": tasks,
    }


def _count_event_copies(log: Log) -> int:
    task = log.description.recommends
    if task is None or not task.repeats:
        return 0
    items = log.events[log.description.slot(str(log.description.item))]
    return int(find_event_copies(task, log.events, items, range(1, len(items))).sum())


def _missing(log: Log, table: Columns, rows: slice) -> dict[str, int]:
    counts = {}
    for name, kind in log.description.kinds.items():
        if (column := table.get(log.description.slot(name))) is not None:
            counts[name] = int((np.isnan(column[rows]) if kind == "number" else column[rows] == 0).sum())
    return counts
