"""The keys of a description file, and the rules among them. docs/reference/description.md is made from them."""

import datetime
import re
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, FiniteFloat, model_validator

from hetero_mmoe.data.table_settings import LogNotation, TableKeys
from hetero_mmoe.errors import suggest
from hetero_mmoe.schema import BadKey, Distinct, OneOrMore, Schema, Texts
from hetero_mmoe.tables.header import folded

MICROSECONDS = {"ms": 10**3, "s": 10**6, "m": 60 * 10**6, "h": 3600 * 10**6, "d": 86400 * 10**6}
_MOST_JOINED_TASKS = 12
_OF_NEXT_ITEM = ("engagement", "repeats")


def _microseconds(text: Any) -> int:
    if found := re.fullmatch(r"(\d{1,7}(?:\.\d+)?) ?(ms|s|m|h|d)", str(text).replace("min", "m")):
        return round(float(found[1]) * MICROSECONDS[found[2]])
    if text != "0":
        raise ValueError(f"cannot be {text!r}. Write a duration such as 500ms, 30s, 15m, 1h or 7d.")
    return 0


def spell_duration(duration: datetime.timedelta) -> str:
    """Returns a duration as a description writes it, in the largest unit that keeps it whole."""
    microseconds = duration // datetime.timedelta(microseconds=1)
    for unit in ("d", "h", "m", "s"):
        if microseconds % MICROSECONDS[unit] == 0:
            return f"{microseconds // MICROSECONDS[unit]}{unit}"
    return f"{duration.total_seconds():f}s"


def _not_derived(column: str) -> str:
    if column.startswith("@"):
        raise ValueError("starts with @, which marks derived fields. Rename the column.")
    return column


Duration = Annotated[int, BeforeValidator(_microseconds)]
Kinds = dict[Annotated[str, AfterValidator(_not_derived)], Literal["id", "ids", "number", "vector"]]


class SideTableKeys(TableKeys):
    """An entry of `tables`.

    Attributes:
        key: The columns to join on. They may come from an earlier side table.
        time: The column that says when each row became known. A key may then have several versions, and an impression
            or an event gets the latest one before it.
    """

    key: Texts
    time: str | None = None


class HistoryKeys(Schema):
    """The keys under `history`.

    Attributes:
        events: The table of users' events, which has the `user` and `time` columns.
        engagement: The events' column for the type of action, such as click or order.
        from_impressions: Whether earlier impressions are events too, with their positive tasks as the engagement. The
            default is true if there are no `events`.
        features: The features that events have too. The default is all of kind `id` or `ids`, except the user.
        outcomes: Columns that only a past event has, such as a rating or the time watched, each with its kind.
        delay: How long an event takes to reach your serving system. If it is not set, events are known at once, but an
            earlier impression's outcomes, and its labels that have no `time` or `window`, only a day later.
        lists: For rows that bring their own history, in place of `events`: each column of lists, with the `id` or
            `number` field that it lists, such as `{item_history: item_id}`.
        latest: The end of each list that holds the most recent event.
        padding: The ids that only pad the lists, such as `0`.
    """

    events: TableKeys | None = None
    engagement: str | None = None
    from_impressions: bool | None = None
    features: Texts | None = None
    outcomes: Kinds = {}
    delay: Duration | None = None
    lists: dict[str, str] = {}
    latest: Literal["first", "last"] = "last"
    padding: Texts = ()

    @model_validator(mode="after")
    def _has_lists_or_events(self) -> Self:
        given = self.model_fields_set
        if not self.lists:
            for key in sorted(given & {"lists", "latest", "padding"}):
                raise BadKey(key, "needs a column and its field, such as `lists: {item_history: item_id}`.")
            return self
        for key in sorted(given & {"events", "engagement", "from_impressions", "delay"}):
            raise BadKey(key, "does not go with `history.lists`, which are a row's whole history. Keep one of them.")
        return self


