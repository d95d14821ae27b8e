"""Scores a table of people with a saved model, into a list with each person once and the likeliest first."""

import dataclasses
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from jaxtyping import Int64

from hetero_mmoe.activity import doing
from hetero_mmoe.campaign import list_file
from hetero_mmoe.campaign.categories import count_unseen
from hetero_mmoe.campaign.drift import Drift, drift
from hetero_mmoe.campaign.features import ColumnValues, Values
from hetero_mmoe.campaign.models import Model
from hetero_mmoe.campaign.people import People, read_people, warn_of_dates_read_as_numbers
from hetero_mmoe.campaign.pipeline import Listing
from hetero_mmoe.campaign.plan import expected, plan
from hetero_mmoe.campaign.reasons import reasons
from hetero_mmoe.data.ids import MISSING
from hetero_mmoe.errors import InputError
from hetero_mmoe.tables.notation import Notation
from hetero_mmoe.tables.totals import describe_totals


class Scoring(NamedTuple):
    people: str
    notation: Notation
    as_of: str | None
    listing: Listing
    output: Path


class Scored(NamedTuple):
    notes: list[str]
    plan: str | None
    drifts: list[Drift]

    def lines(self) -> Iterator[str]:
        yield from filter(None, [*self.notes, self.plan])
        yield "Drift from the training rows, as the share of a column's cells that have moved:"
        for own in self.drifts:
            yield f"  {own.moved:4.0%}  {'; '.join([repr(own.column), *own.remarks])}"


@doing("Scoring the people")
def score(model: Model, results: dict[str, Any], target: str, scoring: Scoring, say: Callable[[str], object]) -> Scored:
    """Without an id column, people are named by their row, from 1."""
    listing = dataclasses.replace(scoring.listing, reasons=scoring.listing.reasons * model.gives_reasons)
    people = read_people(model, scoring.people, scoring.notation, listing.carry, scoring.as_of)
    scores = model.probabilities(people.values)
    if not len(order := _ranked(people, scores)):
        raise InputError(f"No row of {scoring.people} has a {model.id!r}.")
    values, places = people.values[:, order], np.arange(len(order))
    written = people.written.take(order) if people.written.num_columns else people.written
    columns = [written[model.id] if model.id else order + 1, places + 1, places * 10 // len(order) + 1, scores[order]]
    columns += [pc.utf8_trim_whitespace(written[name]) for name in listing.carry]
    columns += reasons(model, values, written, listing.reasons) if listing.reasons else []
    list_file.write(scoring.output, pa.table(columns, names=list_file.columns(target, model.id, listing)), say)

    notes = [
        f"{target}: wrote {len(order):,} people to {scoring.output}, the likeliest first.",
        "Expect {:,.0f} of them to respond (95%: {:,.0f} to {:,.0f}).".format(
            *expected(scores[order], results["lift"])
        ),
        *_left_off(people, scores, order, str(model.id)),
        *people.notes,
        *_count_unseen(model, values),
    ]
    if results["format_version"] < 4:
        notes += warn_of_dates_read_as_numbers(model)
    drifts = [drift(x, own, people.strays[x.name]) for x, own in zip(model.features, values, strict=True)]
    notes += [
        f"Warning: {own.column!r} in {scoring.people} is unlike the training rows. Check it, or fit on newer data."
        for own in drifts
        if own.is_alarming
    ]
    return Scored(notes, plan(scores[order], results, listing), drifts)


def _count_unseen(model: Model, values: ColumnValues) -> Iterator[str]:
    columns = zip(model.features, values, strict=True)
    unseen = {feature.name: count_unseen(feature, cells) for feature, cells in columns if feature.is_category}
    counts = [f"{name} {count:,}" for name, count in unseen.items() if count]
    if counts:
        yield f"People with a category that training never met: {', '.join(counts)}."


def _ranked(people: People, scores: Values) -> Int64[np.ndarray, " people"]:
    """Returns each person's row, the likeliest first. Of several, the latest counts, and then the likeliest."""
    rows = np.lexsort((-scores, -people.as_of))
    rows = np.sort(rows[np.unique(people.keys[rows], return_index=True)[1]])
    rows = rows[people.keys[rows] != MISSING]
    return rows[np.argsort(-scores[rows], kind="stable")]


def _left_off(people: People, scores: Values, order: Int64[np.ndarray, " people"], id_column: str) -> Iterator[str]:
    total_rows = np.flatnonzero(people.is_total)
    if len(total_rows):
        yield describe_totals(len(total_rows), total_rows[0])
    if len(blank := np.flatnonzero((people.keys == MISSING) & ~people.is_total)):
        yield f"Rows with no {id_column!r} are left off: {len(blank):,}, the first of them row {blank[0] + 1:,}."
    if repeats := len(scores) - len(total_rows) - len(blank) - len(order):
        rule = "the latest counts, and then the likeliest" if np.ptp(people.as_of) else "the likeliest counts"
        yield f"Rows with a repeated {id_column!r} are left off: {repeats:,}. Where a person's rows differ, {rule}."
