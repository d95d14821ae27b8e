"""A table of people to score, as a model's values. Its columns must be of the kinds that they were in training."""

import contextlib
import dataclasses
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from jaxtyping import Bool, UInt64

from hetero_mmoe.campaign import as_of
from hetero_mmoe.campaign.categories import match_categories
from hetero_mmoe.campaign.features import ColumnValues, Feature, Values
from hetero_mmoe.campaign.layouts import Layouts, open_table
from hetero_mmoe.campaign.models import Scorer
from hetero_mmoe.campaign.records import person_keys
from hetero_mmoe.cores import read_ahead
from hetero_mmoe.errors import InputError
from hetero_mmoe.selection.blocks import is_present
from hetero_mmoe.selection.cells import as_category, as_floats
from hetero_mmoe.tables import amounts, cells, date_numbers, digits, times, totals
from hetero_mmoe.tables.chunk import Chunk
from hetero_mmoe.tables.inferred import Inferred, Strays
from hetero_mmoe.tables.notation import Notation
from hetero_mmoe.tables.reader import Reader


class People(NamedTuple):
    values: ColumnValues
    keys: UInt64[np.ndarray, " rows"]  # the same for one person's rows, and `ids.MISSING` for a blank id
    written: pa.Table  # the id, the carried columns and the categories, as text
    as_of: Values  # in days since 1970
    notes: list[str]  # on that time, and on categories that were respelled
    strays: Counter[str]  # cells among numbers or dates that were read as gaps
    is_total: Bool[np.ndarray, " rows"]


def open_people(path: str, notation: Notation, required: Sequence[str], layouts: Layouts) -> Reader:
    reader = open_table(path, notation, required, layouts)
    for name in required:
        if not reader.present([name]):
            raise reader.lacks(name)
    return reader


def read_people(
    model: Scorer, path: str, notation: Notation, carry: Sequence[str], given_as_of: str | None, layouts: Layouts = ()
) -> People:
    """Where a table's dates do not show whether the day or the month is first, it is as in training."""
    try:
        return _read_people(model, path, notation, carry, given_as_of, layouts)
    except InputError:
        if model.date_order and not notation.dates:
            with contextlib.suppress(InputError):  # then the order was not the trouble
                return _read_people(
                    model, path, dataclasses.replace(notation, dates=model.date_order), carry, given_as_of, layouts
                )
        raise


def _read_people(
    model: Scorer, path: str, notation: Notation, carry: Sequence[str], given_as_of: str | None, layouts: Layouts
) -> People:
    names, ids = [feature.name for feature in model.features], [model.id] if model.id else []
    shown = list(dict.fromkeys([*ids, *carry, *(x.name for x in model.features if x.is_category)]))
    reader = open_people(path, notation, required := list(dict.fromkeys([*names, *shown])), layouts)
    are_dates = np.array([feature.kind == "dates" for feature in model.features])
    trained = model.as_of if are_dates.any() else None
    given = as_of.named(given_as_of, reader) if given_as_of else None
    column_of_training = model.as_of.column if model.as_of else None
    if given is None:
        has_it = column_of_training and reader.present([column_of_training])
        given = column_of_training if has_it else as_of.snapshot_column(reader)
    dated = [given] if isinstance(given, str) else []
    anchors = reader.present(anchor.column for anchor in trained.anchors) if trained and given is None else []

    date_formats = model.as_of.date_formats if model.as_of else {}
    parts, strays, units = [], Counter[str](), {name: set[str]() for name in names}
    numbers = [feature.name for feature in model.features if not feature.is_category]
    categories = {feature.name: set[str]() for feature in model.features if feature.is_category}
    wanted = totals.with_first_columns(reader.columns, required + dated + anchors)
    for chunk in read_ahead(reader.read(wanted, numbers=numbers + anchors)):
        is_total = totals.find_totals_in_cells(chunk)
        chunk = totals.blank_rows(chunk, is_total)
        columns = [read_column(chunk, feature, date_formats.get(feature.name)) for feature in model.features]
        for name, column in zip(names, columns, strict=True):
            strays[name] += column.strays.cells
            units[name].update(column.units)
        for feature in model.features:
            if feature.is_category:
                categories[feature.name].update(_category_texts(chunk, feature).unique().drop_null().to_pylist())
        time_format = model.as_of.time_format if model.as_of and given == column_of_training else None
        times_of = [as_of.read_times(chunk, name, ~is_total, time_format).earliest / times.DAY for name in dated]
        for name in anchors:
            anchor = _dates(chunk, name, date_formats.get(name))
            times_of.append(anchor.values / as_of.DAY if anchor.kind == "times" else np.full(len(chunk), np.nan))
        keys = person_keys(chunk, model.id) if model.id else np.zeros(len(chunk), np.uint64)
        written = pa.table({name: chunk.as_written(name) for name in shown})
        parts.append((np.stack([column.values for column in columns] + times_of, dtype=float), keys, written, is_total))
    if not parts:
        raise InputError(f"{path} has no rows to score.")
    (values, days), keys = (
        np.split(np.hstack([part[0] for part in parts]), [len(names)]),
        np.hstack([x[1] for x in parts]),
    )
    notes = []
    for feature, column_values in zip(model.features, values, strict=True):
        column_values *= _scale(feature, column_values, units[feature.name], path)
        if feature.is_category and not notation.has_exact_ids(feature.name):
            column_values[:], notices = match_categories(feature, column_values, categories[feature.name], path)
            notes += notices

    if dated:
        if trained and as_of.are_no_times(days[0]) and not as_of.are_no_times(np.array([trained.time])):
            raise as_of.refuse_column(dated[0], path)
        time, words = days[0], f"each row's {given!r}"
    else:
        day, how = given or 0, "as was asked"
        if trained and given is None:
            day, how = trained.of_new_table(dict(zip(anchors, days, strict=True)))
            trained.check_not_earlier(day, path)
        time, words = np.full(len(keys), float(day)), f"{as_of.day_in_words(float(day))}, {how}"
    values[are_dates] = time[None] - values[are_dates] / as_of.DAY
    is_total = np.hstack([part[3] for part in parts])
    keys = keys if model.id else np.where(is_total, 0, np.arange(1, len(keys) + 1)).astype(np.uint64)
    if trained:
        notes.append(f"Their dates count back from {words}.")
    return People(values, keys, pa.concat_tables(part[2] for part in parts), time, notes, strays, is_total)


