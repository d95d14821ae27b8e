"""The report's figures. Each is a row of panels."""

import math
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from hetero_mmoe import page
from hetero_mmoe.scoring.importance import find_leading_inputs

_LONGEST_LABEL = 36  # characters
_LONGEST_TITLE = 26
_MOST_PANELS_IN_A_ROW = 2


def draw_learning_curves(
    log: list[dict[str, Any]], tasks: list[str], best_step: int, loss_title: str, metric_titles: dict[str, str]
) -> Figure:
    """Draws the training loss, and then a panel for each validation metric that `metric_titles` has."""
    training = [record for record in log if "train" in record]
    validation = [record for record in log if "valid" in record]
    training_steps = [record["step"] for record in training]
    validation_steps = [record["step"] for record in validation]

    figure, panels = page.panels([loss_title, *metric_titles.values()])
    loss_panel = panels[0]
    for task in tasks:
        losses = [record["train"]["loss"][task] for record in training]
        loss_panel.plot(training_steps, losses, ".-", markersize=3)
        for panel, metric in zip(panels[1:], metric_titles, strict=True):
            values = np.array([record["valid"][task].get(metric) for record in validation], float)
            panel.plot(validation_steps, values, "o-")
    for panel in panels:
        panel.axvline(best_step, color="grey", linestyle=":")
        panel.set_xlabel("step")
        panel.set_xlim(left=0)
        panel.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    figure.legend(list(loss_panel.lines), [*tasks, "model kept"], loc="outside lower center", ncols=4, frameon=False)
    return figure


def draw_reliability(curves: dict[str, dict[str, list[float]]]) -> Figure:
    figure, panels = page.panels(list(curves))
    for panel, curve in zip(panels, curves.values(), strict=True):
        top = 1.05 * max(*curve["predicted"], *curve["observed"], 1e-6)
        panel.plot([0, top], [0, top], color="grey", linestyle=":")
        panel.plot(curve["predicted"], curve["observed"], "o-")
        panel.set(xlabel="mean score", ylabel="observed mean", xlim=(0, top), ylim=(0, top))
    return figure


def draw_gates(gate_use: dict[str, dict[str, float]]) -> Figure:
    figure, panels = page.panels(list(gate_use))
    for panel, weights in zip(panels, gate_use.values(), strict=True):
        colours = [f"C{i}" for i in range(len(weights))]
        bars = panel.bar(list(weights), list(weights.values()), color=colours)
        panel.bar_label(bars, fmt="{:.0%}")
        panel.set(ylabel="mean gate weight", ylim=(0, 1.1))
        panel.yaxis.set_major_formatter(PercentFormatter(1))
    return figure


def draw_importance(by_task: dict[str, dict[str, float]], standard_errors: dict[str, dict[str, float]]) -> Figure:
    """Draws the inputs that matter most to some task. The panels share one order, so that tasks can be compared."""
    inputs = _choose_inputs(by_task)
    labels = [_shorten(name, _LONGEST_LABEL) for name in inputs]
    columns = min(len(by_task), _MOST_PANELS_IN_A_ROW)
    rows = math.ceil(len(by_task) / columns)
    width = 0.09 * max(map(len, labels)) + 0.4 + 3.6 * columns  # in inches
    height = rows * (0.24 * len(inputs) + 1.0)

    figure = Figure(figsize=(width, height), layout="constrained")
    for i, (task, importances) in enumerate(by_task.items()):
        values = [importances[name] for name in inputs]
        panel = figure.add_subplot(rows, columns, i + 1)
        panel.set(title=_shorten(task, _LONGEST_TITLE), xlabel="mean change in the logit")
        bars = panel.barh(range(len(inputs)), values)
        texts = [_show_estimate(importances[name], standard_errors[task][name]) for name in inputs]
        panel.bar_label(bars, texts, padding=3, fontsize="small")
        panel.set_yticks(range(len(inputs)), labels)
        panel.tick_params(labelleft=i % columns == 0)
        panel.set(xlim=(0, 1.45 * max(*values, 1e-3)), ylim=(len(inputs) - 0.4, -0.6))
        panel.xaxis.set_major_locator(MaxNLocator(4))
    return figure


def _show_estimate(value: float, standard_error: float) -> str:
    """Rounds both to the error's first digit, and to at most three decimals."""
    decimals = max(-math.floor(math.log10(max(standard_error, 1e-3))), 0)
    return f"{value:.{decimals}f} ± {standard_error:.{decimals}f}"


def _choose_inputs(by_task: dict[str, dict[str, float]]) -> list[str]:
    """Returns the leading inputs, in the order of their importance to the first task."""
    first_task = next(iter(by_task.values()))
    inputs = list(first_task)
    importances = np.array([[by_input[name] for by_input in by_task.values()] for name in inputs])
    leading = [inputs[i] for i in find_leading_inputs(importances)]
    return sorted(leading, key=first_task.__getitem__, reverse=True)


def _shorten(name: str, length: int) -> str:
    """Cuts out the middle, since long names often differ only at one end."""
    if len(name) <= length:
        return name
    half = length // 2
    return f"{name[: half - 1]}\N{HORIZONTAL ELLIPSIS}{name[-half:]}"


def draw_attention(example: dict[str, Any]) -> Figure:
    weights = [event["weight"] for event in example["events"]]
    figure = Figure(figsize=(8.8, 2.4), layout="constrained")
    panel = figure.add_subplot(xlabel="events back (1 is the latest)", ylabel="attention")
    # With an edge, a bar is still seen where a long window makes it narrower than a pixel.
    panel.bar(np.arange(len(weights), 0, -1), weights, edgecolor="C0", linewidth=0.8)
    panel.set_xlim(len(weights) + 1, 0)
    panel.xaxis.set_major_locator(MaxNLocator(integer=True))
    panel.yaxis.set_major_formatter(PercentFormatter(1))
    return figure
