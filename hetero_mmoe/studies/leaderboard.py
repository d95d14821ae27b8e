"""The one table for a paper: a row for each model, and for each log its metrics and the models' sizes."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from scipy.stats import rankdata

from hetero_mmoe.studies import summary, tables
from hetero_mmoe.studies.columns import DEFAULT_COLUMNS, DEVIATIONS, MEAN_RANK, SIZES, list_measures
from hetero_mmoe.studies.experiment import HIGHER_IS_BETTER
from hetero_mmoe.studies.formats import ResultTable
from hetero_mmoe.studies.summary import TITLES, Row
from hetero_mmoe.text_tables import GroupedHeader, Marked, Underlined

NAME = "leaderboard"
_Results = dict[str, Any]
_DASH = "\N{EN DASH}"
_UNFINISHED = "\N{HORIZONTAL ELLIPSIS}"


class Column(NamedTuple):
    log: str
    task: str | None  # None for a size
    measure: str
    values: dict[str, float]  # by model, for those that have one

    @property
    def key(self) -> str:
        """Its name in the CSV file, which is also a way to choose it."""
        return "/".join(filter(None, (self.log, self.task, self.measure)))


def list_columns(results: _Results) -> list[Column]:
    """Returns the chosen columns that some model has a value for, log by log."""
    choices = _read_choices(results)
    columns = []
    for log, own in summary.list_logs(results).items():
        of_metrics = []
        for task in summary.tasks(own):
            for metric in list_measures(choices, log, task):
                means = {row["variant"]: row["mean"] for row in summary.metric_rows(own, metric) if row["task"] == task}
                if means:
                    of_metrics.append(Column(log, task, metric, means))
        columns += of_metrics
        sizes = {variant["name"]: summary.read_sizes(variant) for variant in summary.finished(own)}
        for measure in list_measures(choices, log, None) if of_metrics else ():
            values = {name: of_model[measure] for name, of_model in sizes.items() if of_model[measure] is not None}
            if values:
                columns.append(Column(log, None, measure, values))
    return columns


def make_leaderboard(results: _Results) -> ResultTable:
    choices = _read_choices(results)
    logs = summary.list_logs(results)
    columns = list_columns(results)
    rows: list[Row] = [{"model": name} for name in summary.list_models(results)] if columns else []
    shown: dict[str, Callable[[Row], str]] = {"Model": lambda row: row["model"]}
    for column in columns:
        own = logs[column.log]
        _add_entries(rows, own, column)
        waiting = {variant["name"] for variant in own["variants"] if not variant["runs"]}
        shown[_make_header(own, column)] = functools.partial(_show_cell, column, waiting, DEVIATIONS in choices)

    ranked_on = find_common_columns(columns) if MEAN_RANK in choices and len(rows) > 1 else []
    if ranked_on:
        ranks = compute_mean_ranks(ranked_on)
        for row in rows:
            row[MEAN_RANK] = ranks.get(row["model"])
        shown["Mean rank"] = lambda row: _DASH if row[MEAN_RANK] is None else f"{row[MEAN_RANK]:.1f}"

    notes = [_describe_seeds(logs, DEVIATIONS in choices)]
    if MEAN_RANK in choices and len(rows) > 1:
        notes.append(_describe_mean_rank(columns, ranked_on))
    notes += _describe_sizes(logs, columns)
    notes += _describe_gaps(results, columns, {show(row) for show in shown.values() for row in rows})
    notes += _list_warnings(results, columns)
    caption = tables.caption(results, "all models on {rows} rows")
    return ResultTable(NAME, caption, rows, shown, 1, " ".join(filter(None, notes)), _describe_marks(logs, columns))


def find_common_columns(columns: list[Column]) -> list[Column]:
    """Returns the columns of metrics that every model with a result has.

    A rank among three models is worth less than a rank among ten, so only these can be averaged.
    """
    of_metrics = [column for column in columns if column.task]
    models = {name for column in of_metrics for name in column.values}
    return [column for column in of_metrics if column.values.keys() == models]


def compute_mean_ranks(columns: list[Column]) -> dict[str, float]:
    """Returns each model's mean rank, from 1. Each log weighs the same, however many columns it has."""
    models = list(columns[0].values)
    ranks_by_log: dict[str, list[Any]] = {}
    for column in columns:
        sign = -1 if column.measure in HIGHER_IS_BETTER else 1
        ranks_by_log.setdefault(column.log, []).append(rankdata([sign * column.values[name] for name in models]))
    means = [np.mean(ranks, axis=0) for ranks in ranks_by_log.values()]
    return dict(zip(models, np.mean(means, axis=0).tolist(), strict=True))


def _read_choices(results: _Results) -> list[str]:
    return list(results.get("columns") or DEFAULT_COLUMNS)


def _add_entries(rows: list[Row], own: _Results, column: Column) -> None:
    """Adds the column's value to each row, and for a metric its standard deviation and its mark."""
    for row in rows:
        row[column.key] = column.values.get(row["model"])
    if not column.task:
        return
    deviations = {x["variant"]: x["sd"] for x in summary.metric_rows(own, column.measure) if x["task"] == column.task}
    marks = _find_marks(own, column)
    for row in rows:
        row[f"{column.key} sd"] = deviations.get(row["model"])
        row[f"{column.key} mark"] = marks.get(row["model"])


def _find_marks(own: _Results, column: Column) -> dict[str, str]:
    """Returns "best" or "tied" for the models that are marked. A model with no rival is not."""
    if len(column.values) < 2:
        return {}
    best = (max if column.measure in HIGHER_IS_BETTER else min)(column.values.values())
    marks = dict.fromkeys(_read_ties(own, column) or (), "tied")
    return marks | {name: "best" for name, value in column.values.items() if value == best}


