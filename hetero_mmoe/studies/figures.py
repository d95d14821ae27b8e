"""The figures of an experiment, from its results.json."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import LogLocator, MaxNLocator, NullLocator, StrMethodFormatter

from hetero_mmoe.studies import summary
from hetero_mmoe.studies.experiment import HIGHER_IS_BETTER
from hetero_mmoe.studies.summary import TITLES, Row
from hetero_mmoe.studies.tables import caption

_Results = dict[str, Any]
_MARKERS = "osD^vP*X<>"
_LETTERS_PER_INCH = 13


def figures(results: _Results) -> Iterator[tuple[str, Figure]]:
    rows = {metric: summary.metric_rows(results, metric) for metric in TITLES}
    compared = {metric: _compared(results, metric, own) for metric, own in rows.items()}
    if compared := {metric: own for metric, own in compared.items() if own}:
        yield "differences", _differences(results, compared)
    quality = "auc" if rows["auc"] else "ndcg@10"
    if timed := [row for row in rows[quality] if row["rows_per_s"]]:
        tasks = _distinct(timed, "task")
        untimed = [row for row in rows[quality] if not row["rows_per_s"] and row["task"] in tasks]
        yield "cost", _cost(results, TITLES[quality], timed, untimed)
    if selections := [variant for variant in summary.finished(results) if "curves" in variant["runs"][0]]:
        yield "curves", _curves(results, selections)


def _compared(results: _Results, metric: str, rows: list[Row]) -> list[Row]:
    """Returns the rows to draw: each variant against its reference, then the other primary contrasts."""
    shown = [(row["task"], {row["variant"], row["against"]}) for row in rows]
    named = [row if row["against"] == results["reference"] else row | {"variant": _label(row)} for row in rows]
    others = [
        pair | summary.comparison(results, pair, metric) | {"variant": _label(pair)}
        for pair in results["primary"]
        if pair["metric"] == metric and (pair["task"], {pair["variant"], pair["against"]}) not in shown
    ]
    return [row for row in named + others if row["difference"] is not None]


def _label(pair: Row) -> str:
    return f"{pair['variant']}\nagainst {pair['against']}"


def _differences(results: _Results, compared: dict[str, list[Row]]) -> Figure:
    """Draws the intervals, with better to the right in every panel."""
    names = _distinct([row for rows in compared.values() for row in rows], "variant")
    columns = max(len(_distinct(rows, "task")) for rows in compared.values())
    spacing = 0.38 if any("\n" in name for name in names) else 0.27
    size = (max(2.5 + 3.2 * columns, 9), 1.2 + len(compared) * (0.9 + spacing * len(names)))
    figure = Figure(figsize=size, layout="constrained")
    grid = figure.subplots(len(compared), columns, sharey=True, squeeze=False)
    for (metric, rows), panels in zip(compared.items(), grid, strict=True):
        for panel in panels[len(tasks := _distinct(rows, "task")) :]:
            panel.set_axis_off()
        for task, panel in zip(tasks, panels, strict=False):
            for row in (row for row in rows if row["task"] == task):
                at, colour = names.index(row["variant"]), "C1" if row["primary"] else "C0"
                if row["low"] is not None:
                    panel.plot([row["low"], row["high"]], [at, at], color=colour)
                panel.plot(row["difference"], at, "o", color=colour, mfc=colour if row["excludes_zero"] else "white")
            panel.axvline(0, color="grey", linestyle=":")
            panel.set(title=f"{task}: {TITLES[metric]}", xinverted=metric not in HIGHER_IS_BETTER)
            panel.xaxis.set_major_locator(MaxNLocator(4))
    grid[0, 0].set_yticks(range(len(names)), names)
    grid[0, 0].set_ylim(len(names) - 0.5, -0.5)
    figure.suptitle(caption(results, "differences on {rows} rows"))
    drawn = [row for rows in compared.values() for row in rows]
    has_intervals = any(row["low"] is not None for row in drawn)
    marks = "Filled: the interval excludes zero" if has_intervals else "No intervals: they take two seeds"
    primary = "; orange: primary" * any(row["primary"] for row in drawn)
    others = any("\n" in name for name in names)
    against = results["reference"] + ", unless a row says otherwise" * others
    legend = f"Against {against}; right is better. {marks}{primary}."
    figure.supxlabel(legend, fontsize="medium")
    return figure


def _cost(results: _Results, title: str, rows: list[Row], untimed: list[Row]) -> Figure:
    """Draws quality against training time, for what has steps.

    A line joins variants that differ only in `along`, and a marker's size tells that key's value.
    """
    points = _points(results)
    values = list(dict.fromkeys(points.values()))
    sizes = dict(zip(values, np.linspace(4, 10, len(values)), strict=True))
    series: dict[str, list[Row]] = {}
    for row in rows:
        name = row["variant"]
        label = f", {name}, ".replace(f", {points[name]}, ", ", ", 1)[2:-2] if points else name
        series.setdefault(label or "ranker", []).append(row)
    tasks, levels = _distinct(rows, "task"), _distinct(untimed, "variant")
    labels, width = [*series, *(f"{name} (not timed)" for name in levels), *sizes], max(4.2 * len(tasks), 8)
    columns = int(np.clip(width * _LETTERS_PER_INCH // (max(map(len, labels)) + 8), 1, 3))  # 8 for a marker and gaps
    figure = Figure(figsize=(width, 3.8 + 0.3 * len(labels) / columns), layout="constrained")
    measure = title + " ± standard deviation" * any(row["sd"] is not None for row in rows)
    for task, panel in zip(tasks, figure.subplots(1, len(tasks), squeeze=False)[0], strict=True):
        handles = []
        for i, line in enumerate(series.values()):
            own_rows = [row for row in line if row["task"] == task]
            if points:
                own_rows.sort(key=lambda row: sizes[points[row["variant"]]])
            cost, auc = [1e6 / row["rows_per_s"] for row in own_rows], [row["mean"] for row in own_rows]
            style: Any = {"color": f"C{i}", "marker": _marker(i)}
            panel.errorbar(cost, auc, [row["sd"] or 0 for row in own_rows], color=style["color"], elinewidth=0.8)
            areas = [sizes[points[row["variant"]]] ** 2 for row in own_rows] if points else None
            panel.scatter(cost, auc, areas, **style, zorder=3)
            handles.append(Line2D([], [], **style))
        means = {row["variant"]: row["mean"] for row in untimed if row["task"] == task}
        for i, name in enumerate(levels, len(series)):
            handles.append(panel.axhline(means.get(name, np.nan), color=f"C{i}", linestyle="--", linewidth=1))
        panel.set(title=task, xscale="log", xlabel="µs of training for a row", ylabel=measure)
        panel.ticklabel_format(axis="y", useOffset=False)
        narrow = np.ptp(np.log10(panel.get_xlim())) < 0.7
        panel.xaxis.set_major_locator(MaxNLocator(5) if narrow else LogLocator(subs=(1, 2, 5)))
        panel.xaxis.set(major_formatter=StrMethodFormatter("{x:,g}"), minor_locator=NullLocator())
    handles += [Line2D([], [], color="grey", marker="o", markersize=size, linestyle="") for size in sizes.values()]
    figure.legend(handles, labels, loc="outside lower center", ncols=columns, frameon=False)
    figure.suptitle(caption(results, "quality on {rows} rows against cost"))
    return figure


def _points(results: _Results) -> dict[str, str]:
    """Returns the part of each variant's name that `along` gave it, such as `latents=8`. Numbers come in order."""
    if not (along := results["along"]):
        return {}
    values = {variant["name"]: variant["changes"][along] for variant in results["variants"]}
    are_numbers = all(isinstance(value, int | float) for value in values.values())
    points = {}
    for name in sorted(values, key=values.__getitem__) if are_numbers else values:
        value = values[name]
        spellings = [value, tuple(value)] if isinstance(value, list) else [value]  # JSON makes a tuple a list
        parts = [f"{along.rpartition('.')[2]}={spelling}" for spelling in spellings]
        points[name] = parts[0] if parts[0] in name else parts[-1]
    return points


