"""Whether a column was computed from the labels that it is to predict, such as each ad's click rate over the log.

The rate observed in a group of rows is its true rate plus noise, and the variance within the group says how much noise.
An honest column can predict the true rate, but never the noise. So this is the lack-of-fit F test, read in its left
tail: a regression on the column that fits the groups' rates better than the noise allows has seen their labels.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int, Shaped
from scipy import special

from hetero_mmoe.cores import map_on_cores
from hetero_mmoe.distinct import find_distinct
from hetero_mmoe.leaks.columns import Column, Leak, Values

Groups = Int[np.ndarray, " rows"]  # numbered from 0
PerGroup = Float[np.ndarray, " groups"]

_FEWEST_DEGREES = 4
_FEWEST_GROUPS = 6
_PROBED_GROUPS = 64
_MOST_NOISE_LEFT = 0.85
_CHANCE = 1e-6


class _Rates(NamedTuple):
    """Of the groups with several rows, where the column has a value."""

    values: PerGroup
    sizes: PerGroup
    means: PerGroup
    variances: PerGroup


def find_label_statistics(
    columns: Mapping[str, Column], labels: Sequence[tuple[str, Values]], keys: Mapping[str, Column] | None = None
) -> dict[str, Leak]:
    """Returns, by name, the columns that were computed from the labels of the rows that share some key.

    Args:
        columns: The features. The more of the table's rows they have, the surer the test is.
        labels: What each target is called, and its values. They are NaN where it is not defined.
        keys: What the rows may have been grouped by. By default, each of the columns.
    """

    def test_key(named_key: tuple[str, Column]) -> list[tuple[str, Leak]]:
        key_name, key = named_key
        leaks = []
        for name, values, groups in _find_determined(columns, key_name, key):
            for label_name, outcomes in labels:
                rows = ~np.isnan(outcomes)
                if name == key_name:
                    is_leak = _is_own_rate(values[rows], groups[rows], outcomes[rows])
                else:
                    is_leak = is_made_from_labels(values[rows], columns[name].is_category, groups[rows], outcomes[rows])
                if is_leak:
                    among = "the rows that share its value" if name == key_name else f"each {key_name!r}"
                    how = f"It follows {label_name} for {among} closer than chance allows"
                    leaks.append((name, Leak(f"{how}, so it was computed from these very rows.", True)))
        return leaks

    found: dict[str, Leak] = {}
    for leaks in map_on_cores(test_key, (columns if keys is None else keys).items()):
        for name, leak in leaks:
            found.setdefault(name, leak)
    return found


def count_once(labels: Values, clusters: Shaped[np.ndarray, " rows"]) -> Values:
    """Returns the labels with NaN in all but the first row of each cluster."""
    _, first_rows = np.unique(clusters, return_index=True)
    once = np.full(len(labels), np.nan)
    once[first_rows] = labels[first_rows]
    return once


def _find_determined(columns: Mapping[str, Column], key_name: str, key: Column) -> Iterator[tuple[str, Values, Groups]]:
    """Yields the columns that have one value for each key, with the rows' groups."""
    distinct, groups, sizes = find_distinct(key.values)
    repeated = np.flatnonzero(sizes > 1)[:_PROBED_GROUPS]
    if len(repeated) < _FEWEST_GROUPS:
        return
    if key_name in columns and not key.is_category:
        yield key_name, key.values, groups
    if not key.is_category and (distinct[np.isfinite(distinct)] % 1).any():  # whole numbers may be codes
        return
    first, last = np.zeros((2, len(distinct)), int)
    first[groups[::-1]] = np.arange(len(groups))[::-1]  # the last write wins, which is quicker than a stable sort
    last[groups] = np.arange(len(groups))
    earlier = first[repeated]
    later = last[repeated]
    for name, (values, _) in columns.items():
        is_likely = name != key_name and _are_equal(values[earlier], values[later])
        if is_likely and _are_equal(values, values[first][groups]):
            yield name, values, groups


