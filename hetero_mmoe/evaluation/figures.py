"""The report's figures. Each is a row of panels."""

from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from hetero_mmoe import page


def learning_curves(log: list[dict[str, Any]], tasks: list[str], best_step: int) -> Figure:
    """Draws the losses. That of training is per impression, so a conditional task's is on another scale."""
    titles = {
        "loss": "Training loss per impression",
        "ne": "Validation loss over a constant's",
        "auc": "Validation AUC",
    }
    return _curves(log, tasks, best_step, titles)


def next_item_curves(log: list[dict[str, Any]], task: str, best_step: int) -> Figure:
    titles = {"loss": "Training loss per event", "hr@10": "Validation HR@10", "ndcg@10": "Validation NDCG@10"}
    return _curves(log, [task], best_step, titles)


def _curves(log: list[dict[str, Any]], tasks: list[str], best_step: int, titles: dict[str, str]) -> Figure:
    """Draws the training loss, and then the validation metrics that are the other keys of `titles`."""
    training, validation = ([record for record in log if kind in record] for kind in ("train", "valid"))
    figure, (losses, *others) = page.panels(list(titles.values()))
    for task in tasks:
        losses.plot([r["step"] for r in training], [r["train"]["loss"][task] for r in training], ".-", markersize=3)
        for panel, metric in zip(others, list(titles)[1:], strict=True):
            values = np.array([r["valid"][task].get(metric) for r in validation], float)
            panel.plot([r["step"] for r in validation], values, "o-")
    for panel in (losses, *others):
        panel.axvline(best_step, color="grey", linestyle=":")
        panel.set_xlabel("step")
        panel.set_xlim(left=0)
        panel.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    figure.legend(list(losses.lines), [*tasks, "model kept"], loc="outside lower center", ncols=4, frameon=False)
    return figure


def reliability(curves: dict[str, dict[str, list[float]]]) -> Figure:
    figure, panels = page.panels(list(curves))
    for panel, curve in zip(panels, curves.values(), strict=True):
        top = 1.05 * max(*curve["predicted"], *curve["observed"], 1e-6)
        panel.plot([0, top], [0, top], color="grey", linestyle=":")
        panel.plot(curve["predicted"], curve["observed"], "o-")
        panel.set(xlabel="mean score", ylabel="observed mean", xlim=(0, top), ylim=(0, top))
    return figure


def gates(use: dict[str, dict[str, float]]) -> Figure:
    figure, panels = page.panels(list(use))
    for panel, shares in zip(panels, use.values(), strict=True):
        bars = panel.bar(list(shares), list(shares.values()), color=[f"C{i}" for i in range(len(shares))])
        panel.bar_label(bars, fmt="{:.0%}")
        panel.set(ylabel="mean gate weight", ylim=(0, 1.1))
        panel.yaxis.set_major_formatter(PercentFormatter(1))
    return figure


def attention(example: dict[str, Any]) -> Figure:
    weights = [event["weight"] for event in example["events"]]
    figure = Figure(figsize=(8.8, 2.4), layout="constrained")
    panel = figure.add_subplot(xlabel="events back (1 is the latest)", ylabel="attention")
    panel.bar(np.arange(len(weights), 0, -1), weights)
    panel.set_xlim(len(weights) + 1, 0)
    panel.xaxis.set_major_locator(MaxNLocator(integer=True))
    panel.yaxis.set_major_formatter(PercentFormatter(1))
    return figure