def warn_of_dates_read_as_numbers(model: Scorer) -> Iterator[str]:
    """Earlier releases took dates of digits for quantities. Such a model does not see that time has passed."""
    for feature in model.features:
        if feature.kind == "numbers" and not feature.unit and _were_dates(feature):
            yield (
                f"Warning: this model took the dates in {feature.name!r} for quantities, so its scores are wrong for "
                "any later day. Fit it again: run its pipeline with a new --workdir."
            )


def _were_dates(feature: Feature) -> bool:
    try:
        if digits.find_compact_format(pa.array(feature.knots)):
            return True
        return bool(date_numbers.find_format(feature.name, np.array(feature.knots), None))
    except InputError:  # they may be, and a new fit will ask
        return True


def read_column(chunk: Chunk, feature: Feature, date_format: str | None = None) -> Inferred:
    name, wants_dates = feature.name, feature.kind in ("dates", "times")
    if feature.is_category:
        return Inferred(as_category(_category_texts(chunk, feature)), "categories")
    column = as_floats(chunk, name, False)
    if column.kind in ("empty", "blank"):
        return column
    if column.is_digits and not wants_dates:  # they were numbers in training
        column = chunk.tolerantly(name, False)
    elif wants_dates:
        column = _dates(chunk, name, date_format)
    elif column.kind in ("categories", "doubtful"):
        column = _flags(chunk, name) if feature.is_flag else chunk.tolerantly(name, False)
    known = is_present(column.values)
    words = tuple((word, count) for word, count in column.strays.words if word.lower() != feature.gap_word.lower())
    if (column.kind == "times") != wants_dates and known.any():
        row = int(known.argmax())
    elif Strays(words=words).are_too_many(len(chunk), allowed=int(known.any())):
        row = pc.index(chunk.texts(name), words[0][0]).as_py()
    else:
        return column
    wanted = "a date such as 2024-03-10" if wants_dates else "a number"
    raise chunk.refuse(name, row, f"is not {wanted}, as the column's cells were in training. Mend it.")


def _category_texts(chunk: Chunk, feature: Feature) -> pa.Array:
    written = chunk.ids(feature.name)
    return written if feature.kind == "ids" else cells.folded_categories(written)


def _flags(chunk: Chunk, name: str) -> Inferred:
    """Returns a column that had 1 and 0 in training. They may come back as yes and no."""
    classes = cells.folded_categories(chunk.classes(name))
    is_flag = pc.is_in(classes, pa.array(["0", "1"], classes.type))
    rest = dataclasses.replace(chunk, cells={name: pc.if_else(is_flag, None, chunk.texts(name))}).tolerantly(
        name, False
    )
    return rest._replace(values=np.fmax(rest.values, cells.as_number(pc.if_else(is_flag, classes, None))))


def _dates(chunk: Chunk, name: str, usual_format: str | None) -> Inferred:
    """Returns a column that was dates in training. Numbers that are no dates in any one format stay numbers."""
    column = chunk.inferred(name, False)
    if column.kind == "times":
        return column
    if column.kind != "numbers":
        return chunk.tolerantly(name, True)
    date_format = date_numbers.find_format_of_known_dates(column.values, usual_format, chunk.notation.dates)
    if not date_format:
        return column
    return column._replace(values=date_numbers.to_seconds(column.values, date_format), kind="times")


def _scale(feature: Feature, values: Values, units: set[str], path: str) -> float:
    """Returns the factor that brings a column to its unit in training. A bare 36 may be 36%, or 36% a bare 36."""
    own, before = amounts.distinct_units(units), [feature.unit] * bool(feature.unit)
    if len(both := amounts.distinct_units([*before, *units - {""}])) > 1 or len(own) > 1:
        was = f", and was in {feature.unit} in training" * bool(before)
        raise InputError(f"{feature.name!r} in {path} is in {' and '.join(own)}{was}. Write it in one unit, the same.")
    sizes = [np.abs(x[is_present(x) & (x != 0)]) for x in (values, np.array(feature.knots))]
    if both != ["%"] or own == before or not all(map(len, sizes)):
        return 1
    other = 100 if own else 0.01
    return min((1, other), key=lambda factor: abs(np.log(factor * np.median(sizes[0]) / np.median(sizes[1]))))