def _are_equal(first: Values, second: Values) -> bool:
    """Gaps are equal too. Most pairs differ in their first cell, which is quick to see."""
    return not (first[0] < second[0] or first[0] > second[0]) and np.array_equal(first, second, equal_nan=True)


def _is_own_rate(values: Values, levels: Groups, labels: Values) -> bool:
    """Returns whether the rows that share a value have it as their rate, in some unit, whatever the key was."""
    rates = _measure_groups(values, levels, labels)
    ones = np.ones_like(rates.sizes)
    return _fits_the_noise(rates, _regress(rates, [ones, rates.values]), _regress(rates, [ones]))


def is_made_from_labels(values: Values, is_category: bool, groups: Groups, labels: Shaped[np.ndarray, " rows"]) -> bool:
    """Returns whether a column with one value for each group is a rate, a count or a tier of the group's labels."""
    rates = _measure_groups(values, groups, labels)
    by_size = [np.ones_like(rates.sizes), 1 / rates.sizes]
    _, levels, counts = np.unique(rates.values, return_inverse=True, return_counts=True)
    if is_category:
        level_means = np.bincount(levels, rates.sizes * rates.means) / np.bincount(levels, rates.sizes)
        fit = _Fit(level_means[levels], len(counts))
    else:
        # A count is the rate times the size, and a smoothed rate is linear in the rate and in the rate over the size.
        ranks = (counts.cumsum() - counts / 2)[levels] / max(len(levels), 1)
        fit = _regress(rates, [term * size for term in (1, rates.values, ranks, ranks**2) for size in by_size])
    return _fits_the_noise(rates, fit, _regress(rates, by_size))


def _measure_groups(values: Values, groups: Groups, labels: Shaped[np.ndarray, " rows"]) -> _Rates:
    labels = labels.astype(float)
    sizes = np.bincount(groups)
    group_values = np.full(len(sizes), np.nan)
    group_values[groups] = values
    kept = (sizes > 1) & (np.abs(group_values) < 1e100)
    sizes = sizes[kept].astype(float)
    means = np.bincount(groups, labels)[kept] / sizes
    squares = np.bincount(groups, labels**2)[kept]
    return _Rates(group_values[kept], sizes, means, np.maximum(squares - sizes * means**2, 0) / (sizes - 1))


class _Fit(NamedTuple):
    means: PerGroup
    parameters: int


def _regress(rates: _Rates, terms: list[PerGroup]) -> _Fit:
    """Least squares, with each group weighted by its rows."""
    design = np.stack(terms, axis=1)
    design /= np.abs(design).max(axis=0, keepdims=True, initial=1e-300)
    weights = np.sqrt(rates.sizes)
    coefficients, _, rank, _ = np.linalg.lstsq(design * weights[:, None], rates.means * weights)
    return _Fit(design @ coefficients, int(rank))


def _fits_the_noise(rates: _Rates, fit: _Fit, without_column: _Fit) -> bool:
    if not rates.variances.any():
        return False
    # With rare labels, only the few groups that have one are evidence.
    degrees = rates.variances.sum() ** 2 / (rates.variances**2).sum() - fit.parameters
    if degrees < _FEWEST_DEGREES:
        return False
    # A sample with a fixed share of positives in each group has less noise than chance, whatever the column.
    baseline = min(_lack_of_fit(rates, without_column), 1)
    if baseline < 0.5:
        return False
    noise_left = _lack_of_fit(rates, fit) / baseline
    return bool(noise_left < _MOST_NOISE_LEFT and special.chdtr(degrees, degrees * noise_left) < _CHANCE)


def _lack_of_fit(rates: _Rates, fit: _Fit) -> float:
    """Returns the F statistic: about 1 for the true rates, and more for any other honest guess."""
    mean_square = (rates.sizes * (rates.means - fit.means) ** 2).sum() / (len(rates.sizes) - fit.parameters)
    return float(mean_square / rates.variances.mean())
