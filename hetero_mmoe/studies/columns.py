"""The columns that a user can choose for the leaderboard.

A choice is a measure, such as `auc`, which then has a column wherever it exists. `LOG/auc`, `TASK/auc` and
`LOG/TASK/auc` narrow that down.
"""

from collections.abc import Collection, Iterable, Mapping

from hetero_mmoe.errors import InputError, check_choice
from hetero_mmoe.studies.summary import TITLES

SIZES = {
    "parameters": "Params",
    "table_parameters": "Table params",
    "flops": "FLOPs",
    "flops_per_candidate": "FLOPs/cand.",
    "rows_per_s": "Rows/s",
    "seconds": "Seconds",
}
MEAN_RANK = "mean_rank"
DEVIATIONS = "sd"  # no column of its own: each mean gets its standard deviation
DEFAULT_COLUMNS = ("auc", "logloss", "rmse", "ndcg@10", "hr@10", "parameters", "flops", MEAN_RANK)


def check_measures(choices: Collection[str]) -> None:
    for choice in choices:
        scope, _, measure = choice.rpartition("/")
        check_choice("A column", measure, [*TITLES, *SIZES, *(() if scope else (MEAN_RANK, DEVIATIONS))])
    if choices and not any(choice.rpartition("/")[2] in TITLES for choice in choices):
        raise InputError(f"The columns need a metric: one of {', '.join(TITLES)}.")


def check_scopes(choices: Iterable[str], tasks_by_log: Mapping[str, Iterable[str]]) -> None:
    of_tasks = [scope for log, tasks in tasks_by_log.items() for task in tasks for scope in _list_scopes(log, task)]
    for choice in choices:
        scope, _, measure = choice.rpartition("/")
        if scope:
            scopes = [*tasks_by_log, *(of_tasks if measure in TITLES else ())]
            check_choice(f"In the column {choice!r}, the log or task", scope, dict.fromkeys(filter(None, scopes)))


def check_some_metric_exists(
    choices: Collection[str], tasks_by_log: Mapping[str, Iterable[str]], metrics_by_log: Mapping[str, Collection[str]]
) -> None:
    """Refuses choices that would leave the leaderboard empty."""
    for log, tasks in tasks_by_log.items():
        if any(metric in metrics_by_log[log] for task in tasks for metric in list_measures(choices, log, task)):
            return
    lists = [f"{', '.join(metrics)}{f' on {log}' if log else ''}" for log, metrics in metrics_by_log.items() if metrics]
    if choices and lists:
        raise InputError(f"The columns {','.join(choices)} would show no metric. There is {'; '.join(lists)}.")


def list_measures(choices: Iterable[str], log: str, task: str | None) -> list[str]:
    """Returns the metrics that are chosen for a task of a log, or with no task, the sizes chosen for the log."""
    scopes = ("", log) if task is None else ("", *_list_scopes(log, task))
    known = SIZES if task is None else TITLES
    parts = (choice.rpartition("/") for choice in choices)
    return list(dict.fromkeys(measure for scope, _, measure in parts if scope in scopes and measure in known))


def _list_scopes(log: str, task: str) -> list[str]:
    return [log, task, f"{log}/{task}"] if log else [task]
