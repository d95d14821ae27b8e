"""Gathers events, from an events table and from earlier impressions, and stores them in time order."""

from collections import Counter
from collections.abc import Callable

import numpy as np
import pyarrow as pa
from jaxtyping import Bool, UInt64

from hetero_mmoe.activity import doing
from hetero_mmoe.data import ids
from hetero_mmoe.data.arrays import ArrayFolder, Columns, PoolWriter
from hetero_mmoe.data.clock import hour_and_weekday
from hetero_mmoe.data.description import Description, History
from hetero_mmoe.data.event_keys import NO_OUTCOME, fingerprint_outcomes
from hetero_mmoe.data.known_ids import KnownIds
from hetero_mmoe.data.labels import read_labels
from hetero_mmoe.data.prepare.row_hashes import hash_content, hash_unordered_lists
from hetero_mmoe.data.prepare.rows import RowReader, blank
from hetero_mmoe.data.prepare.staging import Staging
from hetero_mmoe.data.prepare.time_reader import LabelTimes
from hetero_mmoe.tables.chunk import Chunk
from hetero_mmoe.tables.reader import Source
from hetero_mmoe.tables.times import Times, find_ends
from hetero_mmoe.tasks import list_conditions

_Labels = Bool[np.ndarray, "rows tasks"]


