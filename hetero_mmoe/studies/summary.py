"""results.json as rows of plain numbers, which the tables, the CSV files and the figures share."""

import statistics
from collections.abc import Iterable
from typing import Any

Row = dict[str, Any]
NEW_ITEMS = ", new items"
TITLES = {"auc": "AUC", "gauc": "GAUC", "logloss": "log-loss", "rmse": "RMSE", "mae": "MAE"}
TITLES |= {"ndcg@10": "NDCG@10", "hr@10": "HR@10", "mrr": "MRR"}
_COMPARED = ("paired_seeds", "difference", "gain", "primary", "level", "low", "high", "detectable", "excludes_zero")


def list_logs(results: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Returns each log's results by its name. An experiment without `logs` has one, with no name."""
    return results.get("logs", {"": results})


def list_models(results: dict[str, Any]) -> list[str]:
    return results["models"] if "logs" in results else [variant["name"] for variant in results["variants"]]


def finished(results: dict[str, Any]) -> list[dict[str, Any]]:
    return [variant for variant in results["variants"] if variant["runs"]]


def tasks(results: dict[str, Any]) -> list[str]:
    """Returns the tasks' names. Rows of new items count as a task, if the experiment asks for them."""
    names = dict.fromkeys(task for variant in finished(results) for task in variant["runs"][0]["tasks"])
    return [name for name in names if "items" in results["details"] or not name.endswith(NEW_ITEMS)]


def metric_rows(results: dict[str, Any], metric: str) -> list[Row]:
    """Returns a row for each task and variant, with its comparison with its reference."""
    rows = []
    for task in tasks(results):
        for variant in finished(results):
            name, runs = variant["name"], variant["runs"]
            values = [run["tasks"].get(task, {}).get(metric) for run in runs]
            if None in values:
                continue
            pair = {"task": task, "variant": name, "against": results["against"].get(name, results["reference"])}
            published = results["published"].get(name, {}).get(task, {})
            rows.append(
                pair
                | {"rows": runs[0]["tasks"][task]["rows"], "seeds": len(runs)}
                | {"mean": statistics.fmean(values), "sd": statistics.stdev(values) if len(runs) > 1 else None}
                | comparison(results, pair, metric)
                | {"published": published.get(metric), "published_gain": published.get(f"{metric}_gain")}
                | {key: runs[0].get(key) for key in ("parameters", "table_parameters")}
                | {key: median(run.get(key) for run in runs) for key in ("rows_per_s", "seconds")}
            )
    return rows


def read_sizes(variant: dict[str, Any]) -> Row:
    """Returns a finished variant's parameters, FLOPs and speed, with None for what it lacks.

    A ranker that reads a next-item model's scores needs that model too, so their sizes are added.
    """
    runs = variant["runs"]
    run = next((run for run in runs if "flops" in run), runs[0])  # earlier releases did not count them
    sizes: Row = {key: median(run.get(key) for run in runs) for key in ("rows_per_s", "seconds")}
    for key in ("parameters", "table_parameters", "flops", "flops_per_candidate"):
        parts = [run.get(key), run.get("next_item_model", {}).get(key, 0)]
        sizes[key] = None if None in parts else sum(parts)
    return sizes


def comparison(results: dict[str, Any], pair: Row, metric: str) -> Row:
    """Returns the row that compares two variants. Its figures are None if either has no run."""
    wanted = (pair | {"metric": metric}).items()
    found: Row = next((entry for entry in results["comparisons"] if wanted <= entry.items()), {})
    return {key: found.get(key) for key in _COMPARED}


def mean(values: Iterable[float | None]) -> float | None:
    return statistics.fmean(known) if (known := [value for value in values if value is not None]) else None


def median(values: Iterable[float | None]) -> float | None:
    return statistics.median(known) if (known := [value for value in values if value is not None]) else None
