"""The tables of an experiment on one log, from its results."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

from hetero_mmoe.studies import summary
from hetero_mmoe.studies.formats import ResultTable
from hetero_mmoe.studies.summary import TITLES, Row
from hetero_mmoe.text_tables import Marked

_Results = dict[str, Any]
_BOLD = "Bold marks an interval that excludes zero."


def tables(results: _Results) -> list[ResultTable]:
    found = [make_primary_table(results), *(_of_metric(results, metric) for metric in TITLES), _selections(results)]
    found += [_tuning(results)]
    found += [{"experts": _experts, "items": _items}[detail](results) for detail in results["details"]]
    return [table for table in found if table.rows]


def caption(results: _Results, what: str) -> str:
    rows = {"test": "test", "valid": "validation"}[results["split"]]
    return f"{results['title']}{' (simulated data)' * results['simulated']}: {what.format(rows=rows)}"


def warnings(results: _Results, is_brief: bool = False) -> Iterator[str]:
    """Yields what a reader must know before trusting the tables. Brief ones name no seeds."""
    runs = [run for variant in results["variants"] for run in variant["runs"]]
    if missing := [variant["name"] for variant in results["variants"] if variant["unfinished"]]:
        count = sum(len(variant["unfinished"]) for variant in results["variants"])
        yield f"Incomplete: {count} of {count + len(runs)} runs are not finished, of {'; '.join(missing)}."
    doubts = [(x["name"], doubt) for x in results["variants"] for run in x["runs"] for doubt in run.get("doubts", ())]
    if doubts:
        name, doubt = doubts[0]
        yield f"On the validation rows of {name}, {doubt}"
    failures = [(x["name"], failure) for x in results["variants"] for failure in x.get("at_chance", ())]
    if not is_brief:
        yield from (_describe_failure_to_learn(name, **failure) for name, failure in failures)
    elif failures:
        names = dict.fromkeys(f"{name} ({failure['task']})" for name, failure in failures)
        yield f"Some seeds are no better than chance, of {'; '.join(names)}."
    if results["split"] == "valid" and results.get("tuning"):
        yield "Tuning chose on these very rows, which favours the variants that were tuned."
    if len({run["code"]["source"] for run in runs}) > 1:
        yield "The runs were made with several versions of the code."
    machines = {(run["machine"]["processor"], run["machine"]["cores"]) for run in runs}
    if len(machines) > 1 or len({run["devices"] for run in runs if "devices" in run}) > 1:
        yield "The runs had different hardware or --workers, so their speeds cannot be compared."


def _describe_failure_to_learn(variant: str, task: str, seed: int | None, auc: float) -> str:
    if seed is None:
        return f"No seed of {variant} learned {task}: the best AUC, {auc:.4f}, is no better than chance."
    return f"Seed {seed} of {variant} learned nothing of {task} (AUC {auc:.4f}), and is included in the mean."


def make_primary_table(results: _Results) -> ResultTable:
    rows = [pair | summary.comparison(results, pair, pair["metric"]) for pair in results["primary"]]
    rows = [row for row in rows if row["difference"] is not None]
    columns: dict[str, Callable[[Row], str]] = {
        "Variant": _text("variant"),
        "Against": _text("against"),
        "Measure": lambda row: f"{row['task']} {TITLES[row['metric']]}",
        "Gain": _number("gain", "+.2%"),
        "Difference": _difference,
        "Detectable": lambda row: _number("detectable", _precision(row["detectable"]))(row),
    }
    count = len(results["primary"])
    adjusted = f"Each interval has the level {rows[0]['level']:.1%}, so together they hold at 95%. " if rows else ""
    note = f"Declared in advance. {adjusted * (count > 1)}{_BOLD} A detectable difference is found 4 times in 5."
    return ResultTable("primary", caption(results, "primary contrasts on {rows} rows"), rows, columns, 3, note)


def _of_metric(results: _Results, metric: str) -> ResultTable:
    rows, source = summary.metric_rows(results, metric), results["published_by"]
    columns: dict[str, Callable[[Row], str]] = {
        "Task": _text("task"),
        "Variant": _text("variant"),
        **({"Against": lambda row: row["against"] * (row["difference"] is not None)} if results["against"] else {}),
        "Seeds": _number("seeds", "d"),
        capitalise(TITLES[metric]): _mean,
        source: _number("published", ".4f"),
        "Gain": _number("gain", "+.2%"),
        f"{source}: gain": _number("published_gain", "+.2%"),
        "Difference": functools.partial(_difference, dagger=True),
        "Parameters": _parameters,
        "Rows/s": _number("rows_per_s", ",.0f"),
        "Run, s": _number("seconds", ",.0f"),
    }
    against = "" if results["against"] else f" against {results['reference']},"
    kinds = "† marks a primary contrast, whose interval is adjusted; the rest" * any(row["primary"] for row in rows)
    compares = len(results["variants"]) > 1
    note = [
        "Mean ± standard deviation over seeds.",
        f"Gain and difference are{against} on the seeds that both have." * compares,
        f"The 95% intervals cover the noise of seeds and of the users drawn. {_BOLD} {kinds or 'All'} are exploratory."
        * any(row["low"] is not None for row in rows),
        _detectable(rows, metric) * compares,
        "Parameters are the dense ones, and those of the id tables." * any(row["table_parameters"] for row in rows),
        *(f"{name} is left out: {reason}" for name, reason in results.get("left_out", {}).items()),
        results["note"],
        *warnings(results),
    ]
    title, labels = caption(results, f"{TITLES[metric]} on {{rows}} rows"), 2 + bool(results["against"])
    return ResultTable(metric, title, rows, columns, labels, " ".join(filter(None, note)))


def _detectable(rows: list[Row], metric: str) -> str:
    sizes: dict[str, list[float]] = {}
    for row in (row for row in rows if row["detectable"] is not None):
        sizes.setdefault(row["task"], []).append(row["detectable"])
    if not sizes:
        classes = ", and rows of both classes" * (metric in ("auc", "gauc", "logloss"))
        return f"There is no interval: that takes two finished seeds of each variant{classes}."
    spans = {task: dict.fromkeys(f"{x:{_precision(x)}}" for x in (min(own), max(own))) for task, own in sizes.items()}
    listed = "; ".join(f"{' to '.join(span)} for {task}" for task, span in spans.items())
    return f"The smallest difference that would be detected 4 times in 5 is {listed}."


def _tuning(results: _Results) -> ResultTable:
    def row(tuning: dict[str, Any]) -> Row:
        trials = tuning["trials"]
        best = {} if tuning["winner"] is None else trials[tuning["winner"]]
        flags = " ".join(f"{key}={_as_flag(value)}" for key, value in best.get("settings", {}).items())
        outcomes = [trial["outcome"] for trial in trials]
        return (
            {"variant": tuning["variant"], "settings": flags or ("its own" if best else "none yet")}
            | {"trials": len(trials), "stopped_early": outcomes.count("stopped early")}
            | {"failed": outcomes.count("failed") or None}
            | {"own_loss": trials[0]["loss"] if trials else None, "loss": best.get("loss")}
        )

    columns = {"Variant": _text("variant"), "Best settings": _text("settings"), "Trials": _number("trials", "d")}
    columns |= {"Stopped early": _number("stopped_early", "d"), "Failed": _number("failed", "d")}
    columns |= {"Loss, untuned": _number("own_loss", ".5f"), "Loss, best": _number("loss", ".5f")}
    note = "The winners were chosen on the validation rows, so their results there are too good. Judge by test rows."
    rows = [row(tuning) for tuning in results.get("tuning", ())]
    return ResultTable("tuning", caption(results, "tuning on validation rows"), rows, columns, 2, note)


def _as_flag(value: Any) -> str:
    return ",".join(map(str, value)) if isinstance(value, list) else str(value)


def _experts(results: _Results) -> ResultTable:
    rows = [
        {"task": task, "variant": variant["name"]}
        | {f"gate: {name}": summary.mean(run["gates"][task][name] for run in runs) for name in runs[0]["gates"][task]}
        | {"correlation": summary.mean(run["expert_correlation"] for run in runs)}
        for task in summary.tasks(results)
        for variant in summary.finished(results)
        if task in (runs := variant["runs"])[0].get("gates", ())
    ]

    def shares(row: Row) -> str:
        return ", ".join(f"{key[6:]} {share:.0%}" for key, share in row.items() if key.startswith("gate: "))

    columns = {"Task": _text("task"), "Variant": _text("variant"), "Gate use": shares}
    note = (
        "Means over seeds and a sample of validation rows. Correlation is the linear CKA of two experts' outputs, "
        "averaged over all pairs: 1 if they hold the same features."
    )
    columns["Correlation"] = _number("correlation", ".2f")
    return ResultTable("experts", caption(results, "gate use, and correlation between experts"), rows, columns, 3, note)


def _items(results: _Results) -> ResultTable:
    rows = [
        {"variant": variant["name"], "table_bytes": 4 * run["table_parameters"], "collisions": run["collisions"]}
        for variant in summary.finished(results)
        if "collisions" in (run := variant["runs"][0])
    ]
    columns = {"Variant": _text("variant"), "Id tables, bytes": _number("table_bytes", ",d")}
    columns["Collisions"] = _number("collisions", ".1%")
    note = "Collisions are the share of the training rows' items that have all their table rows in common with another."
    return ResultTable("items", caption(results, "memory and collisions"), rows, columns, 1, note)


def _selections(results: _Results) -> ResultTable:
    rows = [
        {"variant": variant["name"], "k": len(runs[0]["picks"])}
        | {f"F1, {name}": summary.mean(run["curves"][name]["f1"][-1] for run in runs) for name in runs[0]["curves"]}
        | {"redundancy": summary.mean(run["redundancy"] for run in runs)}
        | {"seconds": summary.median(run["selection_seconds"] for run in runs)}
        for variant in summary.finished(results)
        if "picks" in (runs := variant["runs"])[0]
    ]
    columns = {"Variant": _text("variant"), "K": _number("k", "d")}
    columns |= {key: _number(key, ".3f") for row in rows[:1] for key in row if key.startswith("F1")}
    columns |= {"Redundancy": _number("redundancy", ".3f"), "Seconds to select": _number("seconds", ".2f")}
    note = (
        "Means over seeds, and the median time. F1 is at the threshold that is best on validation rows. "
        "Redundancy is the mean absolute correlation between two picks."
    )
    return ResultTable("selections", caption(results, "F1 on {rows} rows, redundancy and time"), rows, columns, 1, note)


def _text(key: str) -> Callable[[Row], str]:
    return lambda row: row[key]


def _number(key: str, form: str) -> Callable[[Row], str]:
    return lambda row: "" if row[key] is None else format(row[key], form).replace("-", "\N{MINUS SIGN}")


def _precision(detectable: float | None) -> str:
    """Four decimals, or up to eight if the detectable difference needs them."""
    return f".{min(max(-math.floor(math.log10(detectable or 1)), 4), 8)}f"


def _mean(row: Row) -> str:
    return " ± ".join(filter(None, (_number(key, ".4f")(row) for key in ("mean", "sd"))))


def _difference(row: Row, dagger: bool = False) -> str:
    form = "+" + _precision(row["detectable"])
    difference, low, high = (_number(key, form)(row) for key in ("difference", "low", "high"))
    text = difference + f" [{low}, {high}]" * bool(low) + " †" * bool(dagger and row["primary"])
    return Marked(text) if row["excludes_zero"] else text


def _parameters(row: Row) -> str:
    counts = filter(None, (row["parameters"], row["table_parameters"]))
    return " + ".join(map(shorten, counts))


def shorten(count: int) -> str:
    if count >= 999_950_000:
        return f"{count / 1e9:.1f}G"
    if count >= 999_500:
        return f"{count / 1e6:.1f}M"
    return f"{count / 1e3:.0f}k" if count >= 10_000 else f"{count:,}"


def capitalise(title: str) -> str:
    return title[0].upper() + title[1:]
