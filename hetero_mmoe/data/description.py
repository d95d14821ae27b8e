"""A dataset description: which tables there are, and what their columns mean. docs/data.md has the keys."""

import dataclasses
import functools
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hetero_mmoe.data import strict_yaml
from hetero_mmoe.data.clock import Clock
from hetero_mmoe.data.strict_yaml import Section
from hetero_mmoe.data.table_settings import NOTATION_KEYS, TABLE_KEYS, read_notation, read_source
from hetero_mmoe.errors import suggest
from hetero_mmoe.tables.cells import BadCell
from hetero_mmoe.tables.chunk import one_time
from hetero_mmoe.tables.header import folded
from hetero_mmoe.tables.notation import MISSING, Notation
from hetero_mmoe.tables.reader import Source
from hetero_mmoe.tables.survey import NUMBERED_DATE
from hetero_mmoe.tables.times import DAY
from hetero_mmoe.tasks import KINDS as TASK_KINDS
from hetero_mmoe.tasks import Task

KINDS = ("id", "ids", "number", "vector")
CALENDAR = {"hour": 24, "weekday": 7}
_KEYS = "impressions user time calendar tables features item history tasks weight split request training_only"
_SourceReader = Callable[[Section], Source]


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
    """Both parts are of one type: the time where each starts, its share of the rows, or its table."""

    valid: int | float | Source = 0.1
    test: int | float | Source = 0.1
    per_user: bool = False


@dataclass(frozen=True)
class Description:
    impressions: Source
    user: str | None
    time: str | None
    time_format: str | None
    timezone: str
    notation: Notation
    calendar: tuple[str, ...]
    tables: tuple[SideTable, ...]
    features: dict[str, str]  # column -> kind
    item: str | None
    history: History | None
    tasks: tuple[Task, ...]
    labels: tuple[Label, ...]  # one for each task
    weight: str | None
    split: Split
    request: str | None
    training_only: dict[str, str]  # column -> kind. They are not among the `features`
    written: dict[str, Any]  # as it stood in the file, for saving
    clock: Clock | None = None  # what `prepare` found. Without one, every time is taken to be exact

    @property
    def kinds(self) -> dict[str, str]:
        """The kind of every column that is stored for a candidate or an event."""
        return self.features | (self.history.outcomes if self.history else {}) | self.training_only

    def slot(self, column: str) -> str:
        """A column's name inside the store, by position: users' text never reaches SQL or a file name."""
        return f"f{list(self.kinds).index(column)}"


def load(path: Path, data_dir: Path | None = None, trained: dict[str, Any] | None = None) -> Description:
    """With the manifest of a `trained` model's store, the defaults are those that this model was trained with."""
    written = strict_yaml.load(path)
    return parse(_with_defaults_of(trained, written) if trained else written, str(path), data_dir or path.parent)


def saved(manifest: dict[str, Any], origin: Path) -> Description:
    """The description in a store's or an export's manifest."""
    description = parse(_with_defaults_of(manifest, manifest["description"]), str(origin), origin.parent)
    return dataclasses.replace(description, clock=Clock(**manifest["clock"]) if manifest.get("clock") else None)


def _with_defaults_of(manifest: dict[str, Any], written: Any) -> Any:
    """A manifest with no `clock` is the first release's, whose defaults are then written out."""
    if "clock" in manifest or not isinstance(written, dict):
        return written
    written = {"missing": list(MISSING), "list_separator": ",|;"} | written
    if isinstance(history := written.get("history"), dict) and history.get("delay", "") in ("", "~", "null"):
        written["history"] = history | {"delay": "0s"}
    return written


def parse(written: Any, origin: str, folder: Path) -> Description:
    top = Section(written, origin, keys=[*_KEYS.split(), *NOTATION_KEYS])
    notation = read_notation(top)
    source = functools.partial(read_source, folder=folder, shared=notation, expected=tuple(_column_names(written)))
    impressions, features = source(top.table("impressions", TABLE_KEYS)), _kinds(top, "features")
    training_only = {name: features.pop(name, "id") for name in top.texts("training_only")}
    if lists := [name for name, kind in training_only.items() if kind not in ("id", "number")]:
        raise top.refuse("training_only", f"cannot have {lists[0]!r}, which is neither an id nor a number.")
    if not features:
        raise top.refuse("features", "is required, such as {store_id: id, price: number}.")
    tasks, labels = _tasks(top)
    description = Description(
        impressions=impressions,
        user=top.optional("user"),
        time=top.optional("time"),
        time_format=notation.time_format,
        timezone=notation.timezone or "UTC",
        notation=notation,
        calendar=_calendar(top),
        tables=tuple(_side_table(top, table, source) for table in top.sections("tables", (*TABLE_KEYS, "key", "time"))),
        features=features,
        item=_item(top, features),
        history=_history(top, features, source),
        tasks=tasks,
        labels=labels,
        weight=top.optional("weight"),
        split=_split(top, notation, source),
        request=top.optional("request"),
        training_only=training_only,
        written=written,
    )
    if impressions in (description.split.valid, description.split.test):
        raise top.refuse(
            "split", "names the table of `impressions`, which is for training. Use shares, or other files."
        )
    _refuse_leaks(top, description)
    return description


