"""What a campaign's table says of each row besides its features: its label, weight, person, group and time."""

import contextlib
import re
from collections import defaultdict
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from jaxtyping import Bool, Float, Int

from hetero_mmoe.campaign.as_of import named, read_times, read_without_totals, snapshot_column
from hetero_mmoe.campaign.labels import LabelReader, describe_amounts
from hetero_mmoe.campaign.pipeline import Campaign
from hetero_mmoe.campaign.shares import mark_positives
from hetero_mmoe.campaign.snapshots import FEWEST_PEOPLE
from hetero_mmoe.clusters import NO_KEY, Keys
from hetero_mmoe.cores import read_ahead
from hetero_mmoe.data import ids
from hetero_mmoe.data.clock import Period
from hetero_mmoe.errors import InputError
from hetero_mmoe.selection.inputs import positions
from hetero_mmoe.tables import person_names, times, totals
from hetero_mmoe.tables.chunk import Chunk
from hetero_mmoe.tables.column_names import name_in_words
from hetero_mmoe.tables.reader import Reader

_AMOUNT_OR_DATE = r"^[-+]?\d*[.,]\d+(e[-+]?\d+)?$|^\d{1,4}[-/.]\d\d?[-/.]\d{1,4}([ T]|$)"
_MOST_EXCLUDED_KEYS = 16
_HEAVIEST = 1e100
_SAMPLE_WEIGHT = r"(sample|sampling|survey|design|row|instance) ?(weights?|wgt|wt)|pweight|fnlwgt"


@dataclass(frozen=True)
class Records:
    labels: Float[np.ndarray, " rows"]  # NaN for a row that is left out
    is_amount: bool
    is_positive: Bool[np.ndarray, " rows"]  # the label is 1, or the amount is high
    weights: Float[np.ndarray, " rows"]  # with a mean of 1 over the labelled rows
    weight_column: str | None
    ids: Keys  # of the pipeline's `id`
    groups: Keys
    key_like: dict[str, Keys]  # the other columns with a person's name, and the excluded ones that may be ids
    time: Int[np.ndarray, " rows"]  # of the split
    as_of: Float[np.ndarray, " rows"]  # in days since 1970, or 0 where the dates must show it
    as_of_column: str | None
    date_orders: frozenset[str]
    file_ends: list[int]
    notices: list[str]

    @property
    def is_labelled(self) -> Bool[np.ndarray, " rows"]:
        return ~np.isnan(self.labels)


