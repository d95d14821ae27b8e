"""What held-out rows say: lift, the AUC's uncertainty, and how responders differ in one column."""

from collections.abc import Callable
from typing import Any

import numpy as np
from jaxtyping import Float
from scipy import stats

from hetero_mmoe.campaign.features import Feature
from hetero_mmoe.selection.blocks import is_binary, is_present

Values = Float[np.ndarray, " rows"]
_FEWEST_EXPECTED = 5  # responders in a category that the chi-squared test keeps apart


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
    ranks, classes = stats.rankdata(scores), (labels == 1, labels == 0)
    beaten = [(ranks[own] - stats.rankdata(scores[own])) / (~own).sum() for own in classes]
    error = np.sqrt(sum(shares.var(ddof=1) / len(shares) for shares in beaten))
    return np.clip(beaten[0].mean() + np.array([-1.96, 1.96]) * error, 0, 1).tolist()


def difference(feature: Feature, values: Values, labels: Values, texts: dict[float, str]) -> dict[str, Any]:
    """A sentence, an effect size and a p-value. The last two are None where too few rows have a value.

    A number with gaps is described by its values or by its gaps, whichever differ more clearly.
    """
    known = is_present(values)
    if feature.is_category:
        names = [texts.get(mark, "a rare one") for mark in feature.marks] + ["all others", "missing"]
        return _between_categories(feature.levels.codes(values), labels, names)
    if is_binary(values):
        codes = np.where(known, values, 2).astype(int)
        return _between_categories(codes, labels, ["false (0)", "true (1)", "a missing cell"])
    shown = _date if feature.kind == "times" else _number
    views = [_between_means(values[known & (labels == 1)], values[known & (labels == 0)], shown)]
    if not known.all():
        views.append(_between_categories(known.astype(int), labels, ["a missing cell", "any value"]))
    if not (views := [view for view in views if view["p"] is not None]):
        return _unknown()
    clearest = min(views, key=lambda view: view["p"])
    return clearest | {"p": min(clearest["p"] * len(views), 1)}


def _between_means(responders: Values, others: Values, shown: Callable[[float], str]) -> dict[str, Any]:
    """Cohen's d and Welch's test."""
    if min(len(responders), len(others)) < 2 or not np.ptp(np.r_[responders, others]):
        return _unknown()
    (mean, spread, count), (rest, rest_spread, rest_count) = groups = [
        (x.mean(), x.std(ddof=1), len(x)) for x in (responders, others)
    ]
    said = f"{'Higher' if mean > rest else 'Lower'}: {shown(mean)} on average, against {shown(rest)}"
    pooled = np.sqrt(((count - 1) * spread**2 + (rest_count - 1) * rest_spread**2) / (count + rest_count - 2))
    if not pooled:
        return {"difference": said, "measure": "d", "effect": None, "p": 0.0}
    p = stats.ttest_ind_from_stats(*groups[0], *groups[1], equal_var=False).pvalue
    return {"difference": said, "measure": "d", "effect": (mean - rest) / pooled, "p": float(p)}


def _between_categories(codes: np.ndarray, labels: Values, names: list[str]) -> dict[str, Any]:
    """Cramér's V and the chi-squared test, with the small categories as one."""
    table = np.stack([np.bincount(codes[labels == label], minlength=len(names)) for label in (1, 0)], axis=1)
    large = table.sum(axis=1) * min(labels.mean(), 1 - labels.mean()) >= _FEWEST_EXPECTED
    table, names = np.vstack([table[large], table[~large].sum(axis=0)]), [*np.array(names)[large], "the small ones"]
    if len(table := table[table.any(axis=1)]) < 2:
        return _unknown()
    rates, test = table[:, 0] / table.sum(axis=1), stats.chi2_contingency(table, correction=False)
    told = rates[: max(large.sum(), 2)]  # the small ones' rate may rest on a few rows
    high, low = (f"{rates[i]:.1%} for {names[i]}" for i in (told.argmax(), told.argmin()))
    effect = np.sqrt(test.statistic / len(labels))
    return {"difference": f"The rate is {high}, and {low}", "measure": "V", "effect": effect, "p": float(test.pvalue)}


def _unknown() -> dict[str, Any]:
    return {"difference": "Too few held-out rows to tell", "measure": "", "effect": None, "p": None}


def _date(seconds: float) -> str:
    return str(np.datetime64(round(seconds), "s").astype("datetime64[D]"))


def _number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}" if abs(value) >= 10 else f"{value:.3g}"