class EventReader:
    """Hands events to `keep`, with the name of their table: `events` for histories, or `shown` for item counts alone.

    Each is known from `until` on. One of a history has a `tie`, to order those of one instant by, if it
    `adds_ties`.

    `anonymous` counts those with no user, and `untimed` the positive labels whose task's `time` is of no use.
    `latest` is the latest time that was written in a row.

    A trained model would take an engagement that is not among its `known` ids, even "dislike", for interest in the
    item. So such events are left out, and `unknown` counts them by their column.
    """

    def __init__(
        self,
        row_reader: RowReader,
        pools: PoolWriter,
        keep: Callable[[str, Columns], None],
        known: KnownIds | None = None,
        adds_ties: bool = True,
    ) -> None:
        self._adds_ties = adds_ties
        self._known = known or {}
        self.unknown = Counter[str]()
        self._row_reader = row_reader
        self._pools = pools
        self._keep = keep
        self._description = row_reader.description
        self.anonymous, self.untimed, self.latest = 0, 0, 0

    def add_table(self, source: Source) -> None:
        """Adds a table of events. Where impressions are events too, it may lack some of the fields."""
        history = self._description.history
        assert history is not None
        fields = [*history.features, *history.outcomes]
        keys = [name for table in self._description.tables for name in table.key if name != self._description.user]
        reader = self._row_reader.reader(source)
        if history.features and not reader.present([*history.features, *keys]):
            raise reader.lacks(history.features[0], ", and none of the other `history.features`")
        required, optional = ([], fields) if history.from_impressions else (fields, [])
        for chunk, columns, times in self._row_reader.read(reader, required, [history.engagement], optional):
            if history.engagement:
                engagement = self._row_reader.named(self._row_reader.id_texts(chunk, history.engagement))
            else:
                engagement = blank("id", len(chunk))
            self._name_users(chunk)
            events = columns | self._when(chunk, times, "events") | {"engagement": engagement}
            self._stage(events, self._count_unknown(str(history.engagement), engagement))

    def _count_unknown(self, column: str, engagements: UInt64[np.ndarray, " rows"]) -> Bool[np.ndarray, " rows"]:
        """Counts the unknown engagements, and returns which are known or missing."""
        met = self._known[column].ids if column in self._known else None
        if met is None:
            return np.ones(len(engagements), bool)
        is_known = engagements == ids.MISSING
        if len(met):
            is_known |= ids.positions(met, engagements) >= 0
        count = len(is_known) - int(np.count_nonzero(is_known))
        if count:
            self.unknown[column] += count
        return is_known

    def add_log(self, source: Source) -> None:
        """Adds a log of labelled impressions that are wanted only as events."""
        description = self._description
        history = self._rules
        required = [column for label in description.labels for column in (label.column, label.time)]
        required.append(description.user)
        reader = self._row_reader.reader(source)
        for chunk, columns, times in self._row_reader.read(reader, history.features, required, list(history.outcomes)):
            labels = read_labels(description, chunk) > 0
            self.add_impressions(chunk, columns, times, labels, self._row_reader.times.read_labels(chunk, labels))

    def add_impressions(
        self, chunk: Chunk, columns: Columns, times: Times, labels: _Labels, label_times: dict[int, LabelTimes]
    ) -> None:
        """Adds each impression as an event when it is shown, with its outcomes only if they are known at once.

        A positive label with a `time` or a `window` becomes an event of its own at that moment. The other labels
        name one event together, such as `click+order`, which also has the `outcomes`.
        """
        description = self._description
        wait = self._rules.outcome_wait
        stage = self._stage_shown if description.shown else self._stage
        names = np.array([task.name for task in description.tasks])
        self._name_users(chunk)
        shown = columns | self._when(chunk, times, "impressions") | {"shown_at": times.earliest}
        timed = self._timed_labels(shown, times, labels, label_times)
        others = np.array([[task not in timed for task in range(len(names))]])
        patterns, index = np.unique(labels & others, axis=0, return_inverse=True)
        texts = ["+".join(names[pattern]) or NO_OUTCOME for pattern in patterns]
        outcomes = shown | {"engagement": self._fingerprint(texts)[index.ravel()]}
        if not wait:
            stage(outcomes)
        else:
            shown |= {description.slot(name): blank(kind, len(chunk)) for name, kind in self._rules.outcomes.items()}
            stage(shown | self._engagement(NO_OUTCOME, len(chunk)))
            says_more = (patterns.sum(axis=1) > 0)[index.ravel()] | bool(self._rules.outcomes)
            stage(outcomes | _later(shown, wait), says_more)
        for task, when in timed.items():
            stage(shown | when | self._engagement(str(names[task]), len(chunk)), labels[:, task])

    def _timed_labels(
        self, shown: Columns, times: Times, labels: _Labels, label_times: dict[int, LabelTimes]
    ) -> dict[int, Columns]:
        """When the labels that have a moment of their own became known. None is known before those it is given."""
        description, own = self._description, dict[int, Columns]()
        for task, label in enumerate(description.labels):
            own[task] = _later(shown, label.window or self._rules.outcome_wait)
            if label.time:
                written, until = label_times[task]
                when = {"time": written.latest, "until": until}
                self.latest = max(self.latest, int(written.earliest.max()))
                is_usable = (written.span > 0) & (until > times.earliest)
                self.untimed += int((labels[:, task] & ~is_usable).sum())
                own[task] = {x: np.where(is_usable, np.maximum(when[x], shown[x]), own[task][x]) for x in when}
        timed = {}
        for task, label in enumerate(description.labels):
            given = list_conditions(description.tasks, description.tasks[task].name)
            chain = [task, *(other for other in given if description.labels[other].time)]
            if label.window or label.time or len(chain) > 1:
                timed[task] = {x: np.max([own[link][x] for link in chain], axis=0) for x in own[task]}
        return timed

    def _when(self, chunk: Chunk, times: Times, role: str) -> Columns:
        self.latest = max(self.latest, find_ends(times.earliest)[1])
        until = self._row_reader.times.known_from(chunk, str(self._description.time), times, role)
        return {"time": times.latest, "until": until}

    def _engagement(self, name: str, rows: int) -> Columns:
        return {"engagement": self._fingerprint([name]).repeat(rows)}

    def _fingerprint(self, outcomes: list[str]) -> UInt64[np.ndarray, " outcomes"]:
        if self._description.shown:
            return fingerprint_outcomes(self._description, outcomes)
        return self._row_reader.named(pa.array(outcomes))

    @property
    def _rules(self) -> History:
        rules = self._description.impression_rules
        assert rules is not None
        return rules

    def _name_users(self, chunk: Chunk) -> None:
        if self._description.recommends:  # recommendations name their users
            self._row_reader.named(self._row_reader.id_texts(chunk, str(self._description.user)))

    def _stage(self, columns: Columns, chosen: Bool[np.ndarray, " rows"] | bool = True) -> None:
        is_anonymous = (columns["user"] == ids.MISSING) & chosen
        self.anonymous += int(np.count_nonzero(is_anonymous))
        is_kept = chosen ^ is_anonymous
        events = {name: columns[name][is_kept] for name in _list_event_columns(self._description)}
        self._keep("events", add_tie_breaker(self._description, events, self._pools) if self._adds_ties else events)

    def _stage_shown(self, columns: Columns, chosen: Bool[np.ndarray, " rows"] | bool = True) -> None:
        """An impression with no user counts too."""
        rows = np.broadcast_to(chosen, len(columns["time"]))
        self._keep("shown", {name: columns[name][rows] for name in list_shown_columns(self._description)})


