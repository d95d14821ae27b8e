"""Gathers events, from an events table and from earlier impressions, and stores them in time order."""

from collections.abc import Callable

import numpy as np
import pyarrow as pa
from jaxtyping import Bool

from hetero_mmoe.data import ids
from hetero_mmoe.data.arrays import ArrayFolder, Columns, PoolWriter
from hetero_mmoe.data.description import Description, History
from hetero_mmoe.data.encode import POOLED, Encoder, blank
from hetero_mmoe.data.labels import read_labels
from hetero_mmoe.data.staging import Staging
from hetero_mmoe.errors import InputError, suggest
from hetero_mmoe.tables import cells, reader
from hetero_mmoe.tables.reader import Source
from hetero_mmoe.tables.times import hour_and_weekday

NO_OUTCOME = "no outcome"


class EventReader:
    """Hands events to `keep`, with a `tie` to order those of one instant by. `anonymous` counts those with no user."""

    def __init__(self, encoder: Encoder, history: History, pools: PoolWriter, keep: Callable[[Columns], None]) -> None:
        self._encoder, self._history, self._pools, self._keep = encoder, history, pools, keep
        self._description, self._kinds = encoder.description, _kinds(encoder.description)
        self.anonymous = 0

    def add_table(self, source: Source) -> None:
        """Where impressions are events too, the table may lack some of the fields."""
        history = self._history
        fields = [*history.features, *history.outcomes]
        keys = [table.key for table in self._description.tables if table.key != self._description.user]
        if history.features and not reader.present(source, [*history.features, *keys]):
            name = history.features[0]
            raise InputError(
                f"{source.path} has none of `history.features`, like {name!r}. {suggest(name, reader.header(source))}"
            )
        required, optional = ([], fields) if history.from_impressions else (fields, [])
        for chunk, columns in self._encoder.read(source, required, [history.engagement], optional):
            engagement = blank("id", len(chunk))
            if history.engagement:
                engagement = self._encoder.named(chunk.cast(history.engagement, cells.as_id))
            self._stage(columns | {"engagement": engagement})

    def add_log(self, source: Source) -> None:
        """Adds a log of labelled impressions that are wanted only as events."""
        history, labels = self._history, [label.column for label in self._description.labels]
        for chunk, columns in self._encoder.read(source, history.features, labels, list(history.outcomes)):
            self.add_impressions(columns, read_labels(self._description, chunk))

    def add_impressions(self, columns: Columns, labels: Bool[np.ndarray, "rows tasks"]) -> None:
        """An impression's engagement names its positive tasks, such as `click+order`.

        A label with a window is not known when the ad is shown. If it is positive, it becomes an
        event of its own at the moment when the window closes.
        """
        names = np.array([task.name for task in self._description.tasks])
        windows = np.array([label.window for label in self._description.labels])
        patterns, index = np.unique(labels & (windows == 0), axis=0, return_inverse=True)
        texts = pa.array(["+".join(names[pattern]) or NO_OUTCOME for pattern in patterns])
        self._stage(columns | {"engagement": self._encoder.named(texts)[index.ravel()]})
        for task in np.flatnonzero(windows):
            late = {name: column[labels[:, task]] for name, column in columns.items()}
            engagement = self._encoder.named(pa.array([str(names[task])])).repeat(len(late["time"]))
            self._stage(late | {"time": late["time"] + windows[task], "engagement": engagement})

    def _stage(self, columns: Columns) -> None:
        known = columns["user"] != ids.MISSING
        self.anonymous += int((~known).sum())
        events = {name: columns[name][known] for name in ["user", "time", "engagement", *self._kinds]}
        self._keep(events | {"tie": self._tie_breaker(events)})

    def _tie_breaker(self, events: Columns) -> np.ndarray:
        """A hash of each event's content: their order at one instant follows no id, label or file order."""
        pools, tie = self._pools.pools(), np.zeros(len(events["user"]), np.uint64)
        for name, column in events.items():
            if self._kinds.get(name) in POOLED:
                column = ids.scramble(pools[name].take(column, 4)).sum(axis=1)
            tie = ids.scramble(tie ^ ids.scramble(column))
        return tie


def write_events(description: Description, database: Staging, folder: ArrayFolder) -> Columns:
    """Sorts the database's table of events into the folder, after the blank one."""

    def append(columns: Columns) -> None:
        hour, weekday = hour_and_weekday(columns["time"], description.timezone)
        folder.append("events", columns | {"hour": hour, "weekday": weekday})

    padding = {"user": blank("id", 1), "time": np.zeros(1, np.int64), "engagement": blank("id", 1)}
    append(padding | {slot: blank(kind, 1) for slot, kind in _kinds(description).items()})
    if "events" in database:
        for columns in database.columns('SELECT * EXCLUDE (tie) FROM events ORDER BY "user", time, tie'):
            append(columns)
    return folder.read("events")


def _kinds(description: Description) -> dict[str, str]:
    """Those of an event's fields, by slot."""
    names = [*description.history.features, *description.history.outcomes] if description.history else []
    return {description.slot(name): description.kinds[name] for name in names}
