"""Scores a table of people with a saved model, into a list with the likeliest first."""

from pathlib import Path

import numpy as np
import pyarrow as pa

from hetero_mmoe import outputs
from hetero_mmoe.campaign.features import read_column
from hetero_mmoe.campaign.models import Model
from hetero_mmoe.errors import InputError
from hetero_mmoe.table_writer import table_writer, without_formula
from hetero_mmoe.tables.notation import Notation
from hetero_mmoe.tables.reader import Reader, Source

_MOST_SHIFT = 0.25  # the share of a column's cells that may have moved to other levels, beyond chance


def check_output(output: Path, target: str, id_column: str | None, people: str) -> None:
    outputs.check_not_input(output, people)
    outputs.check_table(output, columns := _columns(target, id_column), numbers=columns[1:])


def _columns(target: str, id_column: str | None) -> list[str]:
    return [without_formula(id_column or "row"), "rank", "decile", f"p_{target}"]


def score(model: Model, target: str, people: str, notation: Notation, output: Path) -> list[str]:
    """Returns what to tell the user. Without an id column, people are named by their row, from 1."""
    wanted = (*(feature.name for feature in model.features), *filter(None, [model.id]))
    ids, parts, tallies = [], [], [np.zeros(feature.levels.size) for feature in model.features]
    numbers = [feature.name for feature in model.features if not feature.is_category]
    for chunk in Reader(Source(people, (), notation, wanted)).read(wanted, numbers=numbers):
        values = np.stack([read_column(chunk, feature) for feature in model.features])
        parts.append(model.probabilities(values))
        for tally, feature, column in zip(tallies, model.features, values, strict=True):
            tally += np.bincount(feature.levels.codes(column), minlength=len(tally))
        if model.id:
            ids.append(
                pa.array([x and without_formula(x) for x in chunk.as_written(model.id).to_pylist()], pa.string())
            )
    if not parts:
        raise InputError(f"{people} has no rows to score.")
    scores = np.concatenate(parts)
    order, places = np.argsort(-scores, kind="stable"), np.arange(len(scores))
    who = pa.concat_arrays(ids).take(order) if model.id else order + 1
    batch = pa.record_batch(
        [who, places + 1, places * 10 // len(scores) + 1, scores[order]],
        names=_columns(target, model.id),
    )
    with table_writer(output, batch.schema) as write:
        write(batch)
    said = [f"{target}: wrote {len(scores):,} people to {output}, the likeliest first."]
    for tally, feature in zip(tallies, model.features, strict=True):
        shift = np.abs(tally / len(scores) - feature.shares).sum() / 2
        if shift > _MOST_SHIFT + np.sqrt(len(feature.seen) / len(scores)) / 2:
            said.append(
                f"Warning: {feature.name!r} in {people} is unlike the training rows: {shift:.0%} of its cells have "
                "moved to other values or gaps. Check the column, or fit again on newer data."
            )
        elif feature.is_category and tally[-2] and not tally[:-2].any() and not feature.shares[-2]:
            said.append(f"Warning: {feature.name!r} in {people} has only values that training never saw. Check them.")
    return said
