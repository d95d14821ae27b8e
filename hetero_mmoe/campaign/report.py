"""A campaign's report: for each target, whom to contact, what marks them, and how far to trust that."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from hetero_mmoe import page
from hetero_mmoe.activity import doing
from hetero_mmoe.campaign import figures, sections
from hetero_mmoe.campaign.outcome import Outcome, with_interval
from hetero_mmoe.campaign.plan import plan, scores_like_the_test_rows
from hetero_mmoe.campaign.sections import Target
from hetero_mmoe.campaign.uplift import report as uplift_report

_MARKS_TOLD = 4
_NEGLIGIBLE_AUC = 0.0005
_TITLE = "Campaign: "


@doing("Drawing the report")
def render(name: str, targets: Sequence[Target]) -> str:
    return page.render(f"{_TITLE}{name}", (part for target in targets for part in _sections(target)))


def is_report(path: Path) -> bool:
    return path.is_file() and f"<title>{_TITLE}".encode() in path.read_bytes()


def summarise(target: Target) -> list[str]:
    """Returns what the command prints of a fitted target."""
    results = target.results
    if "arms" in results:
        return uplift_report.summarise(target)
    return [*results["notices"], *cautions(results), f"{target.name}: {summary(results, target.outcome)}"]


def summary(results: dict[str, Any], outcome: Outcome) -> str:
    said = (
        f"{_top_tenth(results, outcome)} {figures.title(results['model'], outcome.is_amount)} on {results['k']} of "
        f"{len(results['relevance']):,} usable columns has a test AUC of "
        f"{with_interval('{:.3f}'.format, results['test']['auc'], results['auc_interval'])}."
    )
    return f"{said} {_cost_of_few_columns(results['all_columns'])}" if results["all_columns"] else said


def _top_tenth(results: dict[str, Any], outcome: Outcome) -> str:
    """Claims a lift only if the test rows show one, and says so if the model itself promises less."""
    top = results["lift"][0]
    mean = outcome.describe_mean(top["rate"], top["rate_interval"])
    average = results["parts"]["test"]["mean"]
    has_lift = top["lift"] is not None  # amounts that are often negative have none
    is_higher = top["lift_interval"][0] > 1 if has_lift else top["rate_interval"][0] > average
    if not is_higher or results["auc_interval"][0] <= 0.5:
        return (
            f"The test rows do not show a higher {outcome.mean_name} at the top of the list: "
            f"it is {mean} in the first tenth, and {outcome.format_mean(average)} for everybody."
        )
    if has_lift:
        comparison = with_interval("{:.1f}".format, top["lift"], top["lift_interval"], " times the average", "")
    else:
        comparison = f"against {outcome.format_mean(average)} for everybody"
    if top["predicted"] < top["rate_interval"][0]:
        return (
            f"In the top tenth of the test rows, the {outcome.mean_name} was {mean}, {comparison}. "
            f"The model gives them only {outcome.format_mean(top['predicted'])}, so some of that may be luck."
        )
    said = f"In the top tenth of the list, the {outcome.mean_name} is {mean}, {comparison}."
    if has_lift:
        interval = [end * top["reached"] / top["lift"] for end in top["lift_interval"]]
        held = with_interval("{:.0%}".format, top["reached"], interval, f" of the {outcome.total_name}", "")
        said += f" That tenth holds {held}."
    return said


def _cost_of_few_columns(all_columns: dict[str, Any]) -> str:
    gain, low, high = all_columns["difference"]
    if low > 0 and gain > _NEGLIGIBLE_AUC:
        verdict = "does better"
    elif high < 0:
        verdict = "does worse, but negligibly" if low > -_NEGLIGIBLE_AUC else "does worse"
    elif low > -_NEGLIGIBLE_AUC:
        verdict = "does no worse"
    else:
        verdict = f"may cost up to {-low:.3f}"
    digits = "+z.4f" if high < 0 and gain > -_NEGLIGIBLE_AUC else "+z.3f"  # or a loss would be shown as zero
    return (
        f"Boosted trees on all of them have {all_columns['auc']:.3f}. "
        f"The short list differs by {gain:{digits}} ({low:{digits}} to {high:{digits}}), so it {verdict}."
    )


def cautions(results: dict[str, Any]) -> Iterator[str]:
    yield from sections.warn_of_leaks(results["leaks"])
    if results["auc_interval"][0] <= 0.5:
        yield "Warning: the test rows do not show that this list is better than a random one."
    if results["as_of"]:
        yield f"Dates count back from {results['as_of']}."


def _sections(target: Target) -> Iterator[str]:
    yield page.heading(target.name)
    results = target.results
    if "arms" in results:
        yield from uplift_report.render_sections(target)
        return
    outcome = target.outcome
    yield from _opening(target)
    yield from _down_the_list(results, outcome)
    yield from _picks(results, outcome)
    if target.scored:
        yield from sections.render_people(target.scored)
    yield from _how_many(results)
    yield from _data(results, outcome)


def _opening(target: Target) -> Iterator[str]:
    results = target.results
    outcome = target.outcome
    yield page.text(_advise(target), "Whom to contact.")
    picks = results["picks"]
    marks = [pick["who"] for pick in picks if pick["who"] and pick["p"] * len(picks) < 0.05][:_MARKS_TOLD]
    said = f"The {outcome.mean_name} is {outcome.format_mean(results['mean'])} in the whole table"
    if results["weight"]:
        said += f", whose rows count by their {results['weight']!r} here and in all that follows"
    yield page.text(f"{said}. It is highest where:" if marks else f"{said}.", "Who they are.") + page.bullets(marks)
    yield page.text(summary(results, outcome), "How well the list does.")
    yield page.text(_explain_the_limit(outcome), "What it cannot tell.")
    yield page.text(sections.describe_left_out(results), "What was left out.")
    yield from sections.render_notes([*cautions(results), *results["notices"]], target.scored)


def _advise(target: Target) -> str:
    if target.scored and target.scored.plan:
        return target.scored.plan
    advice = plan(scores_like_the_test_rows(target.results), target.results, target.listing, target.outcome)
    return f"{advice} This is for a list of people like those of the table. To get one, set `people`."


def _explain_the_limit(outcome: Outcome) -> str:
    if outcome.goal == "raise":
        doubt = "Some of that, or all, would come without a contact"
    else:
        doubt = "Those at the top may be beyond saving"
    return (
        f"The list says where to expect {outcome.noun}, and not what a contact changes. {doubt}. To measure the "
        "effect, leave a random group uncontacted. Then name the column of groups under `treatment` and that group "
        "under `control`, and the list will rank people by how much a contact sways them."
    )


def _picks(results: dict[str, Any], outcome: Outcome) -> Iterator[str]:
    picks = results["picks"]
    yield page.heading(f"What goes with {outcome.noun}", 3)
    drawn = [pick for pick in picks if pick["groups"]][: figures.MOST_SHOWN]
    if drawn:
        yield page.text(
            f"The {outcome.mean_name} by each column's values, with its 95% interval. The dotted line is everybody's."
        )
        yield page.grid(
            page.image(figures.rates(pick, outcome), f"{pick['feature']}: {pick['difference']}") for pick in drawn
        )
    rows = [
        [
            f"{i}. {pick['feature']}",
            pick["difference"],
            "-" if pick["effect"] is None else f"{pick['measure']} = {pick['effect']:.2f}",
            "-" if pick["p"] is None else sections.format_p_value(min(pick["p"] * len(picks), 1)),
            "-" if pick["stability"] is None else f"{pick['stability']:.0%}",
        ]
        for i, pick in enumerate(picks, start=1)
    ]
    header = ["pick", outcome.mean_name if drawn else "the difference", "effect size", "p", "stability"]
    yield page.table(header, rows, labels=2, stacks=True)
    if outcome.is_amount:
        measures = "The correlations r and eta are small at 0.1 and large at 0.5. p is from a Wald test"
    else:
        measures = (
            "Cohen's d is small at 0.2 and large at 0.8; Cramér's V at 0.1 and 0.5. "
            "p is from Welch's, Fisher's or the chi-squared test"
        )
    used, tried = ("all", "usable columns") if results["cross_validated"] else ("validation and test", "picks")
    yield page.text(
        f"These figures are from {used} rows, and show no causes. {measures}, times the number of "
        f"{tried}, and counts a person once: above 0.05, the difference may be chance. Stability is how often a "
        "selection on half of the training people makes the same pick. A real but unstable pick has near twins that "
        "would do as well."
    )


def _down_the_list(results: dict[str, Any], outcome: Outcome) -> Iterator[str]:
    yield page.heading("Down the list", 3)
    has_lift = results["lift"][0]["lift"] is not None
    images = [page.image(figures.deciles(results, outcome), f"The {outcome.mean_name} by decile")]
    header = ["decile", "test rows", f"{outcome.mean_name} (95%)", "predicted"]
    if has_lift:
        images.append(page.image(figures.reached(results, outcome), f"The share of the {outcome.total_name} reached"))
        header += ["lift (95%)", "reached"]
    yield page.grid(images)
    rows = []
    for decile, tenth in enumerate(results["lift"], 1):
        mean = with_interval(outcome.format_mean, tenth["rate"], tenth["rate_interval"], level="")
        row = [str(decile), f"{tenth['rows']:,}", mean, outcome.format_mean(tenth["predicted"])]
        if has_lift:
            row.append(with_interval("{:.2f}".format, tenth["lift"], tenth["lift_interval"], level=""))
            row.append(f"{tenth['reached']:.0%}")
        rows.append(row)
    yield page.table(header, rows, labels=1)


def _how_many(results: dict[str, Any]) -> Iterator[str]:
    yield page.heading("How many columns", 3)
    whole = results["all_columns"]
    if whole:
        model = figures.title(results["model"], results["is_amount"])
        rows = [
            [model, str(results["k"]), f"{results['test']['auc']:.3f}"],
            ["Boosted trees on all columns", f"{whole['columns']:,}", f"{whole['auc']:.3f}"],
        ]
        yield page.table(["model", "columns", "test AUC"], rows, labels=1)
        gain, *interval = whole["difference"]
        said = f"The chosen model's AUC less that of the trees is {with_interval('{:+z.3f}'.format, gain, interval)}."
        if whole["training_rows"] < results["fitted"]["rows"]:
            said += f" Those learned from a sample of {whole['training_rows']:,} rows."
        yield page.text(said)
    if results["is_amount"]:
        yield page.text(
            "For an amount, the AUC is the share of pairs of people that the list puts in the right order, where a "
            "pair counts by the difference of its amounts. A random list has 0.5."
        )
    judged = "in cross-validation" if results["cross_validated"] else "on validation rows"
    yield page.text(
        f"K is the fewest picks that do about as well as the best, {judged}. A pick far down the order of "
        "relevance is there because the columns above it repeat each other."
    )
    if any(None in curve for curve in results["validation_auc"]["models"].values()):
        yield page.text("Trees were not fitted to fewer picks once they had fallen too far behind to be chosen.")
    drawn = {"AUC against K": figures.how_many, "Relevance by rank": figures.decay}
    yield page.grid(page.image(draw(results), words) for words, draw in drawn.items())
    if results["k"] > 1:
        yield page.heading("How much the picks repeat each other", 3)
        cut = f" The first {figures.MOST_SHOWN} are drawn." if results["k"] > figures.MOST_SHOWN else ""
        yield page.text(f"Their absolute correlations. Paler is better: each column then tells something new.{cut}")
        groups = {"picks": "The picks", "top": "The top by relevance alone"}
        yield page.grid(
            page.image(figures.correlation(results["correlation"][x], name), name) for x, name in groups.items()
        )


def _data(results: dict[str, Any], outcome: Outcome) -> Iterator[str]:
    parts = dict(results["parts"])
    if results["fitted"] != parts["training"]:
        parts["training, down-sampled"] = results["fitted"]
    groups = {name: (part["rows"], part["mean"]) for name, part in parts.items()}
    return sections.render_data(groups, results["skipped"], outcome, bool(results["weight"]))
