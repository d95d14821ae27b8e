"""A dataset description: which tables there are, and what their columns mean."""

import dataclasses
import datetime
import functools
import itertools
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from hetero_mmoe.data import strict_yaml
from hetero_mmoe.data.clock import Clock
from hetero_mmoe.data.description_keys import DescriptionKeys, LeaveOneOut, TaskKeys, spell_duration
from hetero_mmoe.data.table_settings import Frames, TableKeys
from hetero_mmoe.errors import InputError
from hetero_mmoe.schema import BadKey, is_blank
from hetero_mmoe.tables.cells import BadCell
from hetero_mmoe.tables.chunk import one_time
from hetero_mmoe.tables.frames import FrameTable, is_frame
from hetero_mmoe.tables.header import folded
from hetero_mmoe.tables.notation import MISSING, Notation
from hetero_mmoe.tables.reader import Source
from hetero_mmoe.tables.survey import NUMBERED_DATE
from hetero_mmoe.tables.times import DAY
from hetero_mmoe.tasks import NextItemTask, NumberTask, Task

CALENDAR = {"hour": 24, "weekday": 7}
_SourceReader = Callable[[Any], Source]
_WHERE_ITS_TABLE_GOES = {
    "history": '"history": {"events": frame}',
    "split": '"split": {"valid": frame, "test": frame}',
    "tables": '"tables": [{"path": frame, "key": COLUMN}]',
}


@dataclass(frozen=True)
class SideTable:
    source: Source
    key: tuple[str, ...]
    time: str | None  # the column that says from when each row holds


@dataclass(frozen=True)
class History:
    events: Source | None
    engagement: str | None
    from_impressions: bool
    features: tuple[str, ...]
    outcomes: dict[str, str]  # column -> kind, for what events have and a candidate cannot have yet
    delay: int  # microseconds, as are all times and durations
    outcome_wait: int  # until an impression's outcomes are known, where nothing else says when


@dataclass(frozen=True)
class HistoryLists:
    """A history that each row brings in its own cells: a list for each field of the events, and no times."""

    fields: dict[str, str]  # the column of a list -> the field that it lists
    latest_first: bool
    padding: tuple[str, ...]
    features: tuple[str, ...] | None  # to be looked up in side tables, if the description chooses them
    outcomes: dict[str, str]  # field -> kind, for those that a candidate does not have

    def list_wanted_features(self, kinds: dict[str, str]) -> list[str]:
        """Returns the features that events take from side tables, if those have them. By default they are the ids."""
        by_default = [name for name, kind in kinds.items() if kind in ("id", "ids")]
        wanted = by_default if self.features is None else self.features
        return [name for name in wanted if name not in self.fields.values()]


@dataclass(frozen=True)
class Label:
    column: str
    positive: tuple[str, ...]
    at_least: float | None
    window: int  # the longest of its own and those of the tasks that it is given
    truth: str | None
    time: str | None  # the column that says when a positive label became known
    time_format: str | None


@dataclass(frozen=True)
class Split:
    """Where validation and test rows come from. Both are times to start at, shares of the rows, or tables."""

    valid: int | float | Source = 0.1
    test: int | float | Source = 0.1
    per_user: bool = False
    leave_one_out: bool = False  # in place of all those: a user's last instant is test, the one before validation