def _curves(results: _Results, variants: list[dict[str, Any]]) -> Figure:
    classifiers = list(variants[0]["runs"][0]["curves"])
    figure = Figure(figsize=(3.8 * len(classifiers), 6.8), layout="constrained")
    for metric, panels in zip(("auc", "f1"), figure.subplots(2, len(classifiers), sharey="row"), strict=True):
        for name, panel in zip(classifiers, panels, strict=True):
            for i, variant in enumerate(variants):
                runs = variant["runs"]
                curves = [dict(zip(run["sizes"], run["curves"][name][metric], strict=True)) for run in runs]
                means = [summary.mean(curve.get(k) for curve in curves) for k in runs[0]["sizes"]]
                panel.plot(runs[0]["sizes"], means, marker=_marker(i), markersize=4, linewidth=1)
            panel.set(title=name, xlabel="K", ylabel=metric.upper())
            panel.xaxis.set_major_locator(MaxNLocator(6, integer=True))
            panel.label_outer()
    names = [variant["name"] for variant in variants]
    figure.legend(list(figure.axes[0].lines), names, loc="outside lower center", ncols=8, frameon=False)
    figure.suptitle(caption(results, "means over seeds on {rows} rows"))
    return figure


def _marker(series: int) -> str:
    """Returns a variant's marker. When the ten colours come round again, it changes."""
    return _MARKERS[(series + series // 10) % len(_MARKERS)]


def _distinct(rows: list[Row], key: str) -> list[str]:
    return list(dict.fromkeys(row[key] for row in rows))
