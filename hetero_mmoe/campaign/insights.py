"""What held-out rows say: lift, the AUC's uncertainty, and how responders differ in one column."""

from typing import Any

import numpy as np
from scipy import stats

from hetero_mmoe.campaign.features import Feature, Values
from hetero_mmoe.campaign.groups import Group, groups_of
from hetero_mmoe.selection.blocks import is_present

_FEWEST_TOLD = 30  # rows of a group whose rate is put into words
_FEWEST_EXPECTED = 5  # responders in a group that the chi-squared test keeps apart


def lift(labels: Values, scores: Values) -> list[dict[str, float]]:
    """Tenths by score, the best first. Tied rows share their responders, so the file's order has no say."""
    _, index, counts = np.unique(-scores, return_inverse=True, return_counts=True)
    order, shared = np.argsort(index), (np.bincount(index, labels) / counts)[index]
    tenths = np.array_split(order, min(10, len(order)))
    reached = np.cumsum([shared[rows].sum() for rows in tenths]) / labels.sum()
    return [
        {"rows": len(rows), "rate": shared[rows].mean(), "predicted": scores[rows].mean()}
        | {"lift": shared[rows].mean() / labels.mean(), "reached": share}
        for rows, share in zip(tenths, reached, strict=True)
    ]


def auc_interval(labels: Values, scores: Values) -> list[float]:
    """DeLong's, at 95%."""
    beaten = _placements(labels, scores)
    return np.clip(beaten[0].mean() + np.array([-1.96, 1.96]) * _error(beaten), 0, 1).tolist()


def difference(feature: Feature, values: Values, labels: Values, texts: dict[float, str]) -> dict[str, Any]:
    """The rate in each group of values, a sentence, an effect size and a p-value. None where too few rows tell.

    A number is tested by its groups, which also show a curve or telling gaps, and by its mean. The clearer one counts.
    """
    groups = groups_of(feature, values, labels, texts)
    told = [group for group in groups if group.rows >= min(_FEWEST_TOLD, sorted(x.rows for x in groups)[-2:][0])]
    if len(told) < 2:
        unknown = dict.fromkeys(("effect", "p", "who")) | {"measure": "", "groups": []}
        return unknown | {"difference": "Too few held-out rows to tell"}
    tests, known = [_between_groups(groups)], is_present(values)
    if not (feature.is_category or feature.is_flag):
        tests += _between_means(values[known & (labels == 1)], values[known & (labels == 0)])
    clearest, (low, *_, high) = min(tests, key=lambda test: test["p"]), sorted(told, key=lambda group: group.rate)
    return clearest | {
        "p": min(clearest["p"] * len(tests), 1),
        "difference": f"{high.rate:.1%} respond where it is {high.words}, and {low.rate:.1%} where it is {low.words}",
        "who": f"{feature.name} is {high.words} ({high.rate:.1%} respond)",
        "groups": [group._asdict() for group in groups],
    }


def _between_means(responders: Values, others: Values) -> list[dict[str, Any]]:
    """Cohen's d and Welch's test, if each class has enough rows off its usual value for that to hold."""
    if any(len(x) < _FEWEST_TOLD or (x != np.median(x)).sum() < _FEWEST_TOLD for x in (responders, others)):
        return []
    (mean, spread, count), (rest, rest_spread, rest_count) = classes = [
        (x.mean(), x.std(ddof=1), len(x)) for x in (responders, others)
    ]
    pooled = np.sqrt(((count - 1) * spread**2 + (rest_count - 1) * rest_spread**2) / (count + rest_count - 2))
    p = stats.ttest_ind_from_stats(*classes[0], *classes[1], equal_var=False).pvalue
    return [{"measure": "d", "effect": (mean - rest) / pooled, "p": float(p)}]


def _between_groups(groups: list[Group]) -> dict[str, Any]:
    """Cramér's V, and Fisher's exact test for two groups or else the chi-squared test, with the smallest merged."""
    table = sorted((np.array([x.responders, x.rows - x.responders]) for x in groups), key=np.sum)
    rarer = min(totals := np.sum(table, axis=0)) / totals.sum()
    while len(table) > 2 and table[0].sum() * rarer < _FEWEST_EXPECTED:
        table = sorted([table[0] + table[1], *table[2:]], key=np.sum)
    test = stats.chi2_contingency(table, correction=False)
    p = (stats.fisher_exact(table) if len(table) == 2 else test).pvalue
    return {"measure": "V", "effect": np.sqrt(test.statistic / totals.sum()), "p": float(p)}


def alone(feature: Feature, values: Values, labels: Values, out_of_fold: Values | None) -> float:
    """Returns the share of the label's variance that a column explains by itself, beyond chance."""
    codes, centred = feature.levels.codes(values), labels - labels.mean()
    sizes = np.bincount(codes)
    statistic = (np.bincount(codes, centred) ** 2 / np.maximum(sizes, 1)).sum() / labels.var()
    by_effects = 0 if out_of_fold is None or not out_of_fold.any() else np.corrcoef(out_of_fold, labels)[0, 1] ** 2
    return float(max((statistic - np.count_nonzero(sizes) + 1) / len(labels), by_effects, 0))


def auc_difference(labels: Values, first: Values, second: Values) -> list[float]:
    """Returns the first AUC less the second, and DeLong's 95% interval of that."""
    differences = [a - b for a, b in zip(_placements(labels, first), _placements(labels, second), strict=True)]
    return (differences[0].mean() + np.array([0, -1.96, 1.96]) * _error(differences)).tolist()


def _placements(labels: Values, scores: Values) -> list[Values]:
    """Returns, for the rows of each class, the share of the other class that scores lower."""
    ranks, classes = stats.rankdata(scores), (labels == 1, labels == 0)
    return [(ranks[own] - stats.rankdata(scores[own])) / (~own).sum() for own in classes]


def _error(placements: list[Values]) -> float:
    return np.sqrt(sum(shares.var(ddof=1) / len(shares) for shares in placements))
