"""The keys of a pipeline file, any of which may be left to a file that includes it.

docs/reference/pipeline.md is made from them.
"""

import math
import re
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, FiniteFloat, TypeAdapter

from hetero_mmoe.data.table_settings import CommonNotation, Timezone
from hetero_mmoe.schema import Distinct, NotEmpty, Schema, Texts
from hetero_mmoe.selection.settings import Model

_Count = Annotated[int, Field(ge=0, le=2**31), BeforeValidator(TypeAdapter(float).validate_python)]  # takes 1e5 too
_Money = Annotated[FiniteFloat, Field(gt=0)]


def _read_days(text: Any) -> int:
    found = re.fullmatch(r"([1-9]\d{0,3}) ?(d|days?|w|weeks?|months?)", str(text).lower())
    if not found:
        raise ValueError(f"cannot be {text!r}. Write a number of days, weeks or months, such as 90d, 4w or 3 months.")
    return math.ceil(int(found[1]) * {"d": 1, "w": 7, "m": 30.5}[found[2][0]])


def _read_event(given: Any) -> Any:
    if isinstance(given, str) and given.lower() in ("none", "any"):
        return {"kind": given.lower()}
    if not isinstance(given, dict):
        raise ValueError(f"cannot be {given!r}. It takes none, any, or values such as {{category: premium}}.")
    return {"kind": "any", "where": given}


Days = Annotated[int, BeforeValidator(_read_days)]


class EventKeys(Schema):
    kind: Literal["none", "any"]
    where: dict[str, Annotated[Texts, NotEmpty]] = {}


class SplitKeys(Schema):
    """The keys under `split`.

    Attributes:
        time: A column of times to split by, so that the latest rows are the test rows.
        time_format: A `strptime` pattern for that column, or the unit of its numbers.
        group: A column whose groups are each kept within one part of the split.
        valid: The share of validation rows. With `time`, it may be the UTC time at which they start.
        test: The share of test rows. With `time`, it may be the UTC time at which they start.
    """

    time: str | None = None
    time_format: str | None = None
    group: str | None = None
    valid: str = "0.2"
    test: str = "0.2"


class SelectionKeys(Schema):
    """The keys under `selection`.

    Attributes:
        k: The most columns to try.
        method: `trees`, the default, eliminates columns by their gain in boosted trees. The mRMR methods are `MID`,
            `MIQ`, `FCD`, `FCQ`, `FRQ`, `RFCQ`, `RFRQ` and `RF`.
        relevance: Replaces an mRMR method's measure of relevance, like `select --relevance`.
        redundancy: Replaces an mRMR method's measure of redundancy, like `select --redundancy`.
        combine: Replaces how an mRMR method combines the two: `quotient` or `difference`.
        bins: The number of quantile bins for mutual information, like `select --bins`.
        max_rows: The size of the sample for the costly measures, the stability figures and the correlations, like
            `select --max_rows`.
        floor: The least redundancy of a pair in a quotient, like `select --floor`.
    """

    k: _Count = 30
    method: str | None = None
    relevance: str | None = None
    redundancy: str | None = None
    combine: str | None = None
    bins: _Count | None = None
    max_rows: _Count | None = None
    floor: FiniteFloat | None = None


