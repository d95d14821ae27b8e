"""The assumptions about time that are in force for a log, in words. docs/leaks.md gives the reasons."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from hetero_mmoe.data import ids
from hetero_mmoe.data.clock import Clock
from hetero_mmoe.data.description import Description, HistoryLists
from hetero_mmoe.data.description_keys import MICROSECONDS
from hetero_mmoe.data.history import find_visible_range
from hetero_mmoe.data.prepare.row_source import find_row_source
from hetero_mmoe.data.store import Store
from hetero_mmoe.tables.reader import Source
from hetero_mmoe.tables.times import DAY, EARLIEST, HOUR, MINUTE, SECOND

_NEARLY_ALL = 0.9
_SAMPLE_ROWS = 10_000


def list_assumptions(store: Store) -> Iterator[str]:
    description = store.description
    if description.clock:
        yield _describe_zone(description, description.clock)
        yield from _describe_spans(store, description.clock)
    yield _describe_split(store)
    if description.history:
        delay = description.history.delay
        wait = f"{_format_duration(delay)} after its time" if delay else "as soon as it happens"
        yield f"An event is known {wait} (`history.delay`). A row sees only what was known strictly before it."
        yield from _describe_outcomes(store)
    if description.lists:
        yield from _describe_lists(description, description.lists)
    labelled = find_row_source(description).labelled_tasks if description.time else ()
    final = [task.name for task, x in zip(labelled, description.labels, strict=False) if not (x.window or x.time)]
    if final:
        yield f"No `window` or `time` is given for {', '.join(final)}: the latest rows' labels are taken as final."
    for table in description.tables:
        name = Path(table.source.path).name
        if table.time:
            yield f"{name} is dated: a row gets the latest version whose {table.time} is earlier."
        else:
            yield f"{name} has no `time`: it is taken to have always held."


def _describe_zone(description: Description, clock: Clock) -> str:
    if clock.last < EARLIEST:
        return "The times are too small to be dates. They give an order, and count as seconds."
    history = description.history
    sources = [description.impressions, history and history.events, *(table.source for table in description.tables)]
    zones = {Path(source.path).name: source.notation.timezone for source in sources if source}
    others = "".join(
        f" In {name}, times with no offset are in {zone}."
        for name, zone in zones.items()
        if zone != description.notation.timezone
    )
    if description.notation.timezone:
        return f"Hours, weekdays and times with no offset are in {description.timezone}.{others}"
    if description.has_zone:
        return (
            "No `timezone` is written: hours and weekdays are in UTC, and a date with no time is known once it is "
            f"over everywhere.{others}"
        )
    return "No `timezone` is written, and no time has an offset: all are taken to be on one clock, which never changes."


def _describe_spans(store: Store, clock: Clock) -> Iterator[str]:
    if clock.tick >= MINUTE:
        unit = "dates" if clock.tick == DAY else f"rounded to {_format_duration(clock.tick)}"
        yield f"The rows' times are {unit}, so a row sees nothing of its own {'day' if clock.tick == DAY else 'span'}."
    for span, count in store.manifest.get("coarse_times", ()):
        if span > max(clock.tick, SECOND):
            yield f"{count:,} times may be rounded to {_format_duration(span)}: each is known once that is over."
    repeated = store.manifest.get("repeated_hours")
    if repeated:
        yield (
            f"{repeated:,} times lie in the repeated hour of a clock change. An impression takes the earlier reading, "
            "and an event the later."
        )


def _describe_split(store: Store) -> str:
    split = store.description.split
    copies = " Copies of a row go where the first one goes." if store.manifest.get("has_copies") else ""
    if store.manifest.get("is_split_by_user"):
        copies = " A user's rows share their label, so they stay together."
    if split.leave_one_out or split.per_user:
        return "The split is by each user's own times, so some training rows are later than other users' test rows."
    if isinstance(split.valid, Source):
        return f"The split is by files, whatever their periods are.{copies}"
    if store.description.time:
        return "The split is by time: all training rows are earlier than the validation and test rows."
    return f"The log has no `time`, so the split is random.{copies}"


def _describe_lists(description: Description, lists: HistoryLists) -> Iterator[str]:
    place = "first" if lists.latest_first else "last"
    yield f"A list has its latest id {place} (`history.latest`), and is taken to hold only what came before its row."
    if not description.time and not isinstance(description.split.valid, Source):
        yield "So a training row's list may hold the item of a held-out row. To rule that out, give `split` files."


def _describe_outcomes(store: Store) -> Iterator[str]:
    description = store.description
    history = description.history
    if not (history and history.from_impressions):
        return
    if history.outcome_wait:
        usual = "after a day"
    elif history.delay:
        usual = f"after `history.delay`, {_format_duration(history.delay)}"
    else:
        usual = "at once, by `history.delay`"
    rules = []
    for task, label in zip(description.tasks, description.labels, strict=True):
        if label.time:
            rules.append(f"{task.name} at its {label.time}")
        elif label.window:
            rules.append(f"{task.name} after its window of {_format_duration(label.window)}")
        else:
            rules.append(f"{task.name} {usual}")
    if history.outcomes:
        rules.append(f"{', '.join(history.outcomes)} {usual}")
    yield f"An earlier impression's outcomes are known: {'; '.join(rules)}."
    if any(rule.endswith("after a day") for rule in rules):
        yield "If they are known sooner, give the task a `time` or a `window`, or set `history.delay`."
    untimed = store.manifest.get("untimed_labels")
    if untimed:
        yield f"{untimed:,} positive labels have no time, or one before their impression: they wait as without `time`."


def warn_of_empty_histories(store: Store) -> Iterator[str]:
    """Yields a warning, with the cause, if nearly no training row has a history."""
    training = store.manifest["summary"]["splits"].get("train")
    if store.description.has_history and training and training["history"]["empty"] >= _NEARLY_ALL:
        share = training["history"]["empty"]
        how_many = "no training row has a" if share == 1 else f"{min(share, 0.999):.1%} of the training rows have no"
        yield f"Warning: {how_many} history. {_explain_empty_histories(store)}"


def _explain_empty_histories(store: Store) -> str:
    description = store.description
    if description.lists:
        return f"Their lists are empty, or all padding. Check {description.list_columns[0]!r} and `history.padding`."
    history = description.history
    clock = description.clock
    assert history and clock
    rows_are_events = find_row_source(description).is_events
    rows = np.arange(0, store.rows("train").stop, store.rows("train").stop // _SAMPLE_ROWS + 1)
    users = store.impressions["user"][rows]
    times = store.impressions["time"][rows]
    if np.mean(users == ids.MISSING) > 0.5:
        return f"Most rows have no {description.user!r}."

    def share_with_events(before: np.ndarray) -> float:
        """Returns the share of the rows whose user has an event before that time, other than the row itself."""
        found = find_visible_range(store.events, users, before)
        is_itself = (before > times) & (rows_are_events or history.from_impressions)
        return float(np.mean(found["end"] - found["start"] > is_itself))

    if share_with_events(np.full_like(times, 2**62)) < 1 - _NEARLY_ALL:
        if history.events and not rows_are_events:
            return f"The events are of other users. Check that {description.user!r} has the same ids in both tables."
        return f"Most values of {description.user!r} have one row. Name the column that a person keeps."
    if history.delay and share_with_events(times) >= 1 - _NEARLY_ALL:
        return f"The users' earlier events lie within `history.delay`, {_format_duration(history.delay)}."
    span = max([clock.tick, *(span for span, _ in store.manifest.get("coarse_times", ()))])
    if share_with_events(times + span + HOUR * (span >= DAY)) >= 1 - _NEARLY_ALL:
        cause = "has only dates" if span >= DAY else f"is no finer than {_format_duration(span)}"
        return (
            f"The time column {description.time!r} {cause}, and a user's events share one, so none is known to be "
            "earlier. Give `time` a column with the time of day, or with a sequence number."
        )
    return "The users' events are later than their rows. Check the times' unit and `timezone`."


def _format_duration(microseconds: int) -> str:
    unit = next((unit for unit, size in reversed(MICROSECONDS.items()) if microseconds % size == 0), "ms")
    return f"{microseconds / MICROSECONDS[unit]:g}{unit}"