def _read_ties(own: _Results, column: Column) -> list[str] | None:
    """Returns the models that cannot be told from the best, or None without intervals, as in an earlier release."""
    for entry in own.get("best", ()):
        if (entry["task"], entry["metric"]) == (column.task, column.measure):
            return entry["tied"]
    return None


def _make_header(own: _Results, column: Column) -> str:
    if not column.task:
        title = SIZES[column.measure]
    elif len(summary.tasks(own)) > 1:
        title = f"{column.task} {TITLES[column.measure]}"
    else:
        title = tables.capitalise(TITLES[column.measure])
    return GroupedHeader(column.log, title) if column.log else title


def _show_cell(column: Column, waiting: set[str], with_deviation: bool, row: Row) -> str:
    value = row[column.key]
    if value is None:
        return _UNFINISHED if row["model"] in waiting else _DASH
    if not column.task:
        return tables.shorten(round(value))
    deviation = row[f"{column.key} sd"]
    text = f"{value:.4f} ± {deviation:.4f}" if with_deviation and deviation is not None else f"{value:.4f}"
    return {"best": Marked, "tied": Underlined, None: str}[row[f"{column.key} mark"]](text)


def _describe_marks(logs: dict[str, _Results], columns: list[Column]) -> str:
    contested = [column for column in columns if column.task and len(column.values) > 1]
    if not contested:
        return ""
    untested = [column for column in contested if _read_ties(logs[column.log], column) is None]
    legend = "Bold marks the best mean of a column."
    if len(untested) == len(contested):
        return f"{legend} The others were not tested against it, so its lead may be chance."
    legend += (
        " Underlining marks those that cannot be told from it, paired over seeds and users. The test allows for the"
        " best having been picked, so the truly best model has a mark at least 19 times in 20."
    )
    if untested:
        legend += f" There are no intervals for {_name_columns(untested, contested)}."
    return legend


def _name_columns(some: list[Column], among: list[Column]) -> str:
    """Names a whole log where `some` has all its columns."""
    partial_logs = {column.log for column in among if column not in some}
    names = []
    for column in some:
        is_whole_log = column.log and column.log not in partial_logs
        names.append(column.log if is_whole_log else f"{column.log} {column.task} {TITLES[column.measure]}".strip())
    return ", ".join(dict.fromkeys(names))


def _describe_seeds(logs: dict[str, _Results], with_deviations: bool) -> str:
    counts = {len(variant["runs"]) for own in logs.values() for variant in summary.finished(own)}
    if counts <= {1}:
        return "One seed."
    span = " to ".join(map(str, sorted({min(counts), max(counts)})))
    return f"{'Mean ± standard deviation' if with_deviations else 'Means'} over {span} seeds."


def _describe_mean_rank(columns: list[Column], ranked_on: list[Column]) -> str:
    of_metrics = [column for column in columns if column.task]
    if not ranked_on:
        return "There is no mean rank, since no column has every model."
    weights = ", with each log weighing the same" if len({column.log for column in ranked_on}) > 1 else ""
    if ranked_on == of_metrics:
        return f"The mean rank is over all metrics shown{weights}."
    return f"The mean rank is over the columns that have every model ({_name_columns(ranked_on, of_metrics)}){weights}."


def _describe_sizes(logs: dict[str, _Results], columns: list[Column]) -> Iterator[str]:
    measures = {column.measure for column in columns}
    if "parameters" in measures:
        yield "Params leaves out the tables of ids."
    if "flops" in measures:
        lengths = []
        for log in dict.fromkeys(column.log for column in columns if column.measure == "flops"):
            events = {run.get("flops_events") for variant in logs[log]["variants"] for run in variant["runs"]}
            counts = sorted(filter(None, events))
            if counts:
                span = " to ".join(f"{count:,}" for count in sorted({counts[0], counts[-1]}))
                lengths.append(f"{span} events on {log}" if log else f"{span} events")
        history = f", with a history of the mean length that the model reads ({'; '.join(lengths)})" if lengths else ""
        yield f"FLOPs are those of the matrix products that score one row{history}."
    if "flops_per_candidate" in measures:
        yield "FLOPs/cand. are those of one more candidate after the same history."
    if "rows_per_s" in measures:
        yield "Rows/s is the speed of training."
    if "seconds" in measures:
        yield "Seconds are those of a whole run, from the prepared data to the scores, without tuning."


def _describe_gaps(results: _Results, columns: list[Column], cells: set[str]) -> Iterator[str]:
    if _DASH in cells:
        yield "A dash: the model does not apply to the log, or has no such figure."
    if _UNFINISHED in cells:
        yield "Dots: no run has finished."
    measures = {column.measure for column in columns}
    asked = dict.fromkeys(choice.rpartition("/")[2] for choice in results.get("columns", ()))
    absent = [measure for measure in asked if measure not in (*measures, MEAN_RANK, DEVIATIONS)]
    if absent:
        yield f"No run has {', '.join(absent)}."


def _list_warnings(results: _Results, columns: list[Column]) -> Iterator[str]:
    """Yields each warning and remark once, after the logs that it is about, unless it is about all."""
    shown = {column.log for column in columns}
    logs = {log: own for log, own in summary.list_logs(results).items() if log in shown or not summary.finished(own)}
    logs_by_text: dict[str, list[str]] = {}
    for log, own in logs.items():
        simulated = "The data is simulated." if own["simulated"] and not results["simulated"] else ""
        for text in filter(None, (simulated, own["note"], *tables.warnings(own, is_brief=True))):
            logs_by_text.setdefault(text, []).append(log)
    yield results["note"]
    for text, names in logs_by_text.items():
        if len(names) < len(logs):
            yield f"{', '.join(names)}: {text}"
        elif text not in results["note"]:
            yield text