def _column_names(written: Any, key: str = "") -> Iterator[str]:
    """All that the file uses as the name of a column, wherever it does."""
    if isinstance(written, dict):
        yield from written if key in ("features", "outcomes") else ()
        yield from (name for own, value in written.items() for name in _column_names(value, own))
    elif isinstance(written, list):
        yield from (name for value in written for name in _column_names(value, key))
    elif key in ("user", "time", "key", "label", "weight", "engagement", "request", "training_only"):
        yield written


def _side_table(top: Section, table: Section, source: _SourceReader) -> SideTable:
    if not table.texts("key"):
        raise table.refuse("key", "is required.")
    if "time" in table and "time" not in top:
        raise table.refuse("time", "needs the description's `time`, to be compared with.")
    return SideTable(source(table), table.texts("key"), table.optional("time"))


def _kinds(parent: Section, key: str) -> dict[str, str]:
    section = parent.section(key)
    for column in section.keys:
        if column.startswith("@"):
            raise section.refuse(column, "starts with @, which marks derived fields. Rename the column.")
    return {column: section.choice(column, KINDS) for column in section.keys}


def _calendar(top: Section) -> tuple[str, ...]:
    parts = top.texts("calendar") if "calendar" in top else tuple(CALENDAR)
    for part in parts:
        if part not in CALENDAR:
            raise top.refuse("calendar", f"cannot have {part!r}. {suggest(part, CALENDAR)}")
    return parts if "time" in top else ()


def _item(top: Section, features: dict[str, str]) -> str | None:
    return top.choice("item", [name for name in features if features[name] == "id"]) if "item" in top else None


def _tasks(top: Section) -> tuple[tuple[Task, ...], tuple[Label, ...]]:
    section = top.section("tasks")
    if not section.keys:
        raise top.refuse("tasks", "is required, such as {click: {label: clicked}}.")
    keys = ("kind", "label", "given", "window", "positive", "at_least", "truth", "time", "time_format")
    entries = {name: section.section(name, keys) for name in section.keys}
    tasks, labels = [], []
    for name, entry in entries.items():
        chain = [name]
        while "given" in entries[chain[-1]]:
            chain.append(entries[chain[-1]].choice("given", section.keys))
            if chain[-1] in chain[:-1]:
                raise entry.refuse("given", f"goes round in a circle: {' -> '.join(chain)}.")
        window = max(entries[link].duration("window") for link in chain)
        if (window or "time" in entry) and "time" not in top:
            raise entry.refuse("window" if window else "time", "needs the description's `time`.")
        if "positive" in entry and "at_least" in entry:
            raise entry.refuse("at_least", "and `positive` exclude each other. Keep one.")
        at_least = entry.number("at_least") if "at_least" in entry else None
        tasks.append(_task(section, name, entries))
        columns = (entry.optional(key) for key in ("truth", "time", "time_format"))
        labels.append(Label(entry.text("label"), entry.texts("positive"), at_least, window, *columns))
    return tuple(tasks), tuple(labels)


def _task(section: Section, name: str, entries: dict[str, Section]) -> Task:
    def kind(entry: Section) -> type[Task]:
        return TASK_KINDS[entry.choice("kind", list(TASK_KINDS)) if "kind" in entry else "binary"]

    task = kind(entry := entries[name])(name, entry.optional("given"))
    if task.given and not kind(entries[task.given]).is_binary:
        raise entry.refuse("given", f"must be a binary task, and {task.given!r} is a number.")
    if not task.is_binary:
        if binary_keys := [key for key in ("positive", "at_least", "truth") if key in entry]:
            raise entry.refuse(binary_keys[0], "is for a binary task, and this one is a number.")
        if not name[:1].isalnum() or name in (f"p_{other}" for other in entries):
            raise section.refuse(name, "names a column of scores: start it with a letter, and not like p_TASK.")
    return task


