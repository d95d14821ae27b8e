"""How responders differ in one column. Tests count a cluster of rows as one draw."""

from typing import Any

import numpy as np
from scipy import stats

from hetero_mmoe.campaign.features import Feature, Values
from hetero_mmoe.campaign.groups import Group, groups_of
from hetero_mmoe.campaign.intervals import rate_interval
from hetero_mmoe.clusters import Clusters, design_effect
from hetero_mmoe.selection.blocks import is_present

_FEWEST_TOLD = 30  # rows of a group whose rate is put into words
_FEWEST_EXPECTED = 5  # responders in a group that the chi-squared test keeps apart


def difference(
    feature: Feature, values: Values, labels: Values, clusters: Clusters, texts: dict[float, str]
) -> dict[str, Any]:
    """The rate in each group of values, a sentence, an effect size and a p-value. None where too few rows tell.

    A number is tested by its groups, which also show a curve or telling gaps, and by its mean. The clearer one counts.
    """
    groups = groups_of(feature, values, labels, texts)
    if len(groups) < 2:
        unknown = dict.fromkeys(("effect", "p", "who")) | {"measure": "", "groups": []}
        return unknown | {"difference": "Too few held-out rows to tell"}
    tests, known = [_between_groups(groups, labels, clusters)], is_present(values)
    if not (feature.is_category or feature.is_flag):
        tests += _between_means(values[known], labels[known], clusters[known])
    clearest = min(tests, key=lambda test: test["p"])
    # The groups are compared by what their intervals show, so a small one is named only if it really stands out.
    described = [_describe(group, labels, clusters) for group in groups]
    least, most = np.transpose([group["rate_interval"] for group in described])
    highest = int(least.argmax())
    most[highest] = np.inf
    high = groups[highest]
    low = groups[int(most.argmin())]
    return clearest | {
        "p": min(clearest["p"] * len(tests), 1),
        "difference": f"{high.rate:.1%} respond where it is {high.words}, and {low.rate:.1%} where it is {low.words}",
        "who": f"{feature.name} is {high.words} ({high.rate:.1%} respond)" if high.rate > labels.mean() else None,
        "groups": described,
    }


def _describe(group: Group, labels: Values, clusters: Clusters) -> dict[str, Any]:
    interval = rate_interval(labels[group.members], clusters[group.members])
    return {"words": group.words, "rows": group.rows, "responders": group.responders, "rate_interval": interval}


def _between_means(values: Values, labels: Values, clusters: Clusters) -> list[dict[str, Any]]:
    """Cohen's d and Welch's test, if each class has enough clusters off its usual value for that to hold."""
    classes = (labels == 1, labels == 0)
    influence = np.zeros(len(values))
    for in_class, sign in zip(classes, (1, -1), strict=True):
        if not in_class.any():
            return []
        is_unusual = in_class & (values != np.median(values[in_class]))
        if len(np.unique(clusters[is_unusual])) < _FEWEST_TOLD:
            return []
        influence[in_class] = sign * (values[in_class] - values[in_class].mean()) / in_class.sum()
    responders, others = (values[in_class] for in_class in classes)
    test = stats.ttest_ind(responders, others, equal_var=False)
    inflation = design_effect(influence, clusters)
    p = 2 * stats.t.sf(abs(test.statistic) / np.sqrt(inflation), test.df / inflation)
    pooled = np.sqrt((len(responders) * responders.var() + len(others) * others.var()) / (len(values) - 2))
    return [{"measure": "d", "effect": (responders.mean() - others.mean()) / pooled, "p": float(p)}]


def _between_groups(groups: list[Group], labels: Values, clusters: Clusters) -> dict[str, Any]:
    """Cramér's V, and Fisher's exact test for two groups or else the chi-squared test, with the smallest merged.

    The counts are divided by their mean design effect, which is Rao and Scott's correction for clusters.
    """
    shares = np.array([group.rows for group in groups]) / len(labels)
    effects = [
        design_effect((group.members - share) * (labels - labels.mean()), clusters)
        for group, share in zip(groups, shares, strict=True)
    ]
    inflation = np.average(effects, weights=shares * (1 - shares))
    table = sorted((np.array([x.responders, x.rows - x.responders]) / inflation for x in groups), key=np.sum)
    totals = np.sum(table, axis=0)
    while len(table) > 2 and table[0].sum() * totals.min() / totals.sum() < _FEWEST_EXPECTED:
        table = sorted([table[0] + table[1], *table[2:]], key=np.sum)
    test = stats.chi2_contingency(table, correction=False)
    p = (stats.fisher_exact(np.round(table).astype(int)) if len(table) == 2 else test).pvalue
    return {"measure": "V", "effect": np.sqrt(test.statistic / totals.sum()), "p": float(p)}


def alone(feature: Feature, values: Values, labels: Values, out_of_fold: Values | None) -> float:
    """Returns the share of the label's variance that a column explains by itself, beyond chance."""
    codes, centred = feature.levels.codes(values), labels - labels.mean()
    sizes = np.bincount(codes)
    statistic = (np.bincount(codes, centred) ** 2 / np.maximum(sizes, 1)).sum() / labels.var()
    by_effects = 0 if out_of_fold is None or not out_of_fold.any() else np.corrcoef(out_of_fold, labels)[0, 1] ** 2
    return float(max((statistic - np.count_nonzero(sizes) + 1) / len(labels), by_effects, 0))