class SharedKeys(CommonNotation):
    """What a file sets for all its targets, and a target for itself.

    Attributes:
        table: Past customers, with their outcomes: a file, a folder or a glob, relative to the YAML file. Either this
            or `events` is required.
        people: The table of people to rank. It needs the id and the selected columns.
        events: In place of `table` and `people`: a table with a row for each order or visit, from which features and
            labels are made. It needs `id`, `time` and `horizon`.
        attributes: With `events`, a table with a row for each person, whose columns are features too.
        time: With `events`, their column of times.
        time_format: With `events`, a `strptime` pattern for `time`, or the unit of its numbers.
        timezone: With `events`, the IANA zone in which days start. The default is UTC.
        horizon: With `events`, how far ahead the outcome is predicted, such as `90d`, `4w` or `3 months`.
        active: With `events`, only people with an event in this past period are learned from and ranked. The default is
            a year or two horizons, whichever is longer. For churn it is shortened to the silence after which few people
            return.
        columns: The names of all columns, for a file with no header.
        id: The column that identifies a person, whose rows then stay in one part of the split. Without it, the list
            numbers people by row.
        weight: The column that says how many people each row stands for, if the table is a biased sample.
        treatment: The column with each person's group in a past experiment. People are then ranked by uplift.
        control: The group that was not contacted, unless it is called `control`, 0, false or no.
        as_of: The date that `table` describes, or a column of such dates. Date features count back from it, and by
            default it is inferred. With `events` it is the list's day, by default the day after the last event.
        people_as_of: The date that `people` describes, or a column of such dates. By default it is inferred.
        exact_ids: Columns of `people` whose categories are taken as written, and never matched to another spelling in
            training.
        carry: Columns to copy into the list, such as a name.
        reasons: How many reasons the list gives for each person's score.
        format: The list's file format.
        contact_cost: The cost of contacting one person.
        response_value: The value of one case of the outcome, or of one unit of an amount, in the currency of
            `contact_cost`.
        save_rate: With `goal: lower`, the share of the outcome that you assume a contact prevents.
        budget: The money to spend on contacts. Without `contact_cost`, it is the number of contacts. It limits
            the advice on how many to contact, and the list still ranks everybody.
        categorical: Numeric columns that stand for categories.
        numeric: Columns of quantities that would otherwise be read as dates or categories.
        keep: Columns that are selected first, even if the leak check objects.
        exclude: Columns that are never features, by name or by a pattern such as `refund_*`. The id, the split's column
            and all targets' labels need not be listed.
        split: How the rows are divided into training, validation and test rows.
        downsample: How many negative training rows to keep for each positive one. 0 keeps all.
        selection: How the columns are selected.
        models: The models to choose among. The default is all four.
        tolerance: How much validation AUC may be given up for fewer columns.
        resamples: How many times the selection is repeated on resampled rows, to measure its stability. 0 skips that.
        seed: The seed of the split, the samples and the models.
        engine: Where the columns are surveyed and an mRMR selection runs. Models are always fitted on one machine.
        master: Spark's master URL. Without one, Spark runs locally.
    """

    table: str = ""
    people: str | None = None
    events: str | None = None
    attributes: str | None = None
    time: str | None = None
    time_format: str | None = None
    timezone: Timezone | None = None
    horizon: Days | None = None
    active: Days | None = None
    columns: Texts = ()
    id: str | None = None
    weight: str | None = None
    treatment: str | None = None
    control: str | None = None
    as_of: str | None = None
    people_as_of: str | None = None
    exact_ids: Texts = ()
    carry: Texts = ()
    reasons: Annotated[int, Field(ge=0, le=10)] = 3
    format: Literal["csv", "xlsx"] = "csv"
    contact_cost: _Money | None = None
    response_value: _Money | None = None
    save_rate: Annotated[FiniteFloat, Field(gt=0, le=1)] | None = None
    budget: _Money | None = None
    categorical: Texts = ()
    numeric: Texts = ()
    keep: Texts = ()
    exclude: Texts = ()
    split: SplitKeys = SplitKeys()
    downsample: Annotated[FiniteFloat, Field(ge=0, le=10**6)] = 0
    selection: SelectionKeys = SelectionKeys()
    models: Annotated[tuple[Model, ...], Distinct] = ()
    tolerance: Annotated[FiniteFloat, Field(ge=0, le=0.5)] = 0.002
    resamples: _Count = 20
    seed: _Count = 0
    engine: Literal["local", "spark"] = "local"
    master: str | None = None


class TargetKeys(SharedKeys):
    """An entry of `targets`.

    Attributes:
        label: The column with the outcome: 0/1, true/false, yes/no or an amount. Rows where it is empty are left out.
            It is required with `table`.
        event: With `events`, what counts as the outcome within the horizon: `none` for no event, `any`, or the values
            that an event must have, such as `{category: premium}`.
        sum: With `events`, a column to add up over the horizon, which makes the target an amount. With `event`, only
            those events count.
        positive: The label's values that count as positive.
        at_least: The least label that counts as positive. With `events`, it is the least `sum`, or else the least
            number of events.
        kind: Whether the outcome is binary or an amount. By default it is inferred from the label.
        goal: Whether a contact should raise or lower the outcome. By default, a name such as churn or cancel means
            `lower`.
    """

    label: str = ""
    event: Annotated[EventKeys, BeforeValidator(_read_event)] | None = None
    sum: str | None = None
    positive: Texts = ()
    at_least: FiniteFloat | None = None
    kind: Literal["binary", "amount"] | None = None
    goal: Literal["raise", "lower"] | None = None


class PipelineKeys(SharedKeys):
    """The top-level keys.

    Attributes:
        targets: The outcomes to model, by name. At least one is required.
        include: Pipeline files to start from, in order. Mappings are merged and `exclude` lists add up. Anything else,
            `split` too, is replaced.
    """

    targets: dict[str, TargetKeys] = {}
    include: Texts = ()