@dataclass(frozen=True)
class Description:
    impressions: Source  # with a `next_item` task, the events
    user: str | None
    time: str | None
    time_format: str | None
    timezone: str
    notation: Notation
    calendar: tuple[str, ...]
    tables: tuple[SideTable, ...]
    features: dict[str, str]  # column -> kind
    item: str | None
    history: History | None  # of events with users and times. With `lists` there is none
    tasks: tuple[Task, ...]
    labels: tuple[Label, ...]  # one for each task
    weight: str | None
    split: Split
    request: str | None
    training_only: dict[str, str]  # column -> kind. They are not among the `features`
    written: dict[str, Any]  # as it stood in the file, for saving
    next_item_beside: NextItemTask | None = None  # one beside the `tasks` of impressions, and not among them
    lists: HistoryLists | None = None
    shown: History | None = None  # how impressions become events for the item counts alone. See `_find_shown`
    keep: tuple[str, ...] = ()  # features that stay even if they seem to give away a label
    left_out: tuple[str, ...] = ()  # those that `prepare` found to do so. They are stored, but no model reads them
    clock: Clock | None = None  # what `prepare` found. Without one, every time is taken to be exact
    has_zone: bool | None = None  # whether the impressions' times have one, if no `timezone` is written

    @functools.cached_property
    def kinds(self) -> dict[str, str]:
        """The kind of every column that is stored for a candidate or an event."""
        return self.features | self.outcomes | self.training_only

    @property
    def outcomes(self) -> dict[str, str]:
        """The kinds of the fields that only events have."""
        history = self.history or self.lists
        return history.outcomes if history else {}

    @property
    def has_history(self) -> bool:
        """Whether a model can read earlier events, of either source."""
        return bool(self.history or self.lists)

    @property
    def list_columns(self) -> list[str]:
        return list(self.lists.fields) if self.lists else []

    def may_be_on_events(self, name: str) -> bool:
        """Returns whether events have a field. For those of lists, that may yet depend on the side tables."""
        if self.lists:
            return name in (*self.lists.fields.values(), *self.lists.list_wanted_features(self.features))
        return self.history is not None and (name in self.history.features or name in self.outcomes)

    @property
    def delay(self) -> int:
        """How long it takes until an event is known."""
        return self.history.delay if self.history else 0

    @property
    def next_item(self) -> NextItemTask | None:
        """The task of a log that has events alone."""
        return next((task for task in self.tasks if isinstance(task, NextItemTask)), None)

    @property
    def recommends(self) -> NextItemTask | None:
        """The `next_item` task, with or without impressions."""
        return self.next_item or self.next_item_beside

    @property
    def impression_rules(self) -> History | None:
        """How impressions and their labels become events, if they do."""
        return self.history if self.history and self.history.from_impressions else self.shown

    @property
    def joining_keys(self) -> dict[str, str]:
        """The slots of the columns that join a side table, and are stored for no other reason."""
        names = dict.fromkeys(name for table in self.tables for name in table.key)
        unstored = [name for name in names if name != self.user and self.features.get(name) != "id"]
        return {name: f"key{i}" for i, name in enumerate(unstored)}

    @property
    def has_frames(self) -> bool:
        """Whether one of its tables is in memory."""
        events = self.history.events if self.history else None
        tables = [self.impressions, events, self.split.valid, self.split.test, *(side.source for side in self.tables)]
        return any(isinstance(table, Source) and table.table is not None for table in tables)

    @property
    def is_split_by_time(self) -> bool:
        return bool(self.time) and not isinstance(self.split.valid, Source)

    def explain_no_events(self) -> str:
        """Returns the start of a sentence that says why a model with no `history` of events takes none."""
        if self.lists:
            return f"The model reads each row's history from its {' and '.join(map(repr, self.lists.fields))}"
        return "The model was trained without `history`"

    def is_item(self, column: str) -> bool:
        return folded(column) == folded(self.item or "")

    def lists_items(self, table: SideTable) -> bool:
        """Returns whether a side table's keys belong to the catalogue of a `next_item` task."""
        return bool(self.recommends) and len(table.key) == 1 and self.is_item(table.key[0])

    def slot(self, column: str) -> str:
        """A column's name inside the store, by position: users' text never reaches SQL or a file name."""
        return self._slots[column]

    @functools.cached_property
    def _slots(self) -> dict[str, str]:
        return {column: f"f{position}" for position, column in enumerate(self.kinds)}


def load(path: Path, data_dir: Path | None = None, trained: dict[str, Any] | None = None) -> Description:
    """Reads a description file. With a `trained` store's manifest, it takes the defaults of that store."""
    written = strict_yaml.load(path)
    return parse(_with_defaults_of(trained, written) if trained else written, str(path), data_dir or path.parent)


def from_mapping(content: Mapping[str, Any], folder: Path, trained: dict[str, Any] | None = None) -> Description:
    """Reads a description that a program has written, in which a DataFrame may stand for any table's path.

    In the description that a store keeps, each frame is replaced by the key that it had, such as `tables[0]`.
    """
    frames: dict[str, FrameTable] = {}
    keys_by_id: dict[int, str] = {}  # one frame under two keys is one table, as one file would be

    def replace_objects(value: Any, key: str) -> Any:
        if isinstance(value, np.timedelta64):
            value = value.astype("timedelta64[us]").item()
        if isinstance(value, datetime.timedelta):
            return spell_duration(value)
        if is_frame(value):
            if key in _WHERE_ITS_TABLE_GOES:
                raise InputError(f"The description: `{key}` cannot be a table. Write {_WHERE_ITS_TABLE_GOES[key]}.")
            key = keys_by_id.setdefault(id(value), key.removesuffix(".path"))
            if key not in frames:
                frames[key] = FrameTable(value, key)
            return key
        if isinstance(value, Mapping):
            return {name: replace_objects(item, f"{key}.{name}".removeprefix(".")) for name, item in value.items()}
        if isinstance(value, list | tuple):
            return [replace_objects(item, f"{key}[{i}]") for i, item in enumerate(value)]
        return value

    written = strict_yaml.as_loaded(replace_objects(content, ""))
    return parse(_with_defaults_of(trained, written) if trained else written, "The description", folder, frames)


