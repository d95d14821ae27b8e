"""Whether a column was computed from the labels that it is to predict, such as each ad's click rate over the log.

The rate observed in a group of rows is its true rate plus noise, and the variance within the group says how much noise.
An honest column can predict the true rate, but never the noise. So this is the lack-of-fit F test, read in its left
tail: a regression on the column that fits the groups' rates better than the noise allows has seen their labels.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int, Shaped
from scipy import special

Groups = Int[np.ndarray, " rows"]  # numbered from 0
PerGroup = Float[np.ndarray, " groups"]

_FEWEST_DEGREES = 4
_MOST_NOISE_LEFT = 0.85
_CHANCE = 1e-6


class _Rates(NamedTuple):
    """Of the groups with several rows, where the column has a value."""

    values: PerGroup
    sizes: PerGroup
    means: PerGroup
    variances: PerGroup


def is_own_rate(values: Float[np.ndarray, " rows"], levels: Groups, labels: Shaped[np.ndarray, " rows"]) -> bool:
    """Returns whether the rows that share a value have that value as their rate, in some unit.

    That finds a rate whatever it was grouped by, since rows of one group share their value.
    """
    rates = _measure_groups(values, levels, labels)
    ones = np.ones_like(rates.sizes)
    return _fits_the_noise(rates, _regress(rates, [ones, rates.values]), _regress(rates, [ones]))


def is_made_from_labels(
    values: Float[np.ndarray, " rows"], is_category: bool, groups: Groups, labels: Shaped[np.ndarray, " rows"]
) -> bool:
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


def _measure_groups(values: Float[np.ndarray, " rows"], groups: Groups, labels: Shaped[np.ndarray, " rows"]) -> _Rates:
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