def read_records(campaign: Campaign) -> Records:
    split = campaign.split
    reader = Reader(campaign.source)
    as_of = _find_as_of(campaign, reader)
    key_like = _find_key_like_names(campaign, reader)
    weight = campaign.weight or _find_weight(campaign, reader)
    declared = (campaign.label, weight, split.time, split.group, campaign.id, as_of)
    required = [name for name in declared if isinstance(name, str)]
    wanted = totals.with_first_columns(reader.columns, [*required, *key_like])

    found: dict[str, list[np.ndarray]] = defaultdict(list)
    keys_by_name: dict[str, list[Keys]] = defaultdict(list)
    file_ends = []
    label_reader = LabelReader(campaign)
    period = Period()
    for number in range(len(reader.parts)):
        for chunk in read_ahead(reader.read(wanted, only=number)):
            is_total = totals.find_totals_in_cells(chunk)
            chunk = totals.blank_rows(chunk, is_total)
            labels = label_reader.read(chunk)
            weights = read_weights(chunk, weight, ~np.isnan(labels))
            labels = np.where(weights == 0, np.nan, labels)
            for key, values in _read_keys(chunk, campaign, as_of, ~np.isnan(labels), period).items():
                found[key].append(values)
            found["labels"].append(labels)
            found["weights"].append(weights)
            found["is_total"].append(is_total)
            for name in key_like:
                keys_by_name[name].append(_try_keys(chunk, name))
        file_ends.append(sum(map(len, found["labels"])))
    if not file_ends[-1]:
        raise InputError(f"{campaign.table} has no rows.")

    columns = {key: np.concatenate(parts) for key, parts in found.items()}
    is_total = columns.pop("is_total")
    is_labelled = ~np.isnan(columns["labels"])
    is_amount = label_reader.settle_is_amount(columns["labels"])
    is_weightless = columns["weights"] == 0
    if is_weightless.any() and not is_labelled.any():
        raise InputError(f"{campaign.name}: every {campaign.weight!r} in {campaign.table} is 0. Check `weight`.")
    if not is_labelled.any():
        raise InputError(f"{campaign.name}: no row of {campaign.table} has a {campaign.label!r}. Check `label`.")
    columns["weights"] /= columns["weights"][is_labelled].mean()
    notices = []
    if is_amount and not campaign.events:
        notices.append(describe_amounts(campaign.label, columns["labels"][is_labelled]))
    if weight and not campaign.weight:
        notices.append(
            f"{weight!r} is taken as the weight of each row. If it is an ordinary column, name it under `keep`, or "
            "to ignore it under `exclude`."
        )
    if is_total.any():
        notices.append(totals.describe_totals(is_total.sum(), int(is_total.argmax())))
    unlabelled = (~is_labelled & ~is_total & ~is_weightless).sum()
    if unlabelled:
        notices.append(f"Rows with no {campaign.label!r} are left out: {unlabelled:,}.")
    if is_amount and unlabelled and not (columns["labels"] == 0).any():
        notices.append(f"Warning: no {campaign.label!r} is 0. If an empty cell means that, write 0 in it.")
    if is_weightless.any():
        notices.append(f"Rows whose {campaign.weight!r} is 0 are left out: {is_weightless.sum():,}.")
    if as_of == split.time and not campaign.as_of and columns["time"][is_labelled].min() < times.EARLIEST:
        as_of = None  # such times only give an order
        columns["as_of"] = np.zeros(len(is_labelled))
    return Records(
        **columns,
        is_amount=is_amount,
        weight_column=weight,
        is_positive=mark_positives(columns["labels"]),
        key_like={name: np.concatenate(parts) for name, parts in keys_by_name.items()},
        as_of_column=as_of if isinstance(as_of, str) else None,
        date_orders=chunk.survey.date_orders,
        file_ends=file_ends,
        notices=notices,
    )


def person_keys(chunk: Chunk, name: str) -> Keys:
    return ids.fingerprint(read_person_ids(chunk, name))


def read_person_ids(chunk: Chunk, name: str) -> pa.Array:
    """Returns the ids in one spelling. Letter case counts in an id, but not in an e-mail address.

    A spreadsheet's row of totals is nobody.
    """
    written = chunk.ids(name, is_user=True)
    written = pc.if_else(pc.match_substring_regex(written, r"(?i)^(grand |sub)?totals?:?$"), None, written)
    return pc.if_else(pc.match_substring(written, "@"), pc.utf8_lower(written), written)


def names_a_person(name: str) -> bool:
    """A campaign's rows are people, so a bare `id` names one too."""
    return person_names.names_a_person(name) or name_in_words(name) in ("id", "uuid")


def _try_keys(chunk: Chunk, name: str) -> Keys:
    """The pipeline does not give this column as an id, so cells that are no ids are no mistake."""
    with contextlib.suppress(InputError):
        return person_keys(chunk, name) if names_a_person(name) else _read_unnamed_keys(chunk, name)
    return np.full(len(chunk), NO_KEY, np.uint64)


def _read_unnamed_keys(chunk: Chunk, name: str) -> Keys:
    """Amounts and dates are no keys. Whole numbers keep their order, which shows if they are quantities too."""
    written = chunk.ids(name, is_user=True)
    written = pc.if_else(pc.match_substring_regex(written, _AMOUNT_OR_DATE), None, written)
    digits = pc.if_else(pc.match_substring_regex(written, r"^[0-9]{1,18}$"), written, None)
    numbers = pc.add(digits.cast(pa.int64()), 1).fill_null(0).to_numpy().astype(np.uint64)
    return np.where(numbers > 0, numbers, ids.fingerprint(written))


def _find_as_of(campaign: Campaign, reader: Reader) -> str | float | None:
    """Returns the column with each row's as-of time, or the time of all."""
    if campaign.as_of:
        return named(campaign.as_of, reader)
    return campaign.split.time or snapshot_column(reader)