def saved(manifest: dict[str, Any], origin: Path) -> Description:
    """The description in a store's or an export's manifest."""
    description = parse(_with_defaults_of(manifest, manifest["description"]), str(origin), origin.parent)
    clock = Clock(**manifest["clock"]) if manifest.get("clock") else None
    left_out = tuple(manifest.get("left_out", ()))
    return dataclasses.replace(description, clock=clock, has_zone=manifest.get("has_zone"), left_out=left_out)


def _with_defaults_of(manifest: dict[str, Any], written: Any) -> Any:
    """Returns `written`, with the first release's defaults added if the manifest has no `clock`."""
    if "clock" in manifest or not isinstance(written, dict):
        return written
    written = {"missing": list(MISSING), "list_separator": ",|;"} | written
    if isinstance(history := written.get("history"), dict) and is_blank(history.get("delay", "")):
        written["history"] = history | {"delay": "0s"}
    return written


def parse(written: Any, origin: str, folder: Path, frames: Frames | None = None) -> Description:
    keys = DescriptionKeys.checked(written, origin)
    expected = tuple(_column_names(written))
    source = functools.partial(TableKeys.source, folder=folder, shared=keys.notation, expected=expected, frames=frames)
    rows: Any = keys.impressions or (keys.history and keys.history.events)
    tasks: dict[str, Any] = {name: _task(name, task) for name, task in keys.tasks.items()}
    beside = tasks.pop(keys.next_item_tasks[0]) if keys.impressions and keys.next_item_tasks else None
    if beside and keys.has_impressions_as_events:
        beside = dataclasses.replace(beside, joined=_joined(list(tasks), beside.engagement))
    try:
        description = Description(
            impressions=source(rows),
            user=keys.user,
            time=keys.time,
            time_format=keys.time_format,
            timezone=keys.timezone or "UTC",
            notation=keys.notation,
            calendar=keys.calendar if keys.time else (),
            tables=tuple(SideTable(source(table), table.key, table.time) for table in keys.tables),
            features=keys.scored_features,
            item=keys.item,
            history=_history(keys, source),
            tasks=tuple(tasks.values()),
            labels=tuple(_label(keys, name) for name in tasks),
            weight=keys.weight,
            split=_split(keys, written.get("split"), source),
            request=keys.request,
            training_only=keys.training_kinds,
            written=written,
            next_item_beside=beside,
            lists=_lists(keys),
            keep=keys.keep,
        )
        _refuse_leaks(description)
    except BadKey as bad:
        raise InputError(f"{origin}: `{bad.key}` {bad.problem}") from None
    return dataclasses.replace(description, shown=_find_shown(description))


def _column_names(written: Any, key: str = "") -> Iterator[str]:
    """Yields every name that the description uses for a column."""
    if isinstance(written, dict):
        yield from written if key in ("features", "outcomes", "lists") else ()
        yield from (name for own, value in written.items() for name in _column_names(value, own))
    elif isinstance(written, list):
        yield from (name for value in written for name in _column_names(value, key))
    elif key in ("user", "time", "key", "label", "weight", "item", "engagement", "request", "training_only"):
        yield written


def _task(name: str, keys: TaskKeys) -> Task:
    if keys.kind == "next_item":
        return NextItemTask(name, None, keys.engagement, keys.repeats)
    return (NumberTask if keys.kind == "number" else Task)(name, keys.given)


def _joined(tasks: list[str], wanted: tuple[str, ...]) -> tuple[str, ...]:
    """Returns the names of the events in which several tasks are positive, and among them a `wanted` one."""
    groups = (group for size in range(2, len(tasks) + 1) for group in itertools.combinations(tasks, size))
    return tuple("+".join(group) for group in groups if set(group) & set(wanted))


def _label(keys: DescriptionKeys, name: str) -> Label:
    task, window = keys.tasks[name], max(keys.tasks[link].window for link in keys.chain(name))
    return Label(task.label, task.positive, task.at_least, window, task.truth, task.time, task.time_format)


def _history(keys: DescriptionKeys, source: _SourceReader) -> History | None:
    own = keys.history
    if own is None or own.lists:
        return None
    from_impressions = keys.has_impressions_as_events
    ids = tuple(name for name, kind in keys.scored_features.items() if kind in ("id", "ids") and name != keys.user)
    outcomes: dict[str, str] = {**own.outcomes}
    if own.engagement and not own.events:  # then it is a column of the impressions
        outcomes[own.engagement] = "id"
    return History(
        events=source(own.events) if own.events else None,
        engagement=own.engagement if own.events else None,
        from_impressions=from_impressions,
        features=tuple(keys.scored_features) if keys.next_item else ids if own.features is None else own.features,
        outcomes=outcomes,
        delay=own.delay or 0,
        outcome_wait=DAY if from_impressions and own.delay is None else 0,
    )


