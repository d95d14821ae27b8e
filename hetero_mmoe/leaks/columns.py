"""Whether a column gives away the label. A strong honest one shades from one class to the other; a leak jumps."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from hetero_mmoe.cores import map_on_cores
from hetero_mmoe.distinct import find_distinct

Flags = Bool[np.ndarray, " rows"]
Values = Float[np.ndarray, " rows"]
Levels = Int[np.ndarray, " rows"]

_FEWEST_ROWS = 20
_SURE_RATIO = 50  # how many times likelier a group's rows are in one class than in the other
_DOUBTFUL_RATIO = 20
_MOST_CODES = 20
_PURE = 0.995
_TELLING = ((0.5, 0.9), (0.25, 0.95), (0.1, _PURE))  # a group's share of the class, and the class's share of the group
_TELLING_GAPS = ((0.75, 0.8), *_TELLING)
_PERFECT_AUC = 0.99
_PERFECT_CORRELATION = 0.995
_EXPLAINING_AUC = 0.97
_CHANCE = 1e-9


class Column(NamedTuple):
    values: Values  # NaN where it is empty. A category's values are codes
    is_category: bool


class Leak(NamedTuple):
    how: str
    is_sure: bool  # or else only suspect


class _Group(NamedTuple):
    words: str
    rows: Flags
    is_of_gaps: bool = False


class _Tally(NamedTuple):
    """A column's distinct values, in ascending order and with the gaps last."""

    known: Flags
    levels: Levels
    counts: Int[np.ndarray, " levels"]

    @property
    def ranks(self) -> Values:
        return (self.counts.cumsum() - self.counts / 2)[self.levels]


def find_leaks(
    columns: Sequence[Column], labels: Flags, folds: Levels, classes: tuple[str, str] = ("responders", "others")
) -> dict[int, Leak]:
    """Returns, by position, how each column gives the label away, if it does or may.

    Args:
        columns: The features, on training rows.
        labels: Whether each row is positive.
        folds: Rows that are not independent, such as one person's, have the same fold.
        classes: What the positive and the negative rows are called.
    """
    if labels.all() or not labels.any():
        return {}
    tested = dict(enumerate(map_on_cores(lambda column: _test_column(column, labels, folds, classes, ()), columns)))
    honest = [columns[i].values for i, leak in tested.items() if not leak and not columns[i].is_category]
    tested_again = {i: _test_column(columns[i], labels, folds, classes, honest) for i, leak in tested.items() if leak}
    return {i: leak for i, leak in tested_again.items() if leak}


def find_copies_of_amount(columns: Sequence[Column], amounts: Values) -> dict[int, Leak]:
    """Returns, by position, the numbers that put the rows in the order of an amount, as its tax would."""
    found = {}
    for i, (values, is_category) in enumerate(columns):
        rows = np.isfinite(values)
        if is_category or rows.mean() < 0.5:
            continue
        tallies = _tally(values[rows]), _tally(amounts[rows])
        if min(len(tally.counts) for tally in tallies) >= _FEWEST_ROWS:
            correlation = abs(np.corrcoef([tally.ranks for tally in tallies])[0, 1])
            if correlation >= _PERFECT_CORRELATION:
                found[i] = Leak(f"Its rank correlation with the amount is {correlation:.3f}.", True)
    return found


def find_leaks_of_amount(columns: Sequence[Column], amounts: Values, folds: Levels) -> dict[int, Leak]:
    """Returns, by position, the columns that give away whether there is an amount, or how large it is."""
    is_nonzero = amounts != 0
    nonzero = [Column(values[is_nonzero], is_category) for values, is_category in columns]
    found = find_leaks(columns, is_nonzero, folds, ("rows with an amount", "rows with 0"))
    found |= find_copies_of_amount(nonzero, amounts[is_nonzero])
    return found | _find_bands(nonzero, amounts[is_nonzero])


def _find_bands(columns: Sequence[Column], amounts: Values) -> dict[int, Leak]:
    """Returns the columns whose few values each have a range of the amount to themselves, as a tier of spending has."""
    if len(np.unique(amounts)) < 2 * _MOST_CODES:  # a few prices may well follow from the plan
        return {}
    order = np.argsort(amounts)
    found = {}
    for i, (values, _) in enumerate(columns):
        ordered = np.nan_to_num(values[order], nan=np.inf)
        starts = np.flatnonzero(ordered[1:] != ordered[:-1]) + 1
        if not 0 < len(starts) < _MOST_CODES:
            continue
        sizes = np.diff(np.r_[0, starts, len(ordered)])
        if len(np.unique(ordered)) == len(sizes) and len(ordered) - sizes.max() >= _FEWEST_ROWS:
            found[i] = Leak(f"Its {len(sizes)} values are bands of the amount, with no overlap.", True)
    return found


def _test_column(
    column: Column, labels: Flags, folds: Levels, classes: tuple[str, str], honest: Sequence[Values]
) -> Leak | None:
    """Tests one column. A group of its rows is no leak if one of the `honest` columns explains it."""
    tally = _tally(column.values)
    is_ordered = not column.is_category and tally.known.any() and len(tally.counts) > 2
    suspect: Leak | None = None
    for members, (name, other_name), common_share in ((labels, classes, 0.6), (~labels, classes[::-1], 0.4)):
        groups = [_Group("It is filled in", tally.known, True), _Group("It is empty", ~tally.known, True)]
        if is_ordered:
            groups += _find_sides(tally, members)
        else:
            groups.append(_Group("It has certain values", _find_telling_levels(tally.levels, members, folds % 2 == 0)))
        for group in groups:
            # However common the outcome is, a column that is blank or 0 until it happens is a leak.
            follows_outcome = members is labels and group.rows[members].mean() > 0.4 and _is_filled_in(tally, group)
            is_sure = _judge_group(group, members, is_common=members.mean() > common_share and not follows_outcome)
            if is_sure is None or any(_explains(values, group.rows, members) for values in honest):
                continue
            reach = group.rows[members].mean()
            slips = f"{group.rows[~members].mean():.1%}" if group.rows[~members].any() else "none"
            how = f"{group.words} for {reach:.0%} of the {name}, and for {slips} of the {other_name}."
            if is_sure and not (column.is_category and _has_many_values_on_both_sides(tally, group)):
                return Leak(how, True)
            suspect = suspect or Leak(how, False)
    if not is_ordered:
        return suspect
    auc = _auc_of_order(tally, labels)
    if auc >= _PERFECT_AUC:
        return Leak(f"Its values alone sort {classes[0]} from {classes[1]}, with an AUC of {auc:.3f}.", True)
    return suspect


