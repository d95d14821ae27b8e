"""Columns of digits that only the whole table can settle: dates as numbers, and zero-padded amounts or codes."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from hetero_mmoe.errors import InputError
from hetero_mmoe.selection.blocks import TARGET, Block, Blocks, Counts, is_present
from hetero_mmoe.selection.levels import MOST_LEVELS
from hetero_mmoe.selection.survey import Extent
from hetero_mmoe.tables import column_names, date_numbers
from hetero_mmoe.tables.notation import Notation

_BINS, _CHANCE = 8, 1e-3
_AS_CATEGORIES = "If they are codes, name it under `categorical`."
_AS_NUMBERS = "If they are quantities, name it under `numeric`."


class DigitColumns(NamedTuple):
    date_formats: dict[int, str]
    codes: set[int]  # to be read again, as categories
    notices: list[str]


def settle_digit_columns(blocks: Blocks, extent: Extent, names: Sequence[Any], notation: Notation) -> DigitColumns:
    reading = extent.reading
    numbers = reading.quantities - reading.mixed - {TARGET} - {column for column, unit in reading.units if unit}
    undeclared = {i: str(names[i]) for i in sorted(numbers) if not notation.is_numeric(str(names[i]))}
    dates = _find_dates(blocks, undeclared, notation.dates)
    notices = []
    for column, (date_format, slips) in dates.items():
        notices.append(f"{names[column]!r} is read as dates, written as {date_format}. {_AS_NUMBERS}")
        if slips:
            notices.append(f"Cells of {names[column]!r} that are no such date are read as gaps: {slips:,}.")

    codes = set()
    for column in sorted(reading.padded - dates.keys()):
        if column in reading.categories and column_names.names_a_code(str(names[column])):
            are_codes, reason = True, "its name is that of a code"
        elif column in undeclared:
            are_codes, reason = _judge_padded(blocks, column, undeclared[column])
        else:
            continue
        if are_codes:
            codes.add(column)
        kind, advice = ("categories", _AS_NUMBERS) if are_codes else ("numbers", _AS_CATEGORIES)
        notices.append(f"{names[column]!r} has leading zeros, and is read as {kind}, since {reason}. {advice}")
    return DigitColumns({column: found[0] for column, found in dates.items()}, codes, notices)


def convert_dates(date_formats: Mapping[int, str], block: Block) -> Block:
    values = block.values.astype(float)
    for column, date_format in date_formats.items():
        values[column] = date_numbers.to_seconds(values[column], date_format)
    dates = frozenset(date_formats)
    reading = block.reading
    reading = reading._replace(times=reading.times | dates, quantities=reading.quantities - dates)
    return block._replace(values=values, reading=reading)


def _find_dates(blocks: Blocks, names: Mapping[int, str], order: str | None) -> dict[int, tuple[str, int]]:
    """Returns the format of each column of dates, and how many of its cells do not fit that."""
    named = {i: x for i, x in names.items() if column_names.names_a_date(x) or column_names.hints_at_a_date(x)}
    if not named:
        return {}
    found: dict[int, Any] = blocks.by_column(list(named), functools.partial(_summarise_dates, named, order))
    for column in named:
        if isinstance(found[column], str):
            raise InputError(found[column])
    return {column: found[column] for column in named if found[column]}


def _summarise_dates(
    names: Mapping[int, str], order: str | None, column: int, found: Counts
) -> tuple[str, int] | str | None:
    """Returns a refusal as text, for the driver to raise."""
    values, counts = found
    try:
        date_format = date_numbers.find_format(names[column], values, order)
    except InputError as error:
        return str(error)
    if not date_format:
        return None
    is_slip = np.isnan(date_numbers.to_seconds(values, date_format)) & date_numbers.is_filled(values)
    return date_format, int(counts[is_slip].sum())


def _judge_padded(blocks: Blocks, column: int, name: str) -> tuple[bool, str]:
    """Returns whether a padded column holds codes, and why. Categories that are seldom met twice would be lost."""
    if column_names.names_a_quantity(name):
        return False, "its name is that of a quantity"
    repeating = blocks.by_column([column], _counts_if_repeating)[column]
    if repeating is None:
        return False, "its values seldom repeat"
    values, counts = repeating
    if len(values) <= MOST_LEVELS:
        return True, "it has few values"
    if _order_predicts(counts, blocks.reduce(functools.partial(_sum_target_by_value, column, values))):
        return False, "the order of its values predicts the target"
    return True, "its values repeat, and their order does not predict the target"


def _counts_if_repeating(_: int, found: Counts) -> Counts | None:
    values, counts = found
    return found if len(values) <= counts.sum() / 2 else None


def _sum_target_by_value(column: int, values: np.ndarray, block: Block) -> Float[np.ndarray, " distinct"]:
    cells = block.values[column]
    known = is_present(cells)
    return np.bincount(np.searchsorted(values, cells[known]), block.target[known], len(values))


def _order_predicts(counts: np.ndarray, sums: Float[np.ndarray, " distinct"]) -> bool:
    """A nested ANOVA: whether ranges of values differ in the target more than the values within one range do."""
    from scipy.special import fdtrc  # slow to import, and seldom needed

    ranges = np.arange(len(counts)) * _BINS // len(counts)
    range_means = (np.bincount(ranges, sums) / np.bincount(ranges, counts))[ranges]
    between = counts @ (range_means - sums.sum() / counts.sum()) ** 2 / (_BINS - 1)
    within = counts @ (sums / counts - range_means) ** 2 / (len(counts) - _BINS)
    if not within:
        return bool(between)
    return bool(fdtrc(_BINS - 1, len(counts) - _BINS, between / within) < _CHANCE)