def _lists(keys: DescriptionKeys) -> HistoryLists | None:
    own = keys.history
    if own is None or not own.lists:
        return None
    return HistoryLists(own.lists, own.latest == "first", own.padding, own.features, {**own.outcomes})


def _find_shown(description: Description) -> History | None:
    """Item counts need the impressions and their labels, also where users' histories do not have them.

    `history.delay` then speaks of the events alone, so a label with no `time` or `window` always waits a day.
    A recommender shares its ranker's counts, and must not see the impression that led to the event it predicts.
    """
    history = description.history
    split = description.split
    if not description.time or description.recommends or split.per_user or (history and history.from_impressions):
        return None
    names = history.features if history else [description.item]
    features = tuple(name for name in names if name and description.features.get(name) == "id")
    if not features:
        return None
    return History(None, None, True, features, {}, history.delay if history else 0, outcome_wait=DAY)


def _split(keys: DescriptionKeys, written: Any, source: _SourceReader) -> Split:
    per_user, tables = keys.split.per_user, {"valid": keys.split.valid, "test": keys.split.test}
    if not any(tables.values()):
        return Split(per_user=per_user, leave_one_out=isinstance(keys.split, LeaveOneOut))
    texts = {key: written[key] for key in tables if isinstance(written[key], str)}
    shares = {key: float(text) for key, text in texts.items() if re.fullmatch(r"0?\.\d+", text)}

    def part(key: str, table: Any) -> int | float | Source:
        if key in shares:
            return shares[key]
        if key not in texts or re.search(r"\.[A-Za-z]|\*|^tfds:|^\D*$|/$", text := texts[key]):
            return source(table)
        if re.fullmatch(r"0|.*%" + r"|-?\d{1,3}(\.\d*)?" * bool(shares), text):  # else a whole number is a time
            raise BadKey(f"split.{key}", f"cannot be {text}: a share is above 0 and below 1, such as 0.1.")
        problem = "must be a share, such as 0.1, or a file: the description has no `time`."
        try:
            if keys.time:
                return one_time(text, keys.notation)
        except BadCell as bad:
            usual = "must be a time such as 2024-03-10, a share such as 0.1, or a file."
            problem = bad.problem if re.match(NUMBERED_DATE, text) else usual
        if re.fullmatch(r"[^\d\s]\S*", text):  # a folder, such as week2
            return source(table)
        raise BadKey(f"split.{key}", problem)

    match valid := part("valid", keys.split.valid), (test := part("test", keys.split.test)):
        case float(first), float(second):
            if not (first > 0 and second > 0 and first + second < 1):
                raise BadKey("split", "needs shares above 0 that leave rows for training.")
        case _ if type(valid) is not type(test):
            raise BadKey("split", "must give `valid` and `test` alike: two times, two shares or two files.")
        case _ if per_user:
            raise BadKey("split.per_user", "needs shares, such as `valid: 0.1`.")
        case int(first), int(second) if first >= second:
            raise BadKey("split.test", "must start after `valid`.")
        case Source(), _ if keys.next_item_tasks:
            raise BadKey("split", "of a `next_item` task takes times, shares or leave_one_out, and no files.")
        case _ if keys.impressions and source(keys.impressions) in (valid, test):
            raise BadKey(
                "split", "names the table of `impressions`, which is for training. Use shares, or other files."
            )
    return Split(valid, test, per_user)


def same_column(column: str | None, names: dict[str, str]) -> str | None:
    """The one of `names` that the reader would match to `column`: whatever its case and outer spaces."""
    return next((n for n in names if column and folded(n) == folded(column)), None)


def _refuse_leaks(description: Description) -> None:
    outcomes = description.outcomes
    roles = dict.fromkeys(outcomes, "an outcome in `history`")
    for task, label in zip(description.tasks, description.labels, strict=True):
        roles[label.column] = f"the label of task {task.name!r}"
        if label.truth:
            roles[label.truth] = f"the true probability of task {task.name!r}"
        if label.time:
            roles[label.time] = f"the time of task {task.name!r}"
        if label.time and (name := same_column(label.column, outcomes) or same_column(label.time, outcomes)):
            raise BadKey(f"history.outcomes.{name}", "is not known until its task's `time`. Remove it.")
        if label.window and (name := same_column(label.column, outcomes)):
            raise BadKey(f"history.outcomes.{name}", "is not known until its task's window closes. Remove it.")
    for column, role in roles.items():
        if name := same_column(column, description.features | description.training_only):
            key = "features" if name in description.features else "training_only"
            raise BadKey(f"{key}.{name}", f"is {role}, so it would leak. Remove it from `{key}`.")
