"""Says which staged impressions are for training (0), validation (1) and testing (2), as SQL."""

from collections.abc import Callable
from typing import NamedTuple

from hetero_mmoe.data.description import Description
from hetero_mmoe.data.prepare.staging import Staging
from hetero_mmoe.errors import InputError
from hetero_mmoe.tables.reader import Source


class SplitRule(NamedTuple):
    expression: str
    training_end: int | None = None  # the time where validation starts, if it is one for all users


ALL_ROWS = SplitRule("2")


def impression_sources(description: Description) -> list[Source]:
    """The tables of impressions. A staged row's `source` is its table's position here."""
    parts = [part for part in (description.split.valid, description.split.test) if isinstance(part, Source)]
    return [description.impressions, *dict.fromkeys(parts)]


class Timeline(NamedTuple):
    """The staged impressions in the order of their times."""

    rows: int
    time_at: Callable[[int], int]


def staged_timeline(database: Staging, after: int | None = None) -> Timeline:
    """Returns the timeline of all rows, or of those that are later than `after`."""
    among = "impressions" if after is None else f"impressions WHERE time > {after}"
    (rows,) = database.row(f"SELECT count(*) FROM {among}")
    return Timeline(rows, lambda rank: database.row(f"SELECT time FROM {among} ORDER BY time LIMIT 1 OFFSET {rank}")[0])


def split_rule(description: Description, timeline: Timeline, cluster: str | None = None) -> SplitRule:
    """Returns the SQL for each row's split. `lot` is a staged row's pseudo-random number in [0, 1).

    With the SQL of a `cluster`, a row goes where the first row of its cluster goes.
    """
    lot, source = "lot", "source"
    if cluster:
        lot, source = (f"first({x} ORDER BY source, position) OVER (PARTITION BY {cluster})" for x in (lot, source))
    if not timeline.rows:  # an empty table of impressions has been refused by now
        raise InputError(f"No event of {description.impressions.path} has a user and a {description.item!r}.")
    if description.split.leave_one_out:
        return SplitRule('greatest(3 - dense_rank() OVER (PARTITION BY "user" ORDER BY time DESC), 0)')
    match description.split.valid, description.split.test:
        case int(valid), int(test):
            return _by_time(valid, test)
        case float(valid), float(test) if description.split.per_user:
            # The rows of one instant share their rank, so they stay together.
            earlier = '(rank() OVER (PARTITION BY "user" ORDER BY time) - 1) / count(*) OVER (PARTITION BY "user")'
            return SplitRule(_thresholds(f"{earlier} + 1e-9", 1 - valid - test, 1 - test))
        case float(valid), float(test) if description.time:
            ranks = [min(round(timeline.rows * share), timeline.rows - 1) for share in (1 - valid - test, 1 - test)]
            return _by_time(*map(timeline.time_at, ranks))
        case float(valid), float(test):
            return SplitRule(_thresholds(lot, 1 - valid - test, 1 - test))
        case valid_table, test_table if valid_table == test_table:
            return SplitRule(f"CASE WHEN {source} = 0 THEN 0 WHEN {lot} < 0.5 THEN 1 ELSE 2 END")
    return SplitRule(source)


def _by_time(valid: int, test: int) -> SplitRule:
    return SplitRule(_thresholds("time", valid, test), training_end=valid)


def _thresholds(value: str, valid: float, test: float) -> str:
    return f"CASE WHEN {value} >= {test} THEN 2 WHEN {value} >= {valid} THEN 1 ELSE 0 END"