class TaskKeys(Schema):
    """An entry of `tasks`.

    Attributes:
        kind: What is predicted: a binary label, an amount of 0 or more, or the item of the user's next event.
        label: The column of 0/1, true/false, yes/no or amounts. Every task but `next_item` needs one.
        given: A binary task that this one is conditional on. This one is trained and evaluated only where that one is
            positive.
        window: The attribution window: how long the label takes to become final. Rows whose window is still open do not
            count for the task.
        positive: The label's values that count as positive, in any letter case.
        at_least: The least numeric label that counts as positive.
        truth: In a simulated log, the column with the true probability. Reports then show the best attainable metrics.
        time: The column that says when a positive label became known.
        time_format: The format of that column, if it differs from the table's.
        engagement: For `next_item`, the values of `history.engagement` whose events are predicted. The default is all.
            Other events are still read as history.
        repeats: For `next_item`, whether an item that the user has already had may be predicted and recommended again.
            With an `engagement`, only events of that kind count as having had it.
    """

    kind: Literal["binary", "number", "next_item"] = "binary"
    label: str = ""
    given: str | None = None
    window: Duration = 0
    positive: Texts = ()
    at_least: FiniteFloat | None = None
    truth: str | None = None
    time: str | None = None
    time_format: str | None = None
    engagement: Texts = ()
    repeats: bool = True

    @model_validator(mode="after")
    def _fits_its_kind(self) -> Self:
        is_next_item = self.kind == "next_item"
        if unfit := [key for key in sorted(self.model_fields_set - {"kind"}) if (key in _OF_NEXT_ITEM) != is_next_item]:
            raise BadKey(unfit[0], f"is {'not ' * is_next_item}for a task with `kind: next_item`.")
        if not (self.label or is_next_item):
            raise BadKey("label", "is required.")
        rules = [key for key in ("positive", "at_least", "truth") if key in self.model_fields_set]
        if rules[:2] == ["positive", "at_least"]:
            raise BadKey("at_least", "and `positive` exclude each other. Keep one.")
        if rules and self.kind != "binary":
            raise BadKey(rules[0], "is for a binary task, and this one is a number.")
        return self


class SplitKeys(Schema):
    """The keys under `split`. A share or a time arrives as a table's `path`.

    Attributes:
        valid: The validation rows: a table, the time at which they start, or their share of the rows.
        test: The test rows, given in the same way as `valid`. One table that is named for both is halved at random.
        per_user: Applies the shares to each user's own rows. One user's training rows may then be later than another's
            test rows.
    """

    valid: TableKeys | None = None
    test: TableKeys | None = None
    per_user: bool = False


class LeaveOneOut(SplitKeys):
    """What `split: leave_one_out` stands for."""


def _named_split(content: Any) -> Any:
    if isinstance(content, str) and content != "leave_one_out":
        raise ValueError(f"cannot be {content!r}. It takes `leave_one_out`, or a mapping with `valid` and `test`.")
    return LeaveOneOut() if isinstance(content, str) else content