def _find_weight(campaign: Campaign, reader: Reader) -> str | None:
    """Returns a full column of numbers above 0 whose name says that it has each row's weight in a sample."""
    settings = campaign.selection
    taken = positions(reader.columns, reader.present(campaign.other_labels), "A target")
    for key in ("keep", "exclude", "categorical", "numeric"):
        taken += positions(reader.columns, getattr(settings, key), f"`{key}`")
    names = [x for at, x in enumerate(reader.columns) if at not in taken and names_a_sample_weight(x)]
    if len(names) != 1:
        return None
    columns = (chunk.inferred(names[0], False) for chunk in read_without_totals(reader, names[0]))
    is_weight = all(x.kind == "numbers" and not any(x.units) and (x.values > 0).all() for x in columns)
    return names[0] if is_weight else None


def names_a_sample_weight(name: str) -> bool:
    return bool(re.fullmatch(_SAMPLE_WEIGHT, name_in_words(name)))


def _find_key_like_names(campaign: Campaign, reader: Reader) -> list[str]:
    """Of the excluded columns with other names, takes those with the most keys in their first rows."""
    split = campaign.split
    declared = reader.present(filter(None, [campaign.id, split.group, split.time, *campaign.other_labels]))
    taken = positions(reader.columns, [*declared, *campaign.selection.keep], "`keep`")
    free = {at: name for at, name in enumerate(reader.columns) if at not in taken}
    people = [name for name in free.values() if names_a_person(name)]
    excluded = [free[at] for at in positions(reader.columns, campaign.selection.exclude, "`exclude`") if at in free]
    counts = _count_first_keys(reader, [name for name in excluded if name not in people])
    most_keys = sorted(counts, key=lambda name: -counts[name])[:_MOST_EXCLUDED_KEYS]
    return [*people, *(name for name in most_keys if counts[name] >= FEWEST_PEOPLE)]


def _count_first_keys(reader: Reader, names: list[str]) -> dict[str, int]:
    for chunk in reader.read(names) if names else ():
        return {name: len(np.unique(_try_keys(chunk, name))) for name in names}
    return {}


def read_weights(chunk: Chunk, name: str | None, is_labelled: Bool[np.ndarray, " rows"]) -> Float[np.ndarray, " rows"]:
    """A row with no label needs no weight."""
    weights = np.ones(len(chunk))
    if name and is_labelled.any():
        labelled = chunk.where(is_labelled)
        found = labelled.numbers(name)
        is_bad = ~((found >= 0) & (found < _HEAVIEST))
        if is_bad.any():
            problem = "is no weight. Every labelled row needs a finite number that is not negative."
            raise labelled.refuse(name, int(is_bad.argmax()), problem)
        weights[is_labelled] = found
    return weights


def _read_keys(
    chunk: Chunk, campaign: Campaign, as_of: str | float | None, is_labelled: Bool[np.ndarray, " rows"], period: Period
) -> dict[str, np.ndarray]:
    """Returns the ids, groups and times. A row with no label needs none."""
    split = campaign.split
    no_keys = np.full(len(chunk), NO_KEY, np.uint64)
    groups = no_keys
    if split.group:
        groups = person_keys(chunk, split.group)
        lacks_group = (groups == NO_KEY) & is_labelled
        if lacks_group.any():
            raise chunk.refuse(split.group, int(lacks_group.argmax()), "is no group. Every labelled row needs one.")
    time = np.zeros(len(chunk), np.int64)
    if split.time:
        found = read_times(chunk, split.time, is_labelled, split.time_format)
        period.add(chunk, split.time, found._replace(span=found.span * is_labelled))
        time = found.earliest
    if not isinstance(as_of, str):
        days = np.full(len(chunk), as_of or 0.0)
    elif as_of == split.time:
        days = time / times.DAY
    else:
        days = read_times(chunk, as_of, is_labelled).earliest / times.DAY
    people = person_keys(chunk, campaign.id) if campaign.id else no_keys
    return {"ids": people, "groups": groups, "time": time, "as_of": days}