def _list_event_columns(description: Description) -> list[str]:
    return ["user", "time", "engagement", *_kinds(description), "until"]


def list_shown_columns(description: Description) -> list[str]:
    assert description.shown is not None
    return ["user", "time", "until", "engagement", "shown_at", *map(description.slot, description.shown.features)]


def add_tie_breaker(description: Description, columns: Columns, pools: PoolWriter) -> Columns:
    """Returns events with a hash of their content as `tie`, which orders those of one instant.

    So their order follows no id, label or order of files.
    """
    slots = ["engagement", *_kinds(description)]
    events = {name: columns[name] for name in ["user", "time", *slots]}
    events["tie"] = hash_content(events, slots, pools.pools(), hash_unordered_lists)
    events["until"] = columns["until"]
    return events


def _later(when: Columns, wait: int) -> Columns:
    return {"time": when["time"] + wait, "until": when["until"] + wait}


def write_events(description: Description, database: Staging, folder: ArrayFolder) -> None:
    """Writes the tables `events` and `shown`, as far as the description has them."""
    if description.history:
        write_blank_event(description, folder)
    write_sorted_events(description, database, folder)
    write_sorted_shown(description, database, folder)


def write_blank_event(description: Description, folder: ArrayFolder) -> None:
    own = {"user": blank("id", 1), "time": np.zeros(1, np.int64), "engagement": blank("id", 1)}
    _append(description, folder, own | {slot: blank(kind, 1) for slot, kind in _kinds(description).items()})


@doing("Sorting the events")
def write_sorted_events(description: Description, database: Staging, folder: ArrayFolder) -> None:
    if "events" in database:
        known = _select_as_known(description, "events")
        for columns in database.columns(f'SELECT * EXCLUDE (tie) FROM ({known}) ORDER BY "user", time, tie'):
            _append(description, folder, columns)


@doing("Sorting the impressions for the item counts")
def write_sorted_shown(description: Description, database: Staging, folder: ArrayFolder) -> None:
    if "shown" in database:
        for columns in database.columns(f"{_select_as_known(description, 'shown')} ORDER BY ALL"):
            folder.append("shown", columns)


def _select_as_known(description: Description, table: str) -> str:
    """Returns a query for a table's staged events, each at the last tick before it is known."""
    time = description.clock.last_tick_in_sql if description.clock else "time"
    return f"SELECT * EXCLUDE (until) REPLACE ({time} AS time) FROM {table}"


def _append(description: Description, folder: ArrayFolder, events: Columns) -> None:
    hour, weekday = hour_and_weekday(events["time"], description.timezone)
    folder.append("events", events | {"hour": hour, "weekday": weekday})


def _kinds(description: Description) -> dict[str, str]:
    """Returns the kinds of an event's fields, by slot."""
    names = [*description.history.features, *description.history.outcomes] if description.history else []
    return {description.slot(name): description.kinds[name] for name in names}