class DescriptionKeys(LogNotation):
    """The top-level keys.

    Attributes:
        impressions: The table with a row for each item shown, and its labels. It is required unless the only task is
            `next_item`.
        user: The column of user ids. Histories of events and GAUC need it.
        time: The column of times. Histories of events and a split by time need it.
        calendar: The features that are derived from `time`. In a log of one week, leave out the weekday, which only
            identifies a date.
        tables: Side tables, such as the items' attributes, which are joined to impressions and events.
        features: The model's input columns, each with its kind. A cell comes from the row's own table, or from a side
            table if it is missing there. Only a `next_item` task can do without features.
        item: The `id` feature that is ranked. A `next_item` task needs it. Otherwise the default is the id with the
            most values, among those that events have too.
        history: Where users' histories come from. Without it, the model reads none.
        tasks: What to predict, by name. At least one task is required.
        weight: A column of row weights for the losses and metrics, as a down-sampled log needs.
        split: The validation and test rows. The default is the last two tenths by time, or random tenths if there is no
            `time`. For a `next_item` task alone, `split: leave_one_out` holds out each user's last two instants with an
            event to predict.
        request: The column that identifies rows that were ranked together, for NDCG and MRR. The default is one user at
            one instant.
        training_only: Columns, such as the position, that explain labels in training and are not needed for scoring.
            Each is an `id`, unless `features` declares it a `number`.
        keep: Features to keep although the leak check finds that they give away a label.
    """

    impressions: TableKeys | None = None
    user: str | None = None
    time: str | None = None
    calendar: Annotated[tuple[Literal["hour", "weekday"], ...], Distinct] = ("hour", "weekday")
    tables: Annotated[tuple[SideTableKeys, ...], OneOrMore] = ()
    features: Kinds = {}
    item: str | None = None
    history: HistoryKeys | None = None
    tasks: dict[str, TaskKeys] = {}
    weight: str | None = None
    split: Annotated[SplitKeys, BeforeValidator(_named_split)] = SplitKeys()
    request: str | None = None
    training_only: Texts = ()
    keep: Texts = ()

    @property
    def scored_features(self) -> dict[str, str]:
        features: dict[str, str] = {self.item: "id"} if self.item and self.next_item else {}
        return features | {name: kind for name, kind in self.features.items() if name not in self.training_kinds}

    @property
    def training_kinds(self) -> dict[str, str]:
        """The kinds of the `training_only` columns, under the names that `features` has for them."""
        spelled = {folded(name): name for name in self.features}
        names = (name if name in self.features else spelled.get(folded(name), name) for name in self.training_only)
        return {name: self.features.get(name, "id") for name in names}

    @property
    def next_item(self) -> str | None:
        """The name of the task of that kind, if the log has events alone."""
        return None if self.impressions else next(iter(self.next_item_tasks), None)

    @property
    def next_item_tasks(self) -> list[str]:
        return [name for name, task in self.tasks.items() if task.kind == "next_item"]

    @property
    def has_impressions_as_events(self) -> bool:
        own = self.history
        if own is None or own.lists:
            return False
        return not own.events if own.from_impressions is None else own.from_impressions

    @property
    def lists(self) -> dict[str, str]:
        return self.history.lists if self.history else {}

    def chain(self, task: str) -> list[str]:
        """Returns the task, the one that it is given, and so on."""
        chain = [task]
        while given := self.tasks[chain[-1]].given:
            if given not in self.tasks:
                raise BadKey(f"tasks.{chain[-1]}.given", f"cannot be {given!r}. {suggest(given, self.tasks)}")
            if given in chain:
                raise BadKey(f"tasks.{task}.given", f"goes round in a circle: {' -> '.join([*chain, given])}.")
            chain.append(given)
        return chain

    @model_validator(mode="after")
    def _lists_name_their_fields(self) -> Self:
        if not (self.history and self.lists):
            return self
        if self.next_item_tasks:
            raise BadKey("history.lists", "does not go with a `next_item` task, which needs `history.events`.")
        kinds = self.history.outcomes | self.scored_features
        columns_by_field: dict[str, str] = {}
        for column, field in self.lists.items():
            key = f"history.lists.{column}"
            if field not in kinds:
                advice = "Declare it in `features`, or in `history.outcomes` if only events have it."
                raise BadKey(key, f"cannot be {field!r}. {suggest(field, kinds)} {advice}")
            if kinds[field] not in ("id", "number"):
                raise BadKey(key, f"must name an `id` or a `number`, and {field!r} is of kind `{kinds[field]}`.")
            if folded(column) == folded(field) and field in self.scored_features:
                raise BadKey(key, "names its own column. Write the column of lists, and then the field that it lists.")
            if field in columns_by_field:
                problem = f"lists {field!r}, as {columns_by_field[field]!r} does, and a row has one history."
                raise BadKey(key, f"{problem} Make one of them a feature of kind `ids`.")
            columns_by_field[field] = column
        for name in self.history.outcomes.keys() - columns_by_field.keys():
            raise BadKey(f"history.outcomes.{name}", "has no list. Add its column to `history.lists`.")
        if not any(kinds[field] == "id" for field in columns_by_field):
            raise BadKey("history.lists", "needs a list of a field of kind `id`.")
        return self

    @model_validator(mode="after")
    def _has_the_rows_that_its_tasks_need(self) -> Self:
        if len(self.next_item_tasks) > 1:
            raise BadKey(f"tasks.{self.next_item_tasks[1]}", "is a second task with `kind: next_item`. Keep one.")
        if not self.impressions and not (self.next_item and len(self.tasks) == 1):
            raise BadKey("impressions", "is required, unless the only task has `kind: next_item`.")
        if not (task := self.next_item):
            if isinstance(self.split, LeaveOneOut):
                raise BadKey("split", "can be leave_one_out only for a task with `kind: next_item` and no impressions.")
            return self
        if not (self.item and self.history and self.history.events):
            raise BadKey("history.events" if self.item else "item", "is required by a task with `kind: next_item`.")
        dated = [i for i, table in enumerate(self.tables) if table.time and folded(self.item) in map(folded, table.key)]
        if dated and (self.split.per_user or isinstance(self.split, LeaveOneOut)):
            raise BadKey(f"tables[{dated[0]}].time", "needs a `split` by time: all items are ranked as of one moment.")
        if unfit := sorted(self.model_fields_set & {"weight", "request", "training_only"}):
            raise BadKey(unfit[0], "is for impressions, and a `next_item` task has none.")
        if self.history.from_impressions:
            raise BadKey("history.from_impressions", "is for impressions, and a `next_item` task has none.")
        if self.history.features is not None:
            raise BadKey("history.features", "is not needed: with a `next_item` task, events have all the `features`.")
        if self.tasks[task].engagement and not self.history.engagement:
            raise BadKey(f"tasks.{task}.engagement", "needs `history.engagement`: the column that has those values.")
        return self

    @model_validator(mode="after")
    def _has_what_a_next_item_task_needs_beside_impressions(self) -> Self:
        if not (self.impressions and self.next_item_tasks):
            return self
        if len(self.tasks) == 1:
            raise BadKey("impressions", "needs a task with a `label`. For the next item alone, leave it out.")
        if not (self.item and self.history):
            raise BadKey("history" if self.item else "item", "is required by a task with `kind: next_item`.")
        if self.split.per_user:
            raise BadKey("split.per_user", "does not go with a `next_item` task beside impressions.")
        (task,) = self.next_item_tasks
        key, is_chosen = f"tasks.{task}.engagement", bool(self.tasks[task].engagement)
        if not self.has_impressions_as_events:
            if is_chosen and not self.history.engagement:
                raise BadKey(key, "needs `history.engagement`: the column that has those values.")
        elif not is_chosen:
            raise BadKey(key, "is required where impressions are events, such as [click]. Most were only shown.")
        elif any(own.time for own in self.tasks.values()) or len(self.tasks) > _MOST_JOINED_TASKS:
            problem = (
                f"cannot take events from impressions that have a task's `time`, or over {_MOST_JOINED_TASKS} tasks."
            )
            raise BadKey(f"tasks.{task}", f"{problem} Give it a table of `history.events` alone.")
        return self

    @model_validator(mode="after")
    def _names_its_features(self) -> Self:
        if lists := [name for name, kind in self.training_kinds.items() if kind in ("ids", "vector")]:
            raise BadKey("training_only", f"cannot have {lists[0]!r}, which is neither an id nor a number.")
        if not (features := self.scored_features):
            raise BadKey("features", "is required, such as {store_id: id, price: number}.")
        for name in (name for name in self.keep if name not in features | self.lists):
            raise BadKey("keep", f"lists {name!r}, which is not in `features`. {suggest(name, features)}")
        if self.item and self.item not in (ids := [name for name in features if features[name] == "id"]):
            raise BadKey("item", f"cannot be {self.item!r}. {suggest(self.item, ids)}")
        if absent := [name for name in (self.history and self.history.features) or () if name not in features]:
            problem = f"lists {absent[0]!r}, which is not in `features`. {suggest(absent[0], features)}"
            is_withheld = absent[0] in self.training_kinds
            raise BadKey(
                "history.features", f"lists {absent[0]!r}, which is `training_only`." if is_withheld else problem
            )
        return self

    @model_validator(mode="after")
    def _has_tasks(self) -> Self:
        if not self.tasks:
            raise BadKey("tasks", "is required, such as {click: {label: clicked}}.")
        for name, task in self.tasks.items():
            if numbers := [given for given in self.chain(name)[1:2] if self.tasks[given].kind != "binary"]:
                other = "a number" if self.tasks[numbers[0]].kind == "number" else "the next item"
                raise BadKey(f"tasks.{name}.given", f"must be a binary task, and {numbers[0]!r} is {other}.")
            if (task.window or task.time) and not self.time:
                raise BadKey(f"tasks.{name}.{'window' if task.window else 'time'}", "needs the description's `time`.")
            if task.kind == "number" and (not name[:1].isalnum() or name in (f"p_{other}" for other in self.tasks)):
                raise BadKey(f"tasks.{name}", "names a column of scores: start it with a letter, and not like p_TASK.")
        return self

    @model_validator(mode="after")
    def _has_what_its_parts_need(self) -> Self:
        for number, table in enumerate(self.tables):
            if not table.key:
                raise BadKey(f"tables[{number}].key", "is required.")
            if table.time and not self.time:
                raise BadKey(f"tables[{number}].time", "needs the description's `time`, to be compared with.")
        if not (self.user and self.time):
            if self.history and not self.lists:
                raise BadKey("history", "needs `user` and `time`. If each row brings its own, name its `lists`.")
            if self.split.per_user:
                raise BadKey("split.per_user", "needs `user` and `time`.")
        if self.history and not self.history.events and self.history.from_impressions is False:
            raise BadKey("history", "needs `events`, or `from_impressions: true`.")
        if bool(self.split.valid) != bool(self.split.test):
            raise BadKey("split.test" if self.split.valid else "split.valid", "is required.")
        return self
