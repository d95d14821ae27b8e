"""A campaign's report: for each target, whom to contact, what marks them, and how far to trust that."""

from collections.abc import Iterator
from typing import Any

from hetero_mmoe import page
from hetero_mmoe.campaign import figures

_SKIPPED_LISTED = 50


def render(name: str, targets: dict[str, dict[str, Any]]) -> str:
    parts = (part for target, results in targets.items() for part in _sections(target, results))
    return page.render(f"Campaign: {name}", parts)


def summary(results: dict[str, Any]) -> str:
    top, (low, high) = results["lift"][0], results["auc_interval"]
    return (
        f"{figures.title(results['model'])} on {results['k']} of {len(results['relevance']):,} usable "
        f"columns has a test AUC of {results['test']['auc']:.3f} (95%: {low:.3f} to {high:.3f}). "
        f"The top tenth of the list responds at {top['rate']:.1%}, {top['lift']:.1f} times the average."
    )


def _sections(target: str, results: dict[str, Any]) -> Iterator[str]:
    yield page.heading(target) + page.text(
        f"A responder is a person with a positive {results['label']}. {summary(results)}"
    )
    if results["auc_interval"][0] <= 0.5:
        yield page.warning("The test rows do not show that this list is better than a random one.")
    yield from (
        page.warning(notice) if notice.startswith("Warning") else page.text(notice) for notice in results["notices"]
    )
    yield from _whom(results)
    yield from _picks(results)

    yield page.heading("How many columns", 3)
    yield page.text(
        "K is the fewest picks that do about as well as the best, on validation rows. A pick far down the order of "
        "relevance is there because the columns above it repeat each other."
    )
    yield page.image(figures.how_many(results), "Validation AUC against K, and relevance by rank")
    if results["k"] > 1:
        yield page.heading("How much the picks repeat each other", 3)
        cut = f" The first {figures.MOST_SHOWN} are drawn." * (results["k"] > figures.MOST_SHOWN)
        yield page.text(f"Paler is better: each column then tells something new.{cut}")
        yield page.image(figures.correlation(results), "Correlation among the picks and among the most relevant")
    yield from _data(results)


def _whom(results: dict[str, Any]) -> Iterator[str]:
    tenths = results["lift"]
    yield page.heading("Whom to contact", 3)
    yield page.text(
        "Work down the list while a response, at that decile's rate, is worth more than the contacts cost. The list "
        "ranks who is likely to respond, not whom a contact would sway: hold out a random group to measure that."
    )
    yield page.image(figures.lift(results), "Lift by decile, and the share of responders reached")
    rows = [
        [
            str(i),
            f"{t['rows']:,}",
            f"{t['rate']:.1%}",
            f"{t['predicted']:.1%}",
            f"{t['lift']:.2f}",
            f"{t['reached']:.0%}",
        ]
        for i, t in enumerate(tenths, start=1)
    ]
    yield page.table(["decile", "test rows", "responded", "predicted", "lift", "responders so far"], rows, labels=1)


def _picks(results: dict[str, Any]) -> Iterator[str]:
    picks = results["picks"]
    yield page.heading("What marks the responders", 3)
    rows = [
        [
            f"{i}. {pick['feature']}",
            pick["difference"],
            "-" if pick["effect"] is None else f"{pick['measure']} = {pick['effect']:.2f}",
            "-" if pick["p"] is None else _p_value(min(pick["p"] * len(picks), 1)),
            "-" if pick["stability"] is None else f"{pick['stability']:.0%}",
        ]
        for i, pick in enumerate(picks, start=1)
    ]
    yield page.table(["pick", "responders against the rest", "effect size", "p", "stability"], rows, labels=2)
    yield page.text(
        "Differences are from validation and test rows, which the selection never saw, and are not causes. Cohen's d "
        "is small at 0.2 and large at 0.8; Cramér's V at 0.1 and 0.5. p is from Welch's or the chi-squared test, times "
        "the number of picks: above 0.05, the difference may be chance. Stability is how often a selection on half of "
        "the training rows makes the same pick. A real but unstable pick has near twins that would do as well."
    )


def _data(results: dict[str, Any]) -> Iterator[str]:
    parts = {"training, down-sampled": results["fitted"]} if results["fitted"] != results["parts"]["training"] else {}
    rows = [
        [name, f"{part['rows']:,}", f"{part['responders']:,}", f"{part['responders'] / part['rows']:.1%}"]
        for name, part in (results["parts"] | parts).items()
    ]
    yield page.heading("The data", 3) + page.table(["", "rows", "responders", "rate"], rows, labels=1)
    if skipped := list(results["skipped"].items()):
        more = f" selection.json has all, and these are the first {_SKIPPED_LISTED}." * (len(skipped) > _SKIPPED_LISTED)
        yield page.text(f"Columns that could not be picked: {len(skipped):,}.{more}")
        yield page.table(["column", "why"], skipped[:_SKIPPED_LISTED], labels=2)


def _p_value(p: float) -> str:
    return "< 0.001" if p < 0.001 else f"{p:.3f}"