def _history(top: Section, features: dict[str, str], source: _SourceReader) -> History | None:
    if "history" not in top:
        return None
    if "user" not in top or "time" not in top:
        raise top.refuse("history", "needs `user` and `time`.")
    section = top.section("history", ("events", "engagement", "from_impressions", "features", "outcomes", "delay"))
    events = source(section.table("events", TABLE_KEYS)) if "events" in section else None
    from_impressions = section.flag("from_impressions", default=events is None)
    if events is None and not from_impressions:
        raise top.refuse("history", "needs `events`, or `from_impressions: true`.")
    shared = section.texts("features")
    if "features" not in section:
        shared = tuple(name for name in features if features[name] in ("id", "ids") and name != top.text("user"))
    for name in shared:
        if name not in features:
            raise section.refuse("features", f"lists {name!r}, which is not in `features`. {suggest(name, features)}")
    engagement, outcomes = section.optional("engagement"), _kinds(section, "outcomes")
    if engagement and events is None:  # then it is a column of the impressions
        outcomes[engagement] = "id"
        engagement = None
    wait = DAY if from_impressions and "delay" not in section else 0
    return History(events, engagement, from_impressions, shared, outcomes, section.duration("delay"), wait)


def _split(top: Section, notation: Notation, source: _SourceReader) -> Split:
    section = top.section("split", ("valid", "test", "per_user"))
    per_user = section.flag("per_user", default=False)
    if per_user and ("user" not in top or "time" not in top):
        raise section.refuse("per_user", "needs `user` and `time`.")
    if "valid" not in section and "test" not in section:
        return Split(per_user=per_user)

    def part(key: str) -> int | float | Source:
        if section.is_section(key) or re.search(r"\.[A-Za-z]|\*|^tfds:|^\D*$|^[^\d\s]\S*$|/$", section.text(key)):
            return source(section.table(key, TABLE_KEYS))
        if re.fullmatch(r"0?\.\d+", section.text(key)):
            return section.number(key)
        if _is_bad_share(section, key):
            raise section.refuse(key, f"cannot be {section.text(key)}: a share is above 0 and below 1, such as 0.1.")
        if "time" not in top:
            raise section.refuse(key, "must be a share, such as 0.1, or a file: the description has no `time`.")
        try:
            return one_time(section.text(key), notation)
        except BadCell as bad:
            usual = "must be a time such as 2024-03-10, a share such as 0.1, or a file."
            raise section.refuse(key, bad.problem if re.match(NUMBERED_DATE, section.text(key)) else usual) from None

    match valid := part("valid"), (test := part("test")):
        case float(first), float(second):
            if not (first > 0 and second > 0 and first + second < 1):
                raise top.refuse("split", "needs shares above 0 that leave rows for training.")
        case _ if type(valid) is not type(test):
            raise top.refuse("split", "must give `valid` and `test` alike: two times, two shares or two files.")
        case _ if per_user:
            raise section.refuse("per_user", "needs shares, such as `valid: 0.1`.")
        case int(first), int(second) if first >= second:
            raise section.refuse("test", "must start after `valid`.")
    return Split(valid, test, per_user)


def _is_bad_share(split: Section, key: str) -> bool:
    """A whole number can be a time, but not 0, and not beside a share."""
    texts = {name: split.text(name) for name in ("valid", "test") if name in split and not split.is_section(name)}
    beside_share = any(re.fullmatch(r"0?\.\d+", text) for text in texts.values())
    return bool(re.fullmatch(r"0|.*%" + r"|-?\d{1,3}(\.\d*)?" * beside_share, texts[key]))


def same_column(column: str | None, names: dict[str, str]) -> str | None:
    """The one of `names` that the reader would match to `column`: whatever its case and outer spaces."""
    return next((n for n in names if column and folded(n) == folded(column)), None)


def _refuse_leaks(top: Section, description: Description) -> None:
    outcomes = description.history.outcomes if description.history else {}
    roles = dict.fromkeys(outcomes, "an outcome in `history`")
    for task, label in zip(description.tasks, description.labels, strict=True):
        roles[label.column] = f"the label of task {task.name!r}"
        if label.truth:
            roles[label.truth] = f"the true probability of task {task.name!r}"
        if label.time:
            roles[label.time] = f"the time of task {task.name!r}"
        if label.time and (name := same_column(label.column, outcomes) or same_column(label.time, outcomes)):
            raise top.refuse(f"history.outcomes.{name}", "is not known until its task's `time`. Remove it.")
        if label.window and (name := same_column(label.column, outcomes)):
            raise top.refuse(f"history.outcomes.{name}", "is not known until its task's window closes. Remove it.")
    for column, role in roles.items():
        if name := same_column(column, description.features | description.training_only):
            raise top.refuse(f"features.{name}", f"is {role}, so it would leak. Remove it from `features`.")