def _tally(values: Values) -> _Tally:
    known = np.isfinite(values)
    _, levels, counts = find_distinct(np.where(known, values, np.inf))
    return _Tally(known, levels, counts)


def _is_filled_in(tally: _Tally, group: _Group) -> bool:
    """Returns whether the rows outside the group are all blank, or all have one value while the group has several."""
    if group.rows.all() or not group.rows.any():
        return False
    if not tally.known[~group.rows].any():
        return True
    return np.ptp(tally.levels[~group.rows]) == 0 and np.ptp(tally.levels[group.rows]) > 0


def _has_many_values_on_both_sides(tally: _Tally, group: _Group) -> bool:
    """An outcome's codes are few. Hundreds of stores or postcodes may each have a rate near 0 or 1."""
    return all(len(np.unique(tally.levels[rows])) > _MOST_CODES for rows in (group.rows, ~group.rows))


def _auc_of_order(tally: _Tally, members: Flags) -> float:
    """Returns the AUC of a column's values or of their negatives, whichever is higher. Too few rows give 0.5."""
    inside = tally.known & members
    outside = tally.known & ~members
    if min(inside.sum(), outside.sum()) < _FEWEST_ROWS:
        return 0.5
    ranks = tally.ranks
    return 0.5 + abs(ranks[inside].mean() - ranks[outside].mean()) / tally.known.sum()


def _explains(values: Values, group: Flags, members: Flags) -> bool:
    """Returns whether a column says who is in the group, and says it better than who is in the class.

    No child is married, so "is a child" looks like a leak. But it follows from the age, and not from the label.
    """
    tally = _tally(values)
    if tally.known.mean() < 0.9:
        return False
    auc = _auc_of_order(tally, group)
    return auc >= _EXPLAINING_AUC and 1 - auc < (1 - _auc_of_order(tally, members)) / 2


def _judge_group(group: _Group, members: Flags, is_common: bool) -> bool | None:
    """Returns whether a group with much of a class and hardly anybody else is a sure leak, or None for no suspect.

    A group of the common class alone can be honest: nobody leaves a long contract. Gaps seldom are.
    """
    hits = int(np.count_nonzero(group.rows & members))
    misses = int(np.count_nonzero(group.rows)) - hits
    reach = hits / members.sum()
    purity = hits / max(hits + misses, 1)
    ratio = reach * (~members).sum() / (misses + 0.5)
    if ratio < _DOUBTFUL_RATIO:
        return None
    if is_common:
        if reach < 0.7 or ratio < _SURE_RATIO:
            return None
        is_sure = group.is_of_gaps or members[~group.rows].mean() < 0.1
    else:
        bounds = _TELLING_GAPS if group.is_of_gaps else _TELLING
        is_telling = any(reach >= least_reach and purity >= least_purity for least_reach, least_purity in bounds)
        is_sure = is_telling and (ratio >= _SURE_RATIO or (group.is_of_gaps and reach >= 0.5))
        if not is_sure and reach < 0.5:
            return None

    from scipy.stats import hypergeom  # slow to import, and most tables never get here

    is_chance = hypergeom.sf(hits - 1, len(members), members.sum(), hits + misses) > _CHANCE
    return None if is_chance else bool(is_sure)


def _find_telling_levels(levels: Levels, members: Flags, half: Flags) -> Flags:
    """Returns the rows whose level, in the other half of the rows, has next to nobody but this class."""

    def find_in(rows: Flags) -> Flags:
        hits = np.bincount(levels[rows & members], minlength=levels.max() + 1) / members.sum()
        misses = np.bincount(levels[rows & ~members], minlength=levels.max() + 1) / (~members).sum()
        return (hits > _SURE_RATIO / 2 * misses)[levels]

    return np.where(half, find_in(~half), find_in(half))


def _find_sides(tally: _Tally, members: Flags) -> Iterator[_Group]:
    """Yields the rows at and off a usual value such as 0, and an end of the column where the class stops dead."""
    known, levels, counts = tally
    if not known.all():
        counts = counts[:-1]
    usual = counts.argmax()
    if counts[usual] >= 0.3 * known.sum():
        yield _Group("It has its usual value", levels == usual)
        yield _Group("It is off its usual value", known & (levels != usual))
    hits = np.bincount(levels, members)[: len(counts)]
    for words, step in (("It is below a threshold", 1), ("It is above a threshold", -1)):
        rows = counts[::step].cumsum()
        found = hits[::step].cumsum()
        end = int(np.argmax(found - (rows - found) / (1 - _PURE) / 4))
        beyond = min(np.searchsorted(rows, rows[end] + max(rows[end] / 5, _FEWEST_ROWS)), len(rows) - 1)
        if found[end] >= members.sum() / 2 and found[beyond] - found[end] < (rows[beyond] - rows[end]) / 2:
            last_level = np.arange(len(counts))[::step][end]
            yield _Group(words, known & (step * levels <= step * last_level))
