"""Finds, from the cells alone, the columns that mark one person's rows in a table of snapshots.

A postcode or a store repeats too. But its rows differ in their labels, and it has any number of them in a month.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int
from scipy.special import bdtrc

from hetero_mmoe.distinct import find_distinct

Codes = Int[np.ndarray, " rows"]  # each row's place among a column's sorted distinct values
Flags = Bool[np.ndarray, " rows"]

FEWEST_PEOPLE = 20
MOST_PERIODS = 60
MOST_ROWS = 100  # of one person, unless the periods or a column's name show that there are more
_USUAL_ROWS = 24  # with more, a value is taken for a person only if its labels are all but equal
_PAIRS_TRIED, _FEWEST_CLASHES = 1000, 30
_MOST_COLUMNS, _SHORTLIST = 8, 24
_LEAST_COVERED = 0.2  # the share of a class's rows that must equal another
_NOTICEABLE, _STRONG, _CONVINCING, _ENOUGH, _BEYOND_NEIGHBOURS = 0.2, 0.45, 0.8, 0.95, 0.3  # as Cohen's kappa


def encode(values: np.ndarray) -> Codes:
    return find_distinct(values).codes


def find_panel_column(candidates: dict[str, Codes], others: Sequence[Codes], times: Sequence[Codes]) -> str | None:
    """Returns a column whose values repeat, but never within a period: one of the `times`, or of the `others`."""
    periods = [codes for codes in others if 1 <= codes.max() < MOST_PERIODS]
    periods += [codes for codes in times if codes.max() >= 1]
    clash_chances = [((np.bincount(period) / len(period)) ** 2).sum() for period in periods]
    for column, codes in candidates.items():
        sizes = np.bincount(codes)
        if np.count_nonzero(sizes > 1) < FEWEST_PEOPLE:
            continue
        order = np.argsort(codes, kind="stable")
        repeats = np.flatnonzero(np.diff(codes[order]) == 0)[:_PAIRS_TRIED]
        earlier = order[repeats]
        later = order[repeats + 1]
        for period, chance in zip(periods, clash_chances, strict=True):
            expected = _count_pairs(sizes) * chance
            if expected < _FEWEST_CLASHES or period.max() >= codes.max():
                continue
            if (period[earlier] == period[later]).mean() > chance / 10:  # most pairs of columns end here
                continue
            if _count_pairs(np.bincount(_combine([codes, period]))) < expected / 50:
                return column
    return None


def find_key_column(candidates: dict[str, Codes], labels: Flags, sampled_share: float, is_doubted: bool) -> str | None:
    """Returns a column in which a few rows have each value and share their label, though the next value's do not."""
    kappas = {}
    for (name, codes), in_class in itertools.product(candidates.items(), _list_rare_classes(labels)):
        found = _measure_agreement(codes, in_class)
        is_shown = found.exceeds_neighbours and found.rows >= _LEAST_COVERED * sampled_share * in_class.sum()
        if is_shown and found.kappa >= _STRONG and not found.could_be_segments(sampled_share, is_doubted):
            kappas[name] = found.kappa
    return max(kappas, key=kappas.__getitem__, default=None)


def find_identifying_columns(columns: dict[int, Codes], labels: Flags, sampled_share: float, has_id: bool) -> list[int]:
    """Returns a few columns such that rows which are equal in them share their label, though similar rows do not."""
    for in_class in _list_rare_classes(labels):
        found = _search(columns, in_class, sampled_share, has_id)
        if found:
            return found
    return []


def _list_rare_classes(labels: Flags) -> list[Flags]:
    """Rows of a common class agree by chance."""
    return [in_class for in_class in (labels, ~labels) if 0 < in_class.mean() <= 0.6]


