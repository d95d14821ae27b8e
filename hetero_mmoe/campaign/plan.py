"""How far down a list to go, and what to expect there."""

from typing import Any

import numpy as np

from hetero_mmoe.campaign.features import Values
from hetero_mmoe.campaign.intervals import Z
from hetero_mmoe.campaign.pipeline import Listing

NO_ADVICE = "There is no advice on how far to go, since the list may be no better than a random one."


def expected(scores: Values, lift: list[dict[str, Any]]) -> tuple[float, float, float]:
    """Returns the responders among these people, and a 95% interval.

    It covers their own luck, and how far off the probabilities may be, by the test deciles that score as high. So
    it lies around what those deciles' responders suggest, and is stretched to hold the sum of the probabilities.
    """
    tenths = [tenth for tenth in lift if tenth["predicted"] >= scores.min()] or lift[:1]
    rows, rates, predicted = (np.array([tenth[key] for tenth in tenths]) for key in ("rows", "rate", "predicted"))
    mean = float(scores.sum())
    scale = mean / (rows @ predicted)
    likely_rates = (rates + predicted) / 2
    test_variance = tenths[-1]["design_effect"] * rows @ (likely_rates * (1 - likely_rates))
    centre = scale * (rows @ rates)
    margin = Z * np.sqrt(scores @ (1 - scores) + scale**2 * test_variance)
    return mean, float(np.clip(centre - margin, 0, mean)), float(np.clip(centre + margin, mean, len(scores)))


def plan(scores: Values, results: dict[str, Any], listing: Listing) -> str | None:
    """`scores` fall. None if there is neither a value nor a budget to go by."""
    cost, value, budget = listing.contact_cost, listing.response_value, listing.budget
    if not (value or budget):
        return None
    if results["auc_interval"][0] <= 0.5:
        return NO_ADVICE
    worthwhile = int((scores * value >= cost).sum()) if cost and value else len(scores)
    count = min(worthwhile, int(budget / (cost or 1) + 1e-9)) if budget else worthwhile
    if not count:
        return "Contact nobody: " + ("the budget pays for no contact." if worthwhile else "no one is worth the cost.")
    why = (
        "the budget ends"
        if count < worthwhile
        else "a contact stops paying"
        if count < len(scores)
        else "the list ends"
    )
    mean, low, high = expected(scores[:count], results["lift"])
    said = (
        f"Contact the first {count:,} of {len(scores):,} people, down to a probability of {scores[count - 1]:.1%}, "
        f"where {why}. Expect {mean:,.0f} responders among them (95%: {low:,.0f} to {high:,.0f})."
    )
    if cost and value:
        left = [f"{x * value - count * cost:,.0f}" for x in (mean, low, high)]
        said += (
            f" Less the {count * cost:,.0f} that the contacts cost, they are worth {left[0]} ({left[1]} to {left[2]})."
        )
    return said


def scores_like_the_test_rows(results: dict[str, Any]) -> Values:
    """Returns falling scores for as many people as the table has, for a plan without a list."""
    people, quantiles = sum(part["rows"] for part in results["parts"].values()), results["score_quantiles"]
    return np.interp((np.arange(people) + 0.5) / people, (np.arange(len(quantiles)) + 0.5) / len(quantiles), quantiles)