class _Agreement(NamedTuple):
    """How far the rows that equal a row of one class are of that class too. 0 is chance, and 1 is always."""

    kappa: float
    of_neighbours: float  # the same, for the rows with the next values
    rows: int  # of the class, that equal another row
    size: float  # how many others such a row equals, as the median
    noise: float  # the standard error of `kappa`, were the rows independent
    is_significant: bool

    @property
    def lower_bound(self) -> float:
        return self.kappa - 3 * self.noise

    @property
    def exceeds_neighbours(self) -> bool:
        return self.is_significant and self.kappa - self.noise >= self.of_neighbours + _BEYOND_NEIGHBOURS

    @property
    def identifies(self) -> bool:
        return self.exceeds_neighbours and self.kappa >= _CONVINCING

    def could_be_segments(self, sampled_share: float, is_doubted: bool) -> bool:
        """Returns whether the sets could as well be zones or stores with very different rates."""
        size = 1 + self.size / sampled_share
        return size > MOST_ROWS or (self.kappa < _ENOUGH and (is_doubted or size > _USUAL_ROWS))


_NO_AGREEMENT = _Agreement(0, 0, 0, 0, 0, False)


def _search(columns: dict[int, Codes], in_class: Flags, sampled_share: float, has_id: bool) -> list[int]:
    """Adds the column that raises the agreement most, again and again. Then drops those that prove needless."""
    fewest_rows = _LEAST_COVERED * sampled_share * in_class.sum()

    def measure(chosen: Sequence[int]) -> _Agreement:
        return _measure_agreement(_combine([columns[column] for column in chosen]), in_class)

    chosen: list[int] = []
    best = _NO_AGREEMENT
    shortlist = list(columns)
    while best.kappa < _ENOUGH and len(chosen) < _MOST_COLUMNS:
        tried = {column: measure([*chosen, column]) for column in shortlist}
        # A column that tells the label by its broad values is a predictor or a leak, and names nobody.
        tried = {i: x for i, x in tried.items() if x.rows >= fewest_rows and (x.kappa < _CONVINCING or x.identifies)}
        ranked = sorted(tried, key=lambda column: -tried[column].lower_bound)
        if not ranked or tried[ranked[0]].lower_bound <= best.lower_bound:
            break
        chosen.append(ranked[0])
        best = tried[ranked[0]]
        shortlist = ranked[1 : _SHORTLIST + 1]
    for column in list(chosen):
        rest = [other for other in chosen if other != column]
        if rest and measure(rest).kappa >= 0.93 * best.kappa:
            chosen = rest
    if best.identifies:
        is_doubted = has_id and len(chosen) == 1
        return [] if measure(chosen).could_be_segments(sampled_share, is_doubted) else chosen
    if best.size / sampled_share > MOST_ROWS:
        return []
    # Coarse columns put a few people in each set. Then the agreement is far more than the columns' effects add up to.
    separately = sum(max(measure([column]).kappa, 0) for column in chosen)
    if len(chosen) >= 3 and best.is_significant and best.kappa >= max(_NOTICEABLE, 3 * separately):
        return chosen
    return []


def _measure_agreement(codes: Codes, in_class: Flags) -> _Agreement:
    sizes = np.bincount(codes)
    hits = np.bincount(codes, in_class)
    sets = np.flatnonzero((sizes > 1) & (hits > 0))
    if not len(sets):
        return _NO_AGREEMENT
    chance = in_class.mean()
    among_equals = np.average((hits[sets] - 1) / (sizes[sets] - 1), weights=hits[sets])
    among_neighbours = np.average(np.roll(hits / sizes, -1)[sets], weights=hits[sets])
    p_value = bdtrc(int(among_equals * len(sets) + 1e-9) - 1, len(sets), chance)
    shared = sizes[sizes > 1]
    return _Agreement(
        (among_equals - chance) / (1 - chance),
        (among_neighbours - chance) / (1 - chance),
        int(hits[sets].sum()),
        float(np.median(np.repeat(sizes[sets] - 1, hits[sets].astype(int)))),
        np.sqrt(2 * (shared / (shared - 1)).sum()) / shared.sum(),
        bool(p_value < 1e-6 and len(sizes) >= 2 * FEWEST_PEOPLE),
    )


def _combine(columns: Sequence[Codes]) -> Codes:
    """Returns the codes of the columns' combinations, sorted by the first column, then by the second, and so on."""
    codes = columns[0]
    for column in columns[1:]:
        codes = encode(codes * (column.max() + 1) + column)
    return codes


def _count_pairs(sizes: Int[np.ndarray, " sets"]) -> float:
    return float(sizes @ (sizes - 1) / 2)
